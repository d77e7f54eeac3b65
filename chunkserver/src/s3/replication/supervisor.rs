//! When each bucket's replication runs. Without a backlog, it only asks once a day whether the destination is the same.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::stream::FuturesUnordered;
use futures::{FutureExt, StreamExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep};

use super::remotes::{Links, seal_secrets};
use super::report::all_progress;
use super::session::{self, Ending, Retries};
use crate::s3::calls::Context;
use crate::s3::client::Connect;
use crate::s3::error::Result;
use crate::s3::model::replication::Progress;

const INTERVAL: Duration = Duration::from_secs(1);
const INTERVAL_WITHOUT_RULES: Duration = Duration::from_secs(5);
const OUTAGE_PAUSE_MAX: Duration = Duration::from_secs(30);
const CHECK_INTERVAL: Duration = Duration::from_secs(24 * 3600);

/// What this process remembers of a bucket between two sessions.
#[derive(Default)]
struct Pace {
    is_running: bool,
    idle_since: Option<Instant>,
    /// Of the rules that the last session went by.
    revision: u32,
    /// The backlog that it began with, if it could send none of that.
    stuck_at: Option<i64>,
    /// It was broken off. No session starts before this time, and the pause was this long.
    outage: Option<(Instant, Duration)>,
    retries: Retries,
}

impl Pace {
    fn is_due(&mut self, progress: &Progress, backlog: i64) -> bool {
        if self.is_running {
            return false;
        }
        if self.revision != progress.revision {
            *self = Self {
                revision: progress.revision,
                ..Self::default()
            };
        }
        let is_unchecked =
            self.idle_since.get_or_insert_with(Instant::now).elapsed() >= CHECK_INTERVAL;
        let has_chores = progress.has_stale_work || progress.scanned_to.is_some() || is_unchecked;
        let has_report =
            progress.oldest.is_some() || progress.outage.is_some() || progress.failure.is_some();
        let has_work = (backlog > 0 || has_report)
            && (self.stuck_at != Some(backlog) || self.retries.are_due());
        (has_chores || has_work) && self.outage.is_none_or(|(until, _)| until <= Instant::now())
    }

    fn end(&mut self, ending: Ending, retries: Retries) {
        self.is_running = false;
        self.idle_since = None;
        self.retries = retries;
        self.stuck_at.take_if(|_| ending != Ending::Stuck);
        let pause = self
            .outage
            .map_or(INTERVAL, |(_, pause)| OUTAGE_PAUSE_MAX.min(2 * pause));
        self.outage = (ending == Ending::BrokenOff).then(|| (Instant::now() + pause, pause));
    }
}

/// Never returns.
pub(in crate::s3) async fn run(context: &Context, connect: Connect) {
    let backend = &*context.backend;
    if backend.is_read_only() {
        return std::future::pending().await;
    }
    let links = &Links::new(connect);
    let process = &format!("replication {:016x}", backend.random().draw::<u64>());
    let worker = backend.workers().named("s3_replication");
    let paces = &parking_lot::Mutex::new(BTreeMap::<String, Pace>::new());
    let (starter, mut starts) = mpsc::unbounded_channel();

    let watch = async {
        loop {
            let round = async {
                if context.vault.is_encrypting() {
                    retrying!(seal_secrets(backend, &context.vault).await)?;
                }
                let all = BTreeMap::from_iter(all_progress(backend).await?);
                paces
                    .lock()
                    .retain(|name, pace| pace.is_running || all.contains_key(name));
                if all.is_empty() {
                    return Result::<_>::Ok(INTERVAL_WITHOUT_RULES);
                }
                let backlogs = backend.bucket_backlogs().await?;
                for (name, progress) in all {
                    let backlog = backlogs.get(&name).copied().unwrap_or(0);
                    let mut paces = paces.lock();
                    let pace = paces.entry(name.clone()).or_default();
                    if pace.is_due(&progress, backlog) {
                        pace.is_running = true;
                        pace.stuck_at = Some(backlog);
                        (starter.send((name, pace.retries.clone())))
                            .expect("the receiver lives as long");
                    }
                }
                Ok(INTERVAL)
            };
            // The worker reports a failure, and the next round tries again.
            let pause = worker.round(round).await.unwrap_or(INTERVAL_WITHOUT_RULES);
            tokio::select! {
                biased;
                () = context.replication_changed.notified() => {}
                () = sleep(pause) => {}
            }
        }
    };
    let work = async {
        let mut sessions = FuturesUnordered::new();
        loop {
            tokio::select! {
                biased;
                Some((name, mut retries)) = starts.recv() => sessions.push(async move {
                    let ending = session::run(context, links, process, &name, &mut retries).await;
                    paces.lock().entry(name).or_default().end(ending, retries);
                }.boxed()),
                Some(()) = sessions.next() => {}
            }
        }
    };
    tokio::join!(biased; watch, work);
}
