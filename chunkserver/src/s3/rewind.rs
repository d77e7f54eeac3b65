//! Making the versions of an earlier time current again, by adding versions and destroying none.

use std::sync::Arc;
use std::time::SystemTime;

use futures::{FutureExt, TryStreamExt, stream};
use http::Method;
use parking_lot::Mutex;
use serde::Serialize;

use super::calls::STORAGE_CLASS;
use super::client::{
    Document, Endpoint, Entry, Failure, FarBucket, Lister, Listing, Outcome, S3Access, Transport,
    connect, insist,
};
use super::model::record::{Micros, SECOND, micros_of};
use crate::Result;

const JOBS: usize = 32;
const ATTEMPTS_MAX: u32 = 6;

/// Gives each key of a bucket with versioning the object that it had at some time.
pub struct Rewinder {
    bucket: FarBucket,
    before: Micros,
    prefix: String,
    is_dry_run: bool,
}

/// A key that has changed since the time.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Rewound {
    /// The object's key.
    pub key: String,
    /// The version that is copied. `None` if the key had no object then, so that it gets a delete marker.
    pub version_id: Option<String>,
    /// Why it stays as it is.
    pub error: Option<String>,
}

/// How many keys a rewind has found in each state.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct RewindTotals {
    /// They are as they were.
    pub unchanged: u64,
    /// They have got their earlier object again.
    pub restored: u64,
    /// They have got a delete marker.
    pub deleted: u64,
    /// They could not be changed.
    pub failed: u64,
}

impl Rewinder {
    /// It goes back to the start of the second of `time`, because versions are dated in whole seconds.
    pub fn new(server: &S3Access, bucket: &str, time: SystemTime) -> Result<Self> {
        Self::over(server, connect(server)?, bucket, time)
    }

    pub(super) fn over(
        server: &S3Access,
        transport: Arc<dyn Transport>,
        bucket: &str,
        time: SystemTime,
    ) -> Result<Self> {
        Ok(Self {
            bucket: Endpoint::new(server, transport)?.bucket(bucket),
            before: micros_of(time.into()) / SECOND * SECOND,
            prefix: String::new(),
            is_dry_run: false,
        })
    }

    /// Takes only the keys that start with this.
    pub fn prefix(mut self, prefix: &str) -> Self {
        self.prefix = prefix.into();
        self
    }

    /// Reports what it would do, and changes nothing.
    pub fn dry_run(mut self, is_dry_run: bool) -> Self {
        self.is_dry_run = is_dry_run;
        self
    }

    /// Reports each key that has changed. Another run goes on from wherever one was stopped.
    pub async fn run(&self, report: &(dyn Fn(Rewound) + Sync)) -> Result<RewindTotals> {
        Ok(self.try_to_run(report).await?)
    }

    async fn try_to_run(&self, report: &(dyn Fn(Rewound) + Sync)) -> Outcome<RewindTotals> {
        if insist(2, |_| self.bucket.versioning()).await? != "Enabled" {
            return Err(Failure::lasting(
                "the bucket needs versioning to be enabled, or this would destroy objects",
            ));
        }
        let totals = &Mutex::new(RewindTotals::default());
        let lister = Lister::new(&self.bucket, Listing::Versions, &self.prefix, ATTEMPTS_MAX);
        let keys = stream::try_unfold(lister, |mut lister| async move {
            Outcome::Ok(lister.next_key().await?.map(|key| (key, lister)))
        });
        let each = |(key, versions): (String, Vec<Entry>)| async move {
            let then = versions.iter().find(|version| version.date < self.before);
            let then = then.filter(|version| !version.is_marker);
            let current = versions.first().filter(|version| !version.is_marker);
            let outcome = insist(ATTEMPTS_MAX, |_| self.rewind(&key, then, current)).await;
            if outcome.as_ref().is_err_and(|failure| failure.is_passing) {
                self.bucket.versioning().await?;
            }
            let mut totals = totals.lock();
            *match (&outcome, then) {
                (Ok(false), _) => &mut totals.unchanged,
                (Ok(true), Some(_)) => &mut totals.restored,
                (Ok(true), None) => &mut totals.deleted,
                (Err(_), _) => &mut totals.failed,
            } += 1;
            if !matches!(outcome, Ok(false)) {
                report(Rewound {
                    key,
                    version_id: then.map(|version| version.id.clone()),
                    error: outcome.err().map(|failure| failure.to_string()),
                });
            }
            Ok(())
        };
        keys.try_for_each_concurrent(JOBS, each).boxed().await?;
        Ok(*totals.lock())
    }

    /// Returns whether the key had to be changed.
    async fn rewind(
        &self,
        key: &str,
        then: Option<&Entry>,
        current: Option<&Entry>,
    ) -> Outcome<bool> {
        let is_as_it_was = match (then, current) {
            (Some(then), Some(current)) => self.are_alike(key, then, current).await?,
            _ => then.is_none() && current.is_none(),
        };
        match then {
            _ if is_as_it_was || self.is_dry_run => {}
            Some(then) => self.copy(key, then).await?,
            None => drop(self.bucket.call_on(Method::DELETE, key).send().await?),
        }
        Ok(!is_as_it_was)
    }

    /// They are if an earlier run has made the one from the other.
    async fn are_alike(&self, key: &str, a: &Entry, b: &Entry) -> Outcome<bool> {
        if a.id == b.id || (&a.etag, a.size) != (&b.etag, b.size) {
            return Ok(a.id == b.id);
        }
        let mut descriptions = Vec::new();
        for id in [&a.id, &b.id] {
            let head = self.bucket.call_on(Method::HEAD, key).with("versionId", id);
            let headers = head.send().await?.version().headers;
            descriptions.push((headers, self.bucket.tags_of(key, Some(id)).await?));
        }
        Ok(descriptions[0] == descriptions[1])
    }

    async fn copy(&self, key: &str, version: &Entry) -> Outcome<()> {
        let head = self
            .bucket
            .call_on(Method::HEAD, key)
            .with("versionId", &version.id);
        let source = head.target();
        let class = head.send().await?.header(STORAGE_CLASS);
        let call = self
            .bucket
            .call_on(Method::PUT, key)
            .header("x-amz-copy-source", source);
        let call = call
            .header_if(STORAGE_CLASS, class)
            .body(0, Default::default());
        call.read::<Document>().await?.check_is_stored()
    }
}
