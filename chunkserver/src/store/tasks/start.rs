//! Starting the tasks, in three stages.

use std::sync::Arc;

use super::{
    checkpoint, cleaner, commit_loop, defragment, drives, idle, index, loss_check, repair, scrub,
};
use crate::runtime::worker::Worker;
use crate::store::ids::SegmentId;
use crate::store::shared::Shared;

/// Spawns a loop, and lists its worker in the status at once.
fn spawn<Loop: Future<Output = ()> + Send + 'static>(
    shared: &Arc<Shared>,
    name: &'static str,
    run: impl FnOnce(Arc<Shared>, Worker) -> Loop,
) {
    let worker = shared.workers.named(name);
    shared.tasks.spawn(run(shared.clone(), worker));
}

/// Starts what a checkpoint needs. Increments go after the segments of `chain`, and roots are
/// numbered after `root_number`. With an empty `chain` the checkpoint starts over with a new base.
pub fn start_writing(shared: &Arc<Shared>, chain: Vec<SegmentId>, root_number: u64) {
    let checkpoint = |shared, worker| checkpoint::run(shared, worker, chain, root_number);
    spawn(shared, "commit", commit_loop::run);
    spawn(shared, "checkpoint", checkpoint);
    spawn(shared, "drive_search", drives::search_for_missing);
    spawn(shared, "drive_revival", drives::revive_broken);
    spawn(shared, "drive_watch", drives::watch);
}

/// Starts what commits need besides, once the opening checkpoint is durable.
pub fn start_indexing(shared: &Arc<Shared>) {
    spawn(shared, "index_table", index::write_tables);
    spawn(shared, "index_merge", index::merge_runs);
}

/// Starts the other loops.
pub fn start_mending(shared: &Arc<Shared>) {
    spawn(shared, "cleaner", cleaner::run);
    spawn(shared, "repair", repair::run);
    spawn(shared, "loss_check", loss_check::run);
    spawn(shared, "drive_erasure", drives::erase_departed);
    spawn(shared, "scrub", scrub::run);
    spawn(shared, "defragment", defragment::run);
    spawn(shared, "idle_checkpoint", idle::run);
}
