//! What a process knows about the catalog's log, and the wait of clients' writes for it.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};
use std::time::Duration;

use tokio::time::{Instant, timeout_at};

use super::catalog::{Gate, LogReport, has_restarted};
use super::nodes::unavailable;
use super::watched::Watched;
use crate::api::Basis;
use crate::{Error, ErrorKind, Result};

/// Writes wait while a change of this age is not on the nodes,
pub const LAG_MAX: Duration = Duration::from_secs(5);
/// and fail after this long.
const WAIT_MAX: Duration = Duration::from_secs(10);

/// Background work that changes many rows waits while the outbox has so many.
const CHANGES_MAX: u64 = 50_000;

#[derive(Default)]
pub struct LogWatch {
    seen: Watched<Seen>,
    /// As of the last report, plus what this process has committed since.
    live_bytes: AtomicI64,
}

#[derive(Default)]
struct Seen {
    /// The last report of a server that was admitted.
    report: Option<Arc<LogReport>>,
    /// When a change could be too old, for all that the report shows.
    writable_until: Option<Instant>,
    /// Since when that server has answered every check.
    steady_since: Option<Instant>,
    /// Why the last check gave no such report.
    failure: Option<Error>,
}

impl Seen {
    fn writable_server(&self) -> Option<Basis> {
        let report = self.report.as_ref()?;
        (Instant::now() < self.writable_until?).then_some(report.at.server)
    }
}

impl LogWatch {
    /// Takes in the report of an admitted server, and when it was asked for.
    pub fn note_report(&self, report: LogReport, asked: Instant) {
        self.set_live_bytes(report.totals.bytes);
        self.seen.update(|seen| {
            let is_same_server =
                (seen.report.as_ref()).is_some_and(|old| old.at.server == report.at.server);
            // Until a server's first record is on the nodes, an earlier one may still be the cluster's.
            let has_started = report.state.published >= report.state.start_record;
            *seen = Seen {
                writable_until: has_started.then(|| asked + LAG_MAX.saturating_sub(report.lag)),
                steady_since: Some(
                    seen.steady_since
                        .filter(|_| is_same_server)
                        .unwrap_or(asked),
                ),
                report: Some(Arc::new(report)),
                failure: None,
            };
        });
    }

    pub fn note_failure(&self, error: Error) {
        self.seen.update(|seen| {
            seen.writable_until = None;
            seen.steady_since = None;
            seen.failure = Some(error);
        });
    }

    pub fn last_report(&self) -> Option<Arc<LogReport>> {
        self.seen.look(|seen| seen.report.clone())
    }

    /// Waits for the next check that succeeds.
    pub async fn next_report(&self) -> Arc<LogReport> {
        loop {
            self.seen.changed().await;
            let success = |seen: &Seen| seen.report.clone().filter(|_| seen.failure.is_none());
            if let Some(report) = self.seen.look(success) {
                return report;
            }
        }
    }

    /// Keeps background work from filling the outbox faster than records empty it.
    pub async fn room_in_outbox(&self) {
        let has_room = |report: &Arc<LogReport>| report.changes < CHANGES_MAX;
        (self
            .seen
            .until(|seen| seen.report.as_ref().is_none_or(has_room)))
        .await;
    }

    /// How long the catalog has answered without a break.
    pub fn steady_time(&self) -> Duration {
        let since = self.seen.look(|seen| seen.steady_since);
        since.map_or(Duration::ZERO, |since| since.elapsed())
    }

    pub fn live_bytes(&self) -> u64 {
        self.live_bytes.load(Ordering::Relaxed).max(0) as u64
    }

    pub fn set_live_bytes(&self, bytes: i64) {
        self.live_bytes.store(bytes, Ordering::Relaxed);
    }

    pub fn add_live_bytes(&self, bytes: i64) {
        self.live_bytes.fetch_add(bytes, Ordering::Relaxed);
    }

    /// Waits until no change is too old and not on the nodes. Returns the server that says so.
    pub async fn wait(&self, gate: &Gate) -> Result<Basis> {
        let deadline = Instant::now() + WAIT_MAX;
        loop {
            let changed = self.seen.changed();
            if let Some(server) = self.seen.look(Seen::writable_server) {
                return Ok(server);
            }
            gate.ask_for_check();
            if timeout_at(deadline, changed).await.is_err() {
                return Err(unavailable(format!(
                    "a write has waited {WAIT_MAX:?} for the catalog's log to reach the nodes; \
                     `chunkserver cluster status` says why"
                )));
            }
            if let Some(error) = self.seen.look(|seen| seen.failure.clone()) {
                return Err(error);
            }
        }
    }

    /// Waits until a commit on `server` may be acknowledged.
    pub async fn wait_after_commit(&self, gate: &Gate, server: Basis) -> Result<()> {
        match self.wait(gate).await {
            Ok(admitted) if admitted == server => Ok(()),
            Ok(_) => Err(has_restarted()),
            Err(error) => Err(error.with_kind(ErrorKind::Unavailable)),
        }
    }
}
