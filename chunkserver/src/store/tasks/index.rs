//! The two tasks that write the index's runs: one from its tables, and one from other runs.
//!
//! Neither checkpoints nor deletes depend on them. If they cannot work, only puts stop.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use crate::ErrorKind;
use crate::queue::Class;
use crate::runtime::worker::Worker;
use crate::store::engine::{Engine, MergeJob};
use crate::store::ids::SegmentId;
use crate::store::pages::{Destination, merge_slice, rewrite_part, write_table};
use crate::store::shared::Shared;

/// After this many failures in a row, the puts that wait for a table are told.
const FAILURES_MAX: u32 = 6;
/// A part that could not be read is tried again after this long.
const RETRY_PAUSE: Duration = Duration::from_secs(60);

async fn back_off(failures: u32) {
    sleep(Duration::from_millis(5 << failures.min(10))).await;
}

pub async fn write_tables(shared: Arc<Shared>, worker: Worker) {
    let mut failures = 0;
    loop {
        let begin = |engine: &mut Engine| {
            let can_write = engine.can_write_table();
            engine.reports_mut().index.is_writing_table = can_write;
            can_write.then_some(())
        };
        shared.until(begin).await;
        // Clients may be waiting for it, so it is not background work.
        let written = worker.round(write_table(&shared, Destination::Pool(Class::Client)));
        let failure = written.await.err();
        failures = failure.as_ref().map_or(0, |_| failures + 1);
        shared.step(|engine| {
            let report = &mut engine.reports_mut().index;
            report.is_writing_table = false;
            report.table_failure = failure.filter(|_| failures >= FAILURES_MAX);
        });
        if failures > 0 {
            shared.events.count("index_table_failed");
            back_off(failures).await;
        }
    }
}

pub async fn merge_runs(shared: Arc<Shared>, worker: Worker) {
    let mut failures = 0;
    let mut retry_at = Instant::now();
    loop {
        let next = shared.until(|engine| {
            let job = engine.next_merge_job();
            let report = &mut engine.reports_mut().index;
            report.is_merging = job.is_some();
            if job.is_none() && report.unreadable.is_empty() {
                worker.clear_failure();
            }
            job
        });
        let unreadable = shared.look(|engine| engine.reports().index.unreadable.clone());
        let job = match unreadable.is_empty() {
            true => Some(next.await),
            false => timeout_at(retry_at, next).await.ok(),
        };
        let has_failed = match job {
            Some(MergeJob::Merge(merge)) => {
                let merged = merge_slice(&shared, merge, Destination::Pool(Class::Background));
                worker.round(merged).await.is_err()
            }
            Some(MergeJob::Rewrite(segment)) => {
                retry_at = Instant::now() + RETRY_PAUSE;
                !rewrite(&shared, &worker, segment).await
            }
            None => {
                for segment in unreadable {
                    rewrite(&shared, &worker, segment).await;
                }
                retry_at = Instant::now() + RETRY_PAUSE;
                false
            }
        };
        failures = if has_failed { failures + 1 } else { 0 };
        shared.step(|engine| {
            let report = &mut engine.reports_mut().index;
            report.is_merging = false;
            report.has_merge_failed = failures >= FAILURES_MAX;
        });
        if has_failed {
            shared.events.count("index_merge_failed");
            back_off(failures).await;
        }
    }
}

/// Returns whether the part was written again.
async fn rewrite(shared: &Arc<Shared>, worker: &Worker, segment: SegmentId) -> bool {
    let outcome = worker.round(rewrite_part(shared, segment)).await;
    if outcome
        .as_ref()
        .is_err_and(|error| error.kind() == ErrorKind::DataLoss)
    {
        shared.step(|engine| engine.reports_mut().index.unreadable.insert(segment));
    }
    outcome.is_ok()
}
