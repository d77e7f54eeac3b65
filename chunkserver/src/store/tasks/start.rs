//! Starting the tasks, in two stages.

use std::sync::Arc;

use super::{
    checkpoint, cleaner, commit_loop, defragment, drives, idle, loss_check, repair, scrub,
};
use crate::store::ids::SegmentId;
use crate::store::shared::Shared;

/// Starts what a checkpoint needs. Increments go after the segments of `chain`, and roots are
/// numbered after `root_number`. With an empty `chain` the checkpoint starts over with a new base.
pub fn start_writing(shared: &Arc<Shared>, chain: Vec<SegmentId>, root_number: u64) {
    shared.tasks.spawn(commit_loop::run(shared.clone()));
    shared
        .tasks
        .spawn(checkpoint::run(shared.clone(), chain, root_number));
    shared
        .tasks
        .spawn(drives::search_for_missing(shared.clone()));
    shared.tasks.spawn(drives::revive_broken(shared.clone()));
    shared.tasks.spawn(drives::watch(shared.clone()));
}

/// Starts the rest, once the opening checkpoint is durable.
pub fn start_mending(shared: &Arc<Shared>) {
    shared.tasks.spawn(cleaner::run(shared.clone()));
    shared.tasks.spawn(repair::run(shared.clone()));
    shared.tasks.spawn(loss_check::run(shared.clone()));
    shared.tasks.spawn(drives::erase_departed(shared.clone()));
    shared.tasks.spawn(scrub::run(shared.clone()));
    shared.tasks.spawn(defragment::run(shared.clone()));
    shared.tasks.spawn(idle::run(shared.clone()));
}
