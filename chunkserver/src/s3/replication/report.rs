//! What operators are told about replication.

use std::time::Duration;

use serde::Serialize;

use crate::Advice;
use crate::s3::error::Result;
use crate::s3::model::Backend;
use crate::s3::model::cursor::Cursor;
use crate::s3::model::names::Kind;
use crate::s3::model::record::{Record, SECOND};
use crate::s3::model::replication::Progress;
use crate::s3::model::time::Now;

/// An older backlog gets advice, even if nothing has failed.
const AGE_SECONDS_MAX: u64 = 15 * 60;
/// So many buckets get advice of their own, those with the oldest backlogs.
const ADVISED_MAX: usize = 10;
/// The status must come also while the records cannot be read.
const ADVICE_TIME_MAX: Duration = Duration::from_secs(1);

const SKIPPED: &str = "a rule is disabled, and its earlier versions are not in the backlog";

/// A server that buckets can be replicated to, without its secret.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RemoteInfo {
    /// A bucket's replication rules give this as their `Role`.
    pub name: String,
    /// Where it serves S3.
    pub url: String,
    /// Of the key that requests to it are signed with.
    pub access_key: String,
    /// The buckets that are replicated to it.
    pub buckets: Vec<BucketReplication>,
}

/// How the replication of a bucket is getting on.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BucketReplication {
    /// The bucket's name here.
    pub bucket: String,
    /// The name of its remote.
    pub remote: String,
    /// How many versions wait to be sent, or to have a change of their tags or locks sent.
    pub backlog: u64,
    /// None of them has waited longer. It is 0 for the first few seconds.
    pub backlog_age_seconds: u64,
    /// Some versions from before the rules are not in the backlog yet.
    pub is_scanning: bool,
    /// Why some versions could not be sent.
    pub error: Option<String>,
}

/// By bucket.
pub(super) async fn all_progress(backend: &Backend) -> Result<Vec<(String, Progress)>> {
    let mut cursor = Cursor::all(backend, Kind::Progress.prefix());
    let mut all = Vec::new();
    while let Some(entry) = cursor.next().await? {
        let record = entry.chunk.map(Record::<Progress>::of).transpose()?;
        all.extend(record.map(|record| (entry.name, record.value)));
    }
    Ok(all)
}

/// The buckets that are replicated. It reads one record for each, and no work record.
pub(crate) async fn replication_report(backend: &Backend) -> crate::Result<Vec<BucketReplication>> {
    let all = all_progress(backend).await?;
    if all.is_empty() {
        return Ok(Vec::new());
    }
    let backlogs = backend.bucket_backlogs().await?;
    let now = Now::of(backend).later;
    let describe = |(bucket, progress): (String, Progress)| {
        let backlog = backlogs
            .get(&bucket)
            .map_or(0, |count| (*count).max(0) as u64);
        let oldest = progress.oldest.filter(|_| backlog > 0).unwrap_or(now);
        Some(BucketReplication {
            bucket,
            remote: progress.remote?,
            backlog,
            backlog_age_seconds: ((now - oldest) / SECOND).max(0) as u64,
            is_scanning: progress.scanned_to.is_some() || progress.has_skipped,
            error: (progress.outage.or(progress.failure))
                .or(progress.has_skipped.then(|| SKIPPED.into())),
        })
    };
    Ok(all.into_iter().filter_map(describe).collect())
}

/// On the buckets whose replication fails or lags.
pub(crate) async fn replication_advice(backend: &Backend) -> Vec<Advice> {
    let report = tokio::time::timeout(ADVICE_TIME_MAX, replication_report(backend)).await;
    let mut buckets = report.ok().and_then(Result::ok).unwrap_or_default();
    buckets.retain(|bucket| bucket.error.is_some() || bucket.backlog_age_seconds > AGE_SECONDS_MAX);
    buckets.sort_by_key(|bucket| std::cmp::Reverse(bucket.backlog_age_seconds));
    buckets.into_iter().take(ADVISED_MAX).map(advise).collect()
}

fn advise(of: BucketReplication) -> Advice {
    let age = humantime::format_duration(Duration::from_secs(of.backlog_age_seconds));
    let problem = format!(
        "the backlog for the remote {} has {} versions, and is {age} old",
        of.remote, of.backlog
    );
    let (problem, action) = match of.error {
        Some(error) => (
            format!("{problem}: {error}"),
            "mend the cause, and they are sent by themselves; `chunkserver remote ls` shows all buckets",
        ),
        None => (
            problem,
            "see that its rules are enabled, and that the link can carry what is written to it",
        ),
    };
    Advice {
        subject: format!("replication of {}", of.bucket),
        problem,
        action: action.into(),
    }
}
