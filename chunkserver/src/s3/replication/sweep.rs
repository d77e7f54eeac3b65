//! Going through a bucket's work records.

use std::collections::BTreeSet;
use std::time::Duration;

use tokio::sync::mpsc;
use tokio::time::Instant;

use super::session::{DELETES_AT_ONCE, Retries, Session};
use crate::s3::client::Outcome;
use crate::s3::error::Result;
use crate::s3::model::Backend;
use crate::s3::model::cursor::{Cursor, Scope, entries};
use crate::s3::model::names::{Kind, ObjectName, split_id};
use crate::s3::model::record::{Micros, Record};
use crate::s3::model::replication::{Progress, Replication, Rule, Work};
use crate::{Batch, Condition};

/// A sweep tries versions that have failed before until this many have failed again.
const FAILURES_MAX: u64 = 100;

/// A work record.
pub(super) struct Job {
    /// Of its version.
    pub id: String,
    /// Of its own chunk.
    pub version: crate::Version,
    pub work: Work,
}

/// Those of one key, the newest first.
pub(super) struct Jobs {
    pub key: String,
    pub jobs: Vec<Job>,
}

impl Job {
    pub fn chunk_key(&self, name: &ObjectName) -> String {
        name.with_id(Kind::Work, &self.id)
    }
}

#[derive(Default)]
pub(super) struct Swept {
    pub has_handed_out: bool,
    pub listing_time: Duration,
    oldest: Option<Micros>,
    has_failed_work: bool,
}

struct Sweep<'a> {
    session: &'a Session<'a>,
    hand_out: &'a mpsc::Sender<Jobs>,
    /// Set while versions that have failed are tried again: the key after which that is done.
    retries_after: Option<String>,
    /// The key at which too many had failed again.
    retried_to: String,
    failures_before: u64,
    swept: Swept,
}

/// Hands out all that is to be sent and is not under way, and notes the age of the backlog.
pub(super) async fn sweep(
    session: &Session<'_>,
    hand_out: &mpsc::Sender<Jobs>,
    retries: &mut Retries,
) -> Outcome<Swept> {
    let are_retries_due = retries.are_due();
    let mut sweep = Sweep {
        session,
        hand_out,
        retries_after: are_retries_due.then(|| retries.after.clone()),
        retried_to: String::new(),
        failures_before: session.tally.lock().failures,
        swept: Swept::default(),
    };
    let mut rules = Vec::from_iter(&session.rules.rules);
    rules.sort_by_key(|rule| &rule.prefix);
    for rule in rules {
        sweep.of_rule(rule).await?;
    }
    let swept = sweep.swept;
    let mut progress = session.progress.lock();
    progress.oldest = swept.oldest;
    if !swept.has_failed_work && session.tally.lock().failures == sweep.failures_before {
        progress.failure = None;
    }
    if swept.oldest.is_none() {
        *retries = Retries::default();
    } else if are_retries_due {
        retries.after = sweep.retried_to;
        retries.postpone();
    }
    Ok(swept)
}

impl Sweep<'_> {
    async fn of_rule(&mut self, rule: &Rule) -> Outcome<()> {
        let session = self.session;
        let base = Kind::Work.prefix_in(session.name);
        let scope = Scope {
            prefix: &rule.prefix,
            delimiter: "",
        };
        let mut options = Some(scope.options(&base, ""));
        // The key whose records may go on in the next page, unless it is under way.
        let mut last: Option<Jobs> = None;
        let mut busy = BTreeSet::new();
        while let Some(this_page) = options.take() {
            // A key that ends while its page is listed must not be handed out by that page.
            busy.extend(session.busy.lock().iter().cloned());
            let started = Instant::now();
            let page = session.backend().list(this_page.clone()).await?;
            self.swept.listing_time += started.elapsed();
            options = page.next().map(|last| this_page.start_after(last));
            let mut found = Vec::new();
            for entry in entries(&base, page) {
                let (key, id) = split_id(&entry.name);
                let Some(record) = entry.chunk.map(Record::<Work>::of).transpose()? else {
                    continue;
                };
                record.check_known()?;
                self.note(&record.value);
                let (version, work) = (record.chunk.version, record.value);
                found.push((String::from(key), Job { id, version, work }));
            }
            if rule.is_paused {
                // The first page has to do for the age of a backlog that only grows.
                let known = session.progress.lock().oldest;
                let known = known.filter(|_| !found.is_empty());
                self.swept.oldest = self.swept.oldest.into_iter().chain(known).min();
                return Ok(());
            }
            for (key, job) in found {
                if let Some(whole) = last.take_if(|last| last.key != key) {
                    self.offer(whole, &busy).await?;
                }
                let jobs = Vec::new();
                last.get_or_insert(Jobs { key, jobs }).jobs.push(job);
            }
            busy.retain(|key| last.as_ref().is_some_and(|last| last.key == *key));
        }
        match last {
            Some(whole) => self.offer(whole, &busy).await,
            None => Ok(()),
        }
    }

    fn note(&mut self, work: &Work) {
        let earlier = |oldest: Option<Micros>| {
            Some(oldest.map_or(work.since, |oldest| oldest.min(work.since)))
        };
        self.swept.oldest = earlier(self.swept.oldest);
        self.swept.has_failed_work |= work.has_failed;
        let mut progress = self.session.progress.lock();
        progress.oldest = earlier(progress.oldest);
    }

    async fn offer(&mut self, mut jobs: Jobs, busy: &BTreeSet<String>) -> Outcome<()> {
        if busy.contains(&jobs.key) {
            return Ok(());
        }
        let is_retried = (self.retries_after.as_ref()).is_some_and(|after| *after < jobs.key);
        if !is_retried && jobs.jobs.iter().any(|job| job.work.has_failed) {
            // A server that cannot keep ids orders versions as they come, so none may pass another.
            let is_exact = self.session.has_exact_destination();
            jobs.jobs.retain(|job| is_exact && !job.work.has_failed);
        }
        if is_retried && self.session.tally.lock().failures >= self.failures_before + FAILURES_MAX {
            self.retries_after = None;
            self.retried_to = jobs.key.clone();
        }
        if jobs.jobs.is_empty() {
            return Ok(());
        }
        self.swept.has_handed_out = true;
        self.session.hand_out(self.hand_out, jobs).await
    }
}

/// Deletes the work records of the keys that no rule is for. It is a race if the rules change.
pub(super) async fn drop_stale(
    backend: &Backend,
    bucket: &str,
    rules: Option<&Replication>,
    progress: &Record<Progress>,
) -> Result<()> {
    let mut records = Cursor::all(backend, Kind::Work.prefix_in(bucket));
    let mut stale = Vec::new();
    loop {
        let next = records.next().await?;
        if stale.len() == DELETES_AT_ONCE || (next.is_none() && !stale.is_empty()) {
            let delete = |batch: Batch, key: String| batch.delete(key, Condition::Always);
            let batch = stale.drain(..).fold(progress.check(Batch::new()), delete);
            backend.batch(batch).await?;
        }
        let Some(entry) = next else { return Ok(()) };
        let (key, _) = split_id(&entry.name);
        if rules.and_then(|rules| rules.rule_for(key)).is_none() {
            stale.extend(entry.chunk.map(|chunk| chunk.key));
        }
    }
}
