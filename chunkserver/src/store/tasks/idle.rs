//! The task that asks for a checkpoint when writes have stopped.
//!
//! A stripe's header says which earlier entries were durable, so nothing vouches for the last ones.
//! Without a checkpoint, an open after a crash could not tell their damage from a torn write.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;

use crate::runtime::worker::Worker;
use crate::store::engine::Engine;
use crate::store::shared::Shared;

/// Writes have stopped when there has been none for this long.
const PAUSE: Duration = Duration::from_secs(1);
/// Keeps a trickle of writes from costing a checkpoint each.
const REST: Duration = Duration::from_secs(4);

pub async fn run(shared: Arc<Shared>, worker: Worker) {
    loop {
        shared.wait_for(Engine::has_entries_to_replay).await;
        let before = shared.look(Engine::write_position);
        sleep(PAUSE).await;
        let round = worker.begin();
        let is_asked = shared.quiet_step(|engine| engine.checkpoint_if_idle_since(before));
        drop(round);
        if is_asked {
            sleep(REST).await;
        }
    }
}
