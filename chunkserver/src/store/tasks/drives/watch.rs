//! The task that judges the drives at regular intervals while they have work.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::slow::{SpeedWatch, WINDOW};
use crate::runtime::worker::Worker;
use crate::store::drives::Drive;
use crate::store::engine::Engine;
use crate::store::shared::Shared;

/// A drive that has had no flush for this long is pinged, so that one that is gone is noticed.
const HEARTBEAT: Duration = Duration::from_secs(25);

fn is_unoccupied(drive: &Drive) -> bool {
    drive.queue().is_none_or(|queue| queue.silence().is_none())
}

/// Pings the drives that pass a test.
fn ping(shared: &Shared, mut test: impl FnMut(&Drive) -> bool) {
    let queues: Vec<_> = shared.look(|engine| {
        let drives = engine.drives().iter().filter(|drive| test(drive));
        drives.filter_map(Drive::queue).cloned().collect()
    });
    for queue in queues {
        shared.tasks.spawn(queue.ping());
    }
}

pub async fn watch(shared: Arc<Shared>, worker: Worker) {
    shared.step(Engine::give_up_hopeless_drive);
    let mut speeds = SpeedWatch::default();
    let mut requests = 0;
    let mut flushes = BTreeMap::new();
    let mut heartbeat = Instant::now() + HEARTBEAT;
    let is_idle = |drive: &Drive| !drive.is_slow() && is_unoccupied(drive);
    loop {
        if shared.look(|engine| engine.drives().iter().all(is_idle)) {
            let _ = timeout_at(heartbeat, shared.queues.active.notified()).await;
        }
        if heartbeat <= Instant::now() {
            heartbeat = Instant::now() + HEARTBEAT;
            ping(&shared, |drive| {
                // The flush of a ping counts too.
                let count = drive.counters().flush_ops;
                flushes
                    .insert(drive.id(), count)
                    .is_none_or(|before| count <= before + 1)
            });
        }
        sleep(WINDOW).await;
        let _round = worker.begin();
        let reads = shared.read_times.lock().count;
        let now = reads + shared.write_times.lock().count;
        let many_are_silent = shared.step(|engine| {
            engine.reports_mut().clients_active =
                std::mem::replace(&mut requests, now) != now || !engine.uploads().is_empty();
            let many_are_silent = speeds.judge_window(engine);
            engine.give_up_hopeless_drive();
            many_are_silent
        });
        if many_are_silent {
            ping(&shared, is_unoccupied);
        }
    }
}
