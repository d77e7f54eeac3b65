//! The task that judges the drives at regular intervals while they have work.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep, timeout_at};

use super::slow::{SpeedWatch, WINDOW};
use crate::queue::Queue;
use crate::runtime::worker::Worker;
use crate::store::drives::Drive;
use crate::store::engine::Engine;
use crate::store::shared::Shared;

/// The host is asked this often whether the drives are attached, so that a pulled one is noticed
/// in an idle pool.
const HEARTBEAT: Duration = Duration::from_secs(25);

fn is_unoccupied(drive: &Drive) -> bool {
    drive.queue().is_none_or(|queue| queue.silence().is_none())
}

fn ping_unoccupied(shared: &Shared) {
    let queues: Vec<_> = shared.look(|engine| {
        let drives = engine.drives().iter().filter(|drive| is_unoccupied(drive));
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
    let mut heartbeat = Instant::now() + HEARTBEAT;
    let is_idle = |drive: &Drive| !drive.is_slow() && is_unoccupied(drive);
    loop {
        if shared.look(|engine| engine.drives().iter().all(is_idle)) {
            let _ = timeout_at(heartbeat, shared.queues.active.notified()).await;
        }
        if heartbeat <= Instant::now() {
            heartbeat = Instant::now() + HEARTBEAT;
            let queues = shared.look(|engine| engine.drives().queues());
            queues.iter().for_each(Queue::check_attached);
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
            ping_unoccupied(&shared);
        }
    }
}
