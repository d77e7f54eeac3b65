//! The pass that expires objects, old versions and uploads by their buckets' lifecycle rules.

use futures::future::join_all;
use http::StatusCode;
use parking_lot::Mutex;

use super::Backend;
use super::bucket::Bucket;
use super::cursor::{Cursor, Entry, Scope};
use super::history::History;
use super::lifecycle::{self, Expiry, Rules, Successor};
use super::listing::{Listed, Versions};
use super::names::{self, Kind, ObjectName};
use super::record::Micros;
use super::removal::Removal;
use super::replication::{self, Status};
use super::upload::Upload;
use super::version::Stored;
use crate::Batch;
use crate::s3::error::{Refusal, Result};

/// About this many versions are expired together, and share their flushes.
const VERSIONS_AT_ONCE: usize = 256;
/// The versions of one key stay together up to this many.
const KEY_VERSIONS_MAX: usize = 1024;

/// Applies the rules of every bucket as of `now`. What fails holds up nothing else, and the first
/// failure is returned at the end.
pub async fn expire_all(backend: &Backend, now: Micros) -> Result<()> {
    let mut is_pool_full = false;
    loop {
        let tally = Mutex::new(Tally {
            is_pool_full,
            ..Tally::default()
        });
        let mut buckets = Cursor::all(backend, Kind::Bucket.prefix());
        while let Some(entry) = buckets.next().await? {
            if let Err(failure) = expire_bucket(backend, entry, now, &tally).await {
                tally.lock().note_failure(failure);
            }
        }
        let tally = tally.into_inner();
        // A delete marker needs space, which the rest of the pass may have freed.
        if !(tally.lacked_space && (tally.has_expired || !is_pool_full)) {
            return tally.failure.map_or(Ok(()), Err);
        }
        is_pool_full = true;
    }
}

/// Says whether to stop counting, given the count so far.
pub type IsEnough<'a> = dyn Fn(u64) -> bool + Sync + 'a;

/// How many versions and uploads the rules expire at the time `to`, but not yet at `from`.
pub async fn count_due(
    backend: &Backend,
    from: Micros,
    to: Micros,
    is_enough: &IsEnough<'_>,
) -> Result<u64> {
    let mut count = 0;
    let mut buckets = Cursor::all(backend, Kind::Bucket.prefix());
    while let Some(Entry { name, chunk }) = buckets.next().await? {
        let Some(chunk) = chunk.filter(|chunk| chunk.length > 0) else {
            continue;
        };
        let bucket = Bucket::of(chunk)?;
        let rules = lifecycle::read(backend, &bucket).await?;
        let rules = Rules::enabled(&rules);
        let mut uploads = Cursor::all(backend, Kind::Upload.prefix_in(&name));
        while !is_enough(count)
            && let Some(upload) = uploads.next().await?
        {
            let (key, id) = names::split_id(&upload.name);
            count += u64::from(rules.abort(key, &id, to) && !rules.abort(key, &id, from));
        }
        for prefix in rules.prefixes() {
            let mut candidates = Candidates::new(backend, &name, prefix).await?;
            while !is_enough(count)
                && let Some(candidate) = candidates.next().await?
            {
                let Candidate { key, stored, .. } = &candidate;
                let is_latest = candidate.successor.is_none();
                let fate = |time| {
                    let is_overdue = is_latest && rules.is_overdue(&bucket, key, stored, time);
                    (candidate.expiry(&rules, time).is_some(), is_overdue)
                };
                count += u64::from(fate(to) > fate(from));
            }
        }
    }
    Ok(count)
}

/// What a pass has met so far.
#[derive(Default)]
struct Tally {
    has_expired: bool,
    lacked_space: bool,
    /// This round of the pass has lacked space, or an earlier one has.
    is_pool_full: bool,
    failure: Option<Refusal>,
}

impl Tally {
    fn note_failure(&mut self, failure: Refusal) {
        self.lacked_space |= failure.0.status_code() == Some(StatusCode::INSUFFICIENT_STORAGE);
        self.is_pool_full |= self.lacked_space;
        self.failure.get_or_insert(failure);
    }

    /// Returns whether something was expired. What has changed since it was listed is left to the
    /// next pass, which judges it anew.
    fn note(&mut self, outcome: Result<bool>) -> bool {
        match outcome {
            Ok(is_expired) => {
                self.has_expired |= is_expired;
                return is_expired;
            }
            Err(refusal) if refusal.is_race() => {}
            Err(failure) => self.note_failure(failure),
        }
        false
    }
}

