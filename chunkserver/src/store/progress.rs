//! Telling an open or a close that is slow from one that is stuck.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::engine::Engine;
use super::shared::Shared;
use crate::queue::Counters;

const LOOK_INTERVAL: Duration = Duration::from_secs(1);

/// Emits the event that `docs/embedding.md` describes. `serve` passes it on to systemd.
pub fn report(stage: &'static str) {
    tracing::debug!(target: "chunkserver::progress", stage, "the drives are making progress");
}

/// Reports progress for as long as there is any, and returns after `patience` without.
pub async fn report_until_stalled(shared: &Shared, stage: &'static str, patience: Duration) {
    let mut last = shared.look(work_done);
    let mut since = Instant::now();
    while since.elapsed() < patience {
        sleep(LOOK_INTERVAL).await;
        let now = shared.look(work_done);
        let is_waking = shared.look(|engine| engine.drives().may_be_spinning_up());
        if (std::mem::replace(&mut last, now) != now && now.is_some()) || is_waking {
            since = Instant::now();
            report(stage);
        }
    }
}

/// A number that changes whenever a drive completes useful work. `None` while checkpoints keep
/// failing, because to write the same one again is no progress.
fn work_done(engine: &Engine) -> Option<u64> {
    let queues = engine.drives().queues();
    let counters = queues.iter().map(|queue| queue.counters());
    let total = counters.fold(Counters::default(), |total, one| total + one);
    let mut done = total.write_bytes + total.flush_ops;
    // During recovery every request counts, and finishing a zone shows only as time at work. Later
    // reads may be the checks of idle drives, which go on when all else is stuck.
    if !engine.checkpoints().has_started() {
        done += total.read_bytes + total.at_work.as_micros() as u64;
    }
    engine.checkpoints().stuck().is_none().then_some(done)
}
