//! One stretch of work on a bucket, which lasts until nothing more can be sent.
//!
//! Four loops run side by side: one finds the work, one sends it, one deletes the work records
//! that are done, and one keeps the bucket's [`Progress`] up to date.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::{FutureExt, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use tokio::sync::{OnceCell, mpsc};
use tokio::time::{Instant, sleep};
use tokio_stream::wrappers::ReceiverStream;

use super::destination::Destination;
use super::remotes::{KEYS_AT_ONCE, Links};
use super::scan;
use super::sweep::{self, Job, Jobs};
use crate::api::Priority;
use crate::private::Purpose;
use crate::s3::calls::Context;
use crate::s3::client::{Failure, Outcome};
use crate::s3::error::{Refusal, Result};
use crate::s3::model::Backend;
use crate::s3::model::bucket::{self, Bucket};
use crate::s3::model::names::ObjectName;
use crate::s3::model::record::{Micros, Record, SECOND, holding};
use crate::s3::model::replication::{Progress, Replication, Work};
use crate::s3::model::time::Now;
use crate::{Batch, Compose, Condition};

const REPORT_INTERVAL: Duration = Duration::from_secs(5);
/// Between two sweeps, unless a sweep takes longer than this to list the backlog.
const SWEEP_PAUSE: Duration = Duration::from_millis(500);
const RETRY_PAUSE_MIN: Duration = Duration::from_secs(5);
const RETRY_PAUSE_MAX: Duration = Duration::from_secs(300);
/// A version that has waited this long no longer gives way to puts.
const GIVING_WAY_MAX: Micros = 300 * SECOND;
/// So many keys have their work records deleted together.
const FINISHED_AT_ONCE: usize = 256;
/// So many work records with the longest keys fit any batch.
pub(super) const DELETES_AT_ONCE: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Ending {
    Done,
    /// All of the backlog has failed before, or is paused.
    Stuck,
    /// The remote or this store fails, or another process is at work.
    BrokenOff,
}

/// When the versions that have failed are tried again.
#[derive(Clone, Default)]
pub(super) struct Retries {
    /// The time, and the pause before it.
    next: Option<(Instant, Duration)>,
    /// The key after which the next attempt starts, so that each version gets its turn.
    pub after: String,
}

impl Retries {
    pub fn are_due(&self) -> bool {
        self.next.is_none_or(|(time, _)| time <= Instant::now())
    }

    pub fn postpone(&mut self) {
        let pause = self
            .next
            .map_or(RETRY_PAUSE_MIN, |(_, pause)| RETRY_PAUSE_MAX.min(2 * pause));
        self.next = Some((Instant::now() + pause, pause));
    }
}

pub(super) struct Session<'a> {
    pub context: &'a Context,
    links: &'a Links,
    pub name: &'a str,
    pub rules: Replication,
    /// As it is to be stored.
    pub progress: Mutex<Progress>,
    destination: OnceCell<Destination>,
    /// The keys that have been handed out, and whose work records are still to be deleted.
    pub busy: Mutex<BTreeSet<String>>,
    pub tally: Mutex<Tally>,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Tally {
    pub handed_out: u64,
    pub failures: u64,
}

async fn load(backend: &Backend, name: &str) -> Result<(Option<Bucket>, Record<Progress>)> {
    let keys = [&*bucket::chunk_key(name), &Progress::chunk_key(name)];
    let mut chunks = backend.look_up(&keys, Purpose::Describe).await?.chunks;
    let progress = Record::of(chunks.pop().flatten().ok_or_else(Refusal::race)?)?;
    let bucket = chunks
        .pop()
        .flatten()
        .map(|found| bucket::of(name, Some(found)));
    Ok((bucket.transpose()?, progress))
}

