//! Making the versions of an earlier time current again, by adding versions and destroying none.

use std::sync::Arc;
use std::time::SystemTime;

use futures::{FutureExt, TryStreamExt, stream};
use http::Method;
use parking_lot::Mutex;
use s3s::path::check_bucket_name;
use serde::Serialize;

use super::calls::STORAGE_CLASS;
use super::client::{
    Call, Document, Endpoint, Entry, Failure, FarBucket, Lister, Listing, Outcome, Reply, S3Access,
    Transport, connect, insist,
};
use super::model::record::{Micros, SECOND, micros_of};
use crate::Result;
use crate::api::invalid;

const JOBS: usize = 32;
const ATTEMPTS_MAX: u32 = 6;
/// A retention that ends sooner is not given to a copy, because a server refuses one that is over.
const RETENTION_MIN: Micros = 60 * SECOND;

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
        if !check_bucket_name(bucket) {
            return Err(invalid(format!("{bucket:?} is not the name of a bucket")));
        }
        if time > now() {
            let error = "that time is in the future; check its date and its zone";
            return Err(invalid(error));
        }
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

    fn lister(&self) -> Lister {
        Lister::new(&self.bucket, Listing::Versions, &self.prefix, ATTEMPTS_MAX)
    }

    async fn expires_old_versions(&self) -> Outcome<bool> {
        let read = |_| self.bucket.call(Method::GET).with("lifecycle", "").read();
        match insist::<Document, _>(2, read).await {
            Err(failure) if failure.has_status(&[404, 501]) => Ok(false),
            rules => Ok(rules?.expires_old_versions()),
        }
    }

    /// Fails unless the bucket keeps what a rewind replaces.
    async fn check_can_be_undone(&self) -> Outcome<()> {
        let objection = match &*insist(2, |_| self.bucket.versioning()).await? {
            "Enabled" if self.expires_old_versions().await? => {
                "a lifecycle rule of the bucket expires old versions, and could destroy what this \
                 replaces; disable the rule until you have checked the result"
            }
            "Enabled" => return Ok(()),
            "Suspended" => {
                "the bucket needs versioning to be enabled again; what was written and then \
                 overwritten while it was suspended cannot be brought back"
            }
            _ => "the bucket has never had versioning, so it has no earlier versions",
        };
        Err(Failure::lasting(objection))
    }

    /// A wrong year would otherwise delete every key, and a wrong prefix would look like a success.
    async fn check_has_older_version(&self) -> Outcome<()> {
        let mut lister = self.lister();
        while let Some((_, versions)) = lister.next_key().await? {
            if versions.iter().any(|version| version.date < self.before) {
                return Ok(());
            }
        }
        Err(Failure::lasting(match &*self.prefix {
            "" => "the bucket has no version from before that time; check the time".into(),
            prefix => format!(
                "no key that starts with {prefix:?} has a version from before that time; check \
                 the prefix and the time"
            ),
        }))
    }

    async fn try_to_run(&self, report: &(dyn Fn(Rewound) + Sync)) -> Outcome<RewindTotals> {
        self.check_can_be_undone().await?;
        self.check_has_older_version().await?;
        let totals = &Mutex::new(RewindTotals::default());
        let keys = stream::try_unfold(self.lister(), |mut lister| async move {
            Outcome::Ok(lister.next_key().await?.map(|key| (key, lister)))
        });
        let each = |(key, versions): (String, Vec<Entry>)| async move {
            let then = versions.iter().find(|version| version.date < self.before);
            let then = then.filter(|version| !version.is_marker);
            let current = versions.first().filter(|version| !version.is_marker);
            let outcome = insist(ATTEMPTS_MAX, |_| self.rewind(&key, then, current)).await;
            match &outcome {
                Err(failure) if failure.is_passing => drop(self.bucket.versioning().await?),
                Err(failure) if lacks_room(failure) => return Err(no_room(&key, failure)),
                _ => {}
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
            _ if is_as_it_was => {}
            Some(then) => self.copy(key, then).await?,
            None if self.is_dry_run => {}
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
            let Some(head) = self.describe(key, id).await? else {
                return Ok(false);
            };
            let headers = head.version().headers;
            descriptions.push((headers, self.bucket.tags_of(key, Some(id)).await?));
        }
        Ok(descriptions[0] == descriptions[1])
    }

    fn head(&self, key: &str, id: &str) -> Call<'_> {
        self.bucket.call_on(Method::HEAD, key).with("versionId", id)
    }

    /// `None` if the version is under a client's encryption key.
    async fn describe(&self, key: &str, id: &str) -> Outcome<Option<Reply>> {
        let reply = self.head(key, id).send_expecting(&[400]).await?;
        Ok(Some(reply).filter(|reply| reply.status.is_success()))
    }

    async fn copy(&self, key: &str, entry: &Entry) -> Outcome<()> {
        let head = self.describe(key, &entry.id).await?.ok_or_else(|| {
            Failure::lasting("it is under a client's encryption key; copy it with that key")
        })?;
        if self.is_dry_run {
            return Ok(());
        }
        let mut version = head.version();
        let soonest = micros_of(now().into()) + RETENTION_MIN;
        version.retention.take_if(|lock| lock.until < soonest);
        let call = self.bucket.call_on(Method::PUT, key);
        let call = call
            .header("x-amz-copy-source", self.head(key, &entry.id).target())
            .header_if(STORAGE_CLASS, head.header(STORAGE_CLASS))
            .with_locks_of(&version)
            .body(0, Default::default());
        call.read::<Document>().await?.check_is_stored()
    }
}

#[expect(
    clippy::disallowed_methods,
    reason = "a client of the store has only its host's clock"
)]
fn now() -> SystemTime {
    SystemTime::now()
}

fn lacks_room(failure: &Failure) -> bool {
    failure.code == "QuotaExceeded" || failure.has_status(&[507])
}

/// Going on would only delete keys. The server's own advice is to delete old versions.
fn no_room(key: &str, failure: &Failure) -> Failure {
    Failure::lasting(format!(
        "the rewind has stopped, because there is no room for a copy of {key:?} ({}). Raise the \
         quota or add drives, and repeat it. Keep the old versions, which are the good ones",
        failure.code
    ))
}
