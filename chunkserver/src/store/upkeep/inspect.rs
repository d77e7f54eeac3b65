//! The part of a scrub that no segment covers: each drive's zone states, and its roots.

use std::sync::Arc;

use futures::future::join_all;
use tokio::time::timeout;

use super::checkpoint;
use crate::queue::Queue;
use crate::store::roots;
use crate::store::shared::Shared;
use crate::store::state::{Drive, State};

/// Finds the zones that have gone bad unnoticed, and writes both root zones of every drive afresh.
pub(super) async fn inspect_drives(shared: &Arc<Shared>) {
    let drives: Vec<_> = (shared.state().drives.values())
        .filter_map(|drive| Some((drive.queue.clone()?, drive.roots.clone())))
        .collect();
    join_all(drives.iter().map(|(queue, _)| check_zones(shared, queue))).await;
    shared.step(State::progress);
    shared
        .until(|state| (!state.drive_is_recovering()).then_some(()))
        .await;
    shared.step(|state| state.drives.values().for_each(reset_free_zones));
    for _ in 0..2 {
        for (_, zones) in &drives {
            zones.lock().await.switch();
        }
        // If none can be written, `status` says so already.
        let _ = checkpoint(shared).await;
        roots::settle(shared).await;
    }
    shared.step(State::fail_hopeless_drive);
}

/// A crash leaves some free zones written. An open reads their first blocks, so they must not rot.
fn reset_free_zones(drive: &Drive) {
    if let Some((queue, geometry)) = drive.queue.as_ref().zip(drive.geometry.as_ref()) {
        let written = geometry.written.iter();
        (written.filter(|&zone| drive.free.contains(zone))).for_each(|zone| queue.discard(zone));
    }
}

async fn check_zones(shared: &Shared, queue: &Queue) {
    let report = timeout(shared.shape.settings.io_timeout, queue.report()).await;
    let known = queue.geometry();
    if let Ok(Ok(now)) = report
        && (now.bad != known.bad || now.offline != known.offline)
    {
        tracing::warn!(path = ?queue.name(), bad_zones = now.bad.len(), "a drive has lost zones");
        shared.count("zones_found_bad");
        // Making it writable again takes the new report in.
        queue.end_writes();
    }
}