/// It is a race if the rules have changed, or another process has taken over.
async fn save(backend: &Backend, stored: &mut Record<Progress>, wanted: Progress) -> Result<()> {
    if stored.value == wanted {
        let now = Record::<Progress>::read(backend, &stored.chunk.key).await?;
        let is_same = now.is_some_and(|now| now.chunk.version == stored.chunk.version);
        return is_same.then_some(()).ok_or_else(Refusal::race);
    }
    stored.value = wanted;
    let batch = stored.save(Batch::new().priority(Priority::Freeing))?;
    stored.chunk = backend.batch(batch).await?.remove(0);
    Ok(())
}

pub(super) async fn run(
    context: &Context,
    links: &Links,
    process: &str,
    name: &str,
    retries: &mut Retries,
) -> Ending {
    let outcome = try_to_run(context, links, process, name, retries).await;
    outcome.unwrap_or_else(|error| {
        tracing::debug!(bucket = name, %error, "a bucket's replication is broken off");
        Ending::BrokenOff
    })
}

async fn try_to_run(
    context: &Context,
    links: &Links,
    process: &str,
    name: &str,
    retries: &mut Retries,
) -> Result<Ending> {
    let backend = &*context.backend;
    let sender = format!("{process} {name}");
    let (_, earlier) = load(backend, name).await?;
    if earlier.value.sender != sender && backend.is_held(&earlier.value.sender).await? {
        return Ok(Ending::BrokenOff);
    }
    let _hold = backend.hold(&sender).await?;
    let (bucket, mut stored) = load(backend, name).await?;
    if stored.chunk.version != earlier.chunk.version {
        return Err(Refusal::race());
    }
    let mut progress = Progress {
        sender,
        ..stored.value.clone()
    };
    save(backend, &mut stored, progress.clone()).await?;

    let rules = bucket.and_then(|bucket| bucket.value.replication);
    if progress.has_stale_work || rules.is_none() {
        sweep::drop_stale(backend, name, rules.as_ref(), &stored).await?;
        (progress.has_stale_work, progress.oldest) = (false, None);
    }
    let Some(rules) = rules else {
        backend.batch(stored.delete(Batch::new())?).await?;
        return Ok(Ending::Done);
    };
    let session = Session {
        context,
        links,
        name,
        rules,
        progress: Mutex::new(progress),
        destination: OnceCell::new(),
        busy: Mutex::default(),
        tally: Mutex::default(),
    };
    let outcome = session.work(&mut stored, retries).await?;
    let mut progress = session.progress.into_inner();
    if let Err(failure) = &outcome
        && stored.value.outage.is_none()
    {
        tracing::warn!(bucket = name, %failure, "a bucket cannot be replicated for now");
    }
    progress.outage = outcome.as_ref().err().map(Failure::to_string);
    save(backend, &mut stored, progress).await?;
    Ok(outcome.unwrap_or(Ending::BrokenOff))
}

