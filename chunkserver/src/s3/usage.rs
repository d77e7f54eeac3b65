//! What operators ask about buckets: their usage, and their quotas.

use std::collections::BTreeMap;

use s3s::S3ErrorCode;

use super::bucket_pattern;
use super::error::Refusal;
use super::model::Backend;
use super::model::quota::Quotas;
use super::model::record::Micros;
use super::model::time::Now;
use crate::api::invalid;
use crate::meta::{Counts, counter, locked_bytes};
use crate::{BucketUsage, Error, ErrorKind, Result, S3Usage};

const PATTERN_BYTES_MAX: usize = 128;

fn to_error(refusal: Refusal) -> Error {
    let kind = match refusal.0.code() {
        S3ErrorCode::InvalidArgument => ErrorKind::InvalidArgument,
        _ => ErrorKind::Unavailable,
    };
    Error::new(kind, refusal.to_string())
}

/// Without its quota. A cluster's sums may be below 0 until it has counted all chunks.
pub(super) fn of_counts(name: &str, counts: &Counts, now: Micros) -> BucketUsage {
    let positive = |amount: i64| amount.max(0) as u64;
    let sum = |counter| counts.get(&counter).copied().map_or(0, positive);
    BucketUsage {
        name: name.into(),
        objects: sum(counter::OBJECTS),
        versions: sum(counter::VERSIONS),
        delete_markers: sum(counter::MARKERS),
        uploads: sum(counter::UPLOADS),
        bytes: sum(counter::BYTES),
        record_bytes: sum(counter::SIZE).saturating_sub(sum(counter::BYTES)),
        locked_bytes: positive(locked_bytes(counts, now)),
        ..BucketUsage::default()
    }
}

/// It reads the quotas and the stored sums, and no object.
pub(crate) async fn usage(backend: &Backend) -> Result<S3Usage> {
    let quotas = Quotas::read(backend).await.map_err(to_error)?.all;
    let report = backend.bucket_totals().await?;
    let now = Now::of(backend).earlier;
    let sizes = report.totals.sizes("");
    let measured = Vec::from_iter(quotas.iter().map(|quota| quota.measure(&sizes)));
    let mut tightest_of = BTreeMap::<&str, &crate::Quota>::new();
    for (quota, figures) in quotas.iter().zip(&measured) {
        for (name, _) in quota.buckets_in(&sizes) {
            let tightest = tightest_of.entry(name.as_str()).or_insert(figures);
            if figures.room_bytes() < tightest.room_bytes() {
                *tightest = figures;
            }
        }
    }
    let mut buckets = Vec::new();
    for (name, counts) in report.totals.iter() {
        if counts.get(&counter::BUCKETS) < Some(&1) {
            continue;
        }
        let tightest = tightest_of.get(name.as_str()).copied();
        buckets.push(BucketUsage {
            quota_pattern: tightest.map(|quota| quota.pattern.clone()),
            quota_bytes: tightest.map(|quota| quota.quota_bytes),
            quota_used_bytes: tightest.map(|quota| quota.used_bytes),
            ..of_counts(name, counts, now)
        });
        tokio::task::consume_budget().await;
    }
    Ok(S3Usage {
        buckets,
        quotas: measured,
        is_exact: report.is_exact,
    })
}

/// Sets the quota of a pattern, or with `None` removes it. Returns the limit that it had.
pub(crate) async fn set_quota(
    backend: &Backend,
    pattern: &str,
    bytes: Option<u64>,
) -> Result<Option<u64>> {
    if pattern.len() > PATTERN_BYTES_MAX {
        return Err(invalid(format!(
            "the pattern has {} bytes; the limit is {PATTERN_BYTES_MAX}",
            pattern.len()
        )));
    }
    let pattern = bucket_pattern::parse(pattern).map_err(invalid)?;
    let outcome = retrying!(async {
        let quotas = Quotas::read(backend).await?;
        // The sums are too low only before their first count, and no quota is older than that.
        if bytes.is_some() && quotas.all.is_empty() {
            require!(
                backend.bucket_totals().await?.is_exact,
                ServiceUnavailable,
                "the cluster is still counting what its buckets hold, and could not enforce a \
                 quota; set it when `chunkserver bucket ls` no longer says so"
            );
        }
        quotas.change(backend, &pattern, bytes).await
    });
    outcome.map_err(to_error)
}