struct Candidate {
    key: String,
    stored: Stored,
    /// Absent for the newest version of its key.
    successor: Option<Successor>,
}

impl Candidate {
    fn expiry(&self, rules: &Rules<'_>, now: Micros) -> Option<Expiry> {
        rules.expiry(&self.key, &self.stored, self.successor, now)
    }
}

/// The versions under a prefix. One that cannot be read is an error, after which the others follow.
/// They then seem to have been replaced later than they were, so none expires early.
struct Candidates<'a> {
    versions: Versions<'a>,
    last: Option<Successor>,
}

impl<'a> Candidates<'a> {
    async fn new(backend: &'a Backend, bucket: &str, prefix: &str) -> Result<Self> {
        let scope = Scope {
            prefix,
            delimiter: "",
        };
        Ok(Self {
            versions: Versions::new(backend, bucket, scope, "", None).await?,
            last: None,
        })
    }

    async fn next(&mut self) -> Result<Option<Candidate>> {
        let Some(Listed {
            key,
            stored: Some(stored),
            is_latest,
        }) = self.versions.next().await?
        else {
            return Ok(None);
        };
        let successor = self.last.filter(|_| !is_latest);
        self.last = Some(Successor {
            created: stored.value.created(),
            place: super::version::time_in(&stored.value.id),
            newer_noncurrent: successor.map_or(0, |successor| successor.newer_noncurrent + 1),
        });
        Ok(Some(Candidate {
            key,
            stored,
            successor,
        }))
    }
}

/// The pass over one bucket.
struct Pass<'a> {
    backend: &'a Backend,
    name: &'a str,
    bucket: &'a Bucket,
    rules: Rules<'a>,
    now: Micros,
    tally: &'a Mutex<Tally>,
}

async fn expire_bucket(
    backend: &Backend,
    entry: Entry,
    now: Micros,
    tally: &Mutex<Tally>,
) -> Result<()> {
    let Some(chunk) = entry.chunk.filter(|chunk| chunk.length > 0) else {
        return Ok(());
    };
    let bucket = Bucket::of(chunk)?;
    bucket.check_known()?;
    let rules = lifecycle::read(backend, &bucket).await?;
    let pass = Pass {
        backend,
        name: &entry.name,
        bucket: &bucket,
        rules: Rules::enabled(&rules),
        now,
        tally,
    };
    pass.abort_uploads().await?;
    for prefix in pass.rules.prefixes() {
        pass.expire_versions(prefix).await?;
    }
    Ok(())
}

