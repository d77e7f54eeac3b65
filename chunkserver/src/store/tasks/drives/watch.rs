//! The task that judges the drives at regular intervals while they have work.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::slow::{SpeedWatch, WINDOW};
use crate::device::BLOCK_BYTES;
use crate::queue::Class;
use crate::store::engine::Engine;
use crate::store::pool::Drive;
use crate::store::shared::Shared;

/// An idle drive is read this often, so that a pulled one is noticed.
const HEARTBEAT: Duration = Duration::from_secs(60);

pub async fn watch(shared: Arc<Shared>) {
    shared.step(Engine::give_up_hopeless_drive);
    let (mut speeds, mut requests) = (SpeedWatch::default(), 0);
    let is_idle = |drive: &Drive| {
        !drive.is_slow() && drive.queue().is_none_or(|queue| queue.silence().is_none())
    };
    loop {
        if shared.look(|engine| engine.pool().drives().iter().all(is_idle))
            && timeout(HEARTBEAT, shared.queues.active.notified())
                .await
                .is_err()
        {
            for queue in shared.look(|engine| engine.pool().drives().queues()) {
                shared.tasks.spawn(queue.read(
                    queue.geometry().root_zones[0],
                    0,
                    BLOCK_BYTES,
                    Class::Background,
                ));
            }
        }
        sleep(WINDOW).await;
        let reads = shared.read_times.lock().count;
        let now = reads + shared.write_times.lock().count;
        shared.step(|engine| {
            engine.reports_mut().clients_active =
                std::mem::replace(&mut requests, now) != now || !engine.uploads().is_empty();
            speeds.judge_window(engine);
            engine.give_up_hopeless_drive();
        });
    }
}
