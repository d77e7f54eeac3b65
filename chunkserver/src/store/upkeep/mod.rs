//! The work that an open store does by itself.

mod admin;
mod checkpoint;
mod clean;
mod inspect;
mod monitor;
mod moves;
mod rebuild;
mod repair;
mod rescue;
mod scrub;
mod setbacks;
mod slow;
mod verdict;

use std::sync::Arc;

pub(super) use admin::{add_drive, drain_drive, fail_drive, wait_for_rebuild};
pub(super) use checkpoint::checkpoint;
pub(super) use clean::CleanerState;
pub(super) use repair::RepairState;
pub(super) use scrub::{Findings, ScrubState, scrub, scrub_segment};
pub(super) use slow::Watch;
pub(super) use verdict::judge;

use super::shared::Shared;

/// Starts what a checkpoint needs.
pub(super) fn start_writing(shared: &Arc<Shared>) {
    shared.tasks.spawn(super::write::pump(shared.clone()));
    shared.tasks.spawn(checkpoint::run(shared.clone()));
    shared.tasks.spawn(monitor::run(shared.clone()));
}

/// Starts the rest, once the opening checkpoint is durable.
pub(super) fn start_mending(shared: &Arc<Shared>) {
    shared.tasks.spawn(clean::run(shared.clone()));
    shared.tasks.spawn(repair::run(shared.clone()));
    shared.tasks.spawn(verdict::run(shared.clone()));
    shared.tasks.spawn(scrub::run(shared.clone()));
}