impl Pass<'_> {
    async fn abort_uploads(&self) -> Result<()> {
        let mut uploads = Cursor::all(self.backend, Kind::Upload.prefix_in(self.name));
        while let Some(Entry { name, chunk }) = uploads.next().await? {
            let (key, id) = names::split_id(&name);
            // The call that completed an upload may have been lost in a restore.
            let chunk = chunk.filter(|chunk| chunk.version >= self.backend.restored_below());
            let Some(chunk) = chunk.filter(|_| self.rules.abort(key, &id, self.now)) else {
                continue;
            };
            let abort = async {
                let if_same_rules = self.bucket.check(Batch::new());
                let upload = Upload::of(chunk)?;
                upload.abort(self.backend, if_same_rules).await
            };
            let outcome = abort.await.map(|()| true);
            if self.tally.lock().note(outcome) {
                tracing::info!(
                    bucket = self.name,
                    key,
                    upload_id = id,
                    "a lifecycle rule has aborted an upload"
                );
            }
        }
        Ok(())
    }

    async fn expire_versions(&self, prefix: &str) -> Result<()> {
        let mut candidates = Candidates::new(self.backend, self.name, prefix).await?;
        let mut due = Vec::new();
        while let Some(next) = candidates.next().await.transpose() {
            let candidate = match next {
                Ok(candidate) => candidate,
                Err(failure) => {
                    self.tally.lock().note_failure(failure);
                    continue;
                }
            };
            let count_max = match candidate.successor {
                None => VERSIONS_AT_ONCE,
                Some(_) => KEY_VERSIONS_MAX,
            };
            if due.len() >= count_max {
                self.expire_due(&std::mem::take(&mut due)).await?;
            }
            if let Some(expiry) = candidate.expiry(&self.rules, self.now)
                && !self.is_unsent(&candidate).await?
            {
                due.push((expiry, candidate));
            }
        }
        self.expire_due(&due).await
    }

    /// Whatever queues the version after this also rewrites it, so it is then no longer as listed.
    async fn is_unsent(&self, candidate: &Candidate) -> Result<bool> {
        let name = ObjectName::new(self.name, &candidate.key)?;
        let version = &candidate.stored.value;
        let status = replication::status(self.backend, &self.bucket.value, &name, version);
        Ok(status.await?.is_some_and(Status::is_unsent))
    }

    /// Different keys go at once. Fails if the bucket's settings have changed, to end its pass.
    async fn expire_due(&self, due: &[(Expiry, Candidate)]) -> Result<()> {
        if due.is_empty() {
            return Ok(());
        }
        let keys = due.chunk_by(|a, b| a.1.key == b.1.key);
        join_all(Vec::from_iter(keys.map(|key| self.expire_key(key)))).await;
        let bucket = Bucket::read(self.backend, &self.bucket.chunk.key).await?;
        match bucket.is_none_or(|bucket| self.is_of_same_rules(&bucket)) {
            true => Ok(()),
            false => Err(Refusal::race()),
        }
    }

    fn is_of_same_rules(&self, bucket: &Bucket) -> bool {
        bucket.chunk.version == self.bucket.chunk.version
    }

    /// The old versions go first, because that frees space and may leave a marker alone.
    async fn expire_key(&self, due: &[(Expiry, Candidate)]) {
        let name = ObjectName {
            bucket: self.name.into(),
            key: due[0].1.key.clone(),
        };
        let latest_count = usize::from(due[0].0 != Expiry::Older);
        let (latest, older) = due.split_at(latest_count);
        self.remove_older(&name, older).await;
        for (expiry, Candidate { stored, .. }) in latest {
            let outcome = self.expire_latest(&name, *expiry, stored).await;
            self.note(&name, stored, outcome);
        }
    }

    async fn remove_older(&self, name: &ObjectName, due: &[(Expiry, Candidate)]) {
        // A version that has moved or changed since it was listed has another chunk version.
        let is_as_listed = |index: usize, history: &History, found: &Stored| {
            Ok(self.is_of_same_rules(&history.bucket)
                && found.chunk.version == due[index].1.stored.chunk.version
                && history.latest_id() != Some(&found.value.id))
        };
        let removal = Removal {
            backend: self.backend,
            name,
            now: self.now,
            bypasses_governance: false,
            judge: &is_as_listed,
        };
        let ids = Vec::from_iter(due.iter().map(|(_, old)| old.stored.value.id.as_str()));
        for ((_, old), outcome) in due.iter().zip(removal.run(&ids).await) {
            self.note(name, &old.stored, outcome.map(|removed| removed.is_some()));
        }
    }

    async fn expire_latest(
        &self,
        name: &ObjectName,
        expiry: Expiry,
        stored: &Stored,
    ) -> Result<bool> {
        let history = History::load_to_remove(self.backend, name, 1).await?;
        let is_as_listed = |latest: &Stored| latest.chunk.version == stored.chunk.version;
        if !self.is_of_same_rules(&history.bucket) || !history.latest().is_some_and(is_as_listed) {
            return Ok(false);
        }
        // In a full pool a marker would take the space that the pass frees, and free nothing yet.
        let goes_unmarked = self.tally.lock().is_pool_full
            && !history.has_older()
            && (self.rules).is_overdue(self.bucket, &name.key, stored, self.now);
        if expiry == Expiry::Current && !goes_unmarked {
            history.add_marker(self.backend).await.map(|_| true)
        } else if goes_unmarked || history.has_only_a_marker() {
            let only = std::slice::from_ref(stored);
            let removed = history.remove(self.backend, only, self.now, false);
            removed.await.map(|()| true)
        } else {
            Ok(false)
        }
    }

    fn note(&self, name: &ObjectName, stored: &Stored, outcome: Result<bool>) {
        if self.tally.lock().note(outcome) {
            tracing::info!(
                bucket = self.name,
                key = name.key,
                version_id = stored.value.public_id(),
                "a lifecycle rule has expired a version"
            );
        }
    }
}