impl Session<'_> {
    pub fn backend(&self) -> &Backend {
        &*self.context.backend
    }

    /// The outer failure is that of storing the progress.
    async fn work(
        &self,
        stored: &mut Record<Progress>,
        retries: &mut Retries,
    ) -> Result<Outcome<Ending>> {
        let (hand_out, jobs) = mpsc::channel(KEYS_AT_ONCE);
        let (hand_in, done) = mpsc::channel(FINISHED_AT_ONCE);
        let work = async {
            let (ending, ..) = tokio::try_join!(
                biased;
                self.find(hand_out, retries),
                self.send(jobs, hand_in),
                self.finish(done),
            )?;
            Ok(ending)
        };
        let mut work = work.boxed();
        loop {
            tokio::select! {
                biased;
                outcome = &mut work => return Ok(outcome),
                () = sleep(REPORT_INTERVAL) => {}
            }
            let mut report = self.report(stored).boxed();
            tokio::select! {
                biased;
                outcome = &mut work => return report.await.map(|()| outcome),
                reported = &mut report => reported?,
            }
        }
    }

    async fn report(&self, stored: &mut Record<Progress>) -> Result<()> {
        if let Some(destination) = self.destination.get() {
            let link = self
                .links
                .get(self.backend(), &self.context.vault, &self.rules.remote);
            if !Arc::ptr_eq(&link.await?, &destination.link) {
                return Err(Refusal::race());
            }
        }
        let wanted = self.progress.lock().clone();
        save(self.backend(), stored, wanted).await
    }

    async fn destination(&self) -> Outcome<&Destination> {
        let connect = || async {
            let backend = self.backend();
            let link = self
                .links
                .get(backend, &self.context.vault, &self.rules.remote)
                .await?;
            let own = bucket::load(backend, self.name).await?;
            let destination = Destination::reach(backend, link, &own, &self.rules).await?;
            let known = self.progress.lock().destination.clone();
            if known.is_some_and(|known| known != destination.identity) {
                self.start_anew(own, &destination.identity).await?;
                return Err(Failure::passing("the destination has changed"));
            }
            let mut progress = self.progress.lock();
            progress.destination = Some(destination.identity.clone());
            progress.outage = None;
            Ok(destination)
        };
        self.destination.get_or_try_init(connect).await
    }

    /// Has all versions looked at again, for a destination that may lack any of them.
    async fn start_anew(&self, mut bucket: Bucket, identity: &str) -> Result<()> {
        let rules = bucket.value.replication.as_mut();
        let rules = rules.filter(|rules| rules.generation == self.rules.generation);
        let rules = rules.ok_or_else(Refusal::race)?;
        rules.generation = self.backend().random().draw();
        let progress = Progress {
            destination: Some(identity.into()),
            ..Progress::at_start(Some(rules))
        };
        (progress.save_with(self.backend(), &bucket, Condition::Always, Batch::new())).await?;
        tracing::warn!(
            bucket = self.name,
            "the destination is new or has been restored, so all versions are replicated again"
        );
        Ok(())
    }

    async fn find(&self, hand_out: mpsc::Sender<Jobs>, retries: &mut Retries) -> Outcome<Ending> {
        loop {
            let was_idle = self.busy.lock().is_empty();
            let swept = sweep::sweep(self, &hand_out, retries).await?;
            let is_scanning = self.progress.lock().scanned_to.is_some();
            if is_scanning {
                scan::go_on(self, &hand_out).await?;
            } else if !was_idle || !self.busy.lock().is_empty() || swept.has_handed_out {
                sleep(SWEEP_PAUSE.max(swept.listing_time)).await;
            } else {
                break;
            }
        }
        // Even with nothing to send, the destination may be a new one that lacks everything.
        if !self.rules.rules.iter().all(|rule| rule.is_paused) {
            self.destination().await?;
        }
        match self.tally.lock().handed_out == 0 && self.progress.lock().oldest.is_some() {
            true => Ok(Ending::Stuck),
            false => Ok(Ending::Done),
        }
    }

    /// Whether the destination was one of our servers when it was last reached.
    pub fn has_exact_destination(&self) -> bool {
        (self.progress.lock().destination.as_deref()).is_some_and(Destination::is_exact)
    }

    pub async fn hand_out(&self, to: &mpsc::Sender<Jobs>, jobs: Jobs) -> Outcome<()> {
        self.destination().await?;
        self.busy.lock().insert(jobs.key.clone());
        self.tally.lock().handed_out += 1;
        to.send(jobs).await.map_err(|_| Refusal::race().into())
    }

    async fn send(&self, jobs: mpsc::Receiver<Jobs>, hand_in: mpsc::Sender<Jobs>) -> Outcome<()> {
        let hand_in = &hand_in;
        let send = |jobs| async move {
            let done = self.send_key(jobs).await?;
            hand_in.send(done).await.map_err(|_| Refusal::race().into())
        };
        let jobs = ReceiverStream::new(jobs).map(Ok);
        jobs.try_for_each_concurrent(KEYS_AT_ONCE, send)
            .boxed()
            .await
    }

    /// Sends the versions of one key in turn, the oldest first. Returns those that are done.
    async fn send_key(&self, Jobs { key, jobs }: Jobs) -> Outcome<Jobs> {
        let destination = self.destination().await?;
        let _turn = destination.link.turns.acquire().await;
        let now = Now::of(self.backend()).later;
        if jobs.iter().all(|job| now - job.work.since < GIVING_WAY_MAX) {
            self.context.pacer.give_way().await;
        }
        let name = ObjectName::new(self.name, &key)?;
        let mut done = Vec::new();
        let mut sending = destination.sending(self.context, &self.rules, &name);
        for job in jobs.into_iter().rev() {
            match sending.send(&job.id, job.work.is_new).await {
                Ok(()) => done.push(job),
                Err(failure) => {
                    // Otherwise one version that fails would pass for an outage, and hold up all.
                    destination
                        .check(self.backend(), self.name, &self.rules)
                        .await?;
                    self.note_failure(&name, job, &failure).await?;
                    if !sending.may_go_on() {
                        break;
                    }
                }
            }
        }
        Ok(Jobs { key, jobs: done })
    }

    async fn note_failure(&self, name: &ObjectName, job: Job, failure: &Failure) -> Result<()> {
        self.tally.lock().failures += 1;
        self.progress.lock().failure = Some(format!("{:?}: {failure}", name.key));
        if job.work.has_failed {
            return Ok(());
        }
        tracing::warn!(bucket = name.bucket, key = name.key, %failure, "a version cannot be replicated");
        let failed = Work {
            has_failed: true,
            ..Work::of_known(job.work.since)
        };
        let compose = holding(
            Compose::new().condition(Condition::IfVersion(job.version)),
            &failed,
        );
        let batch = Batch::new().priority(Priority::Freeing);
        let written = self
            .backend()
            .batch(batch.compose(job.chunk_key(name), compose))
            .await;
        unless_raced(written.map(drop))
    }

    async fn finish(&self, done: mpsc::Receiver<Jobs>) -> Outcome<()> {
        let mut done = ReceiverStream::new(done).ready_chunks(FINISHED_AT_ONCE);
        while let Some(keys) = done.next().await {
            let mut records = Vec::new();
            for Jobs { key, jobs } in &keys {
                let name = ObjectName::new(self.name, key)?;
                records.extend(jobs.iter().map(|job| (job.chunk_key(&name), job.version)));
            }
            for some in records.chunks(FINISHED_AT_ONCE) {
                let batches =
                    Vec::from_iter(some.chunks(DELETES_AT_ONCE).map(|some| self.delete(some)));
                futures::future::try_join_all(batches).await?;
            }
            let mut busy = self.busy.lock();
            for jobs in keys {
                busy.remove(&jobs.key);
            }
        }
        Ok(())
    }

    /// Deletes those of the work records that have not been written again since they were listed.
    async fn delete(&self, records: &[(String, crate::Version)]) -> Result<()> {
        let delete = |batch: Batch, (key, version): &(String, _)| {
            batch.delete(key, Condition::IfVersion(*version))
        };
        let together = self
            .backend()
            .batch(records.iter().fold(Batch::new(), delete));
        match together.await.map_err(Refusal::from) {
            Err(refusal) if refusal.is_race() => {
                for record in records {
                    unless_raced(
                        self.backend()
                            .batch(delete(Batch::new(), record))
                            .await
                            .map(drop),
                    )?;
                }
                Ok(())
            }
            outcome => outcome.map(drop),
        }
    }
}

/// A work record that has changed is for a later change of its version, and stays.
fn unless_raced(outcome: crate::Result<()>) -> Result<()> {
    match outcome.map_err(Refusal::from) {
        Err(refusal) if refusal.is_race() => Ok(()),
        outcome => outcome,
    }
}
