//! The part of a scrub that no segment covers: each drive's zone states, and its roots.

use std::sync::Arc;

use futures::future::join_all;
use tokio::time::timeout;

use super::roots;
use crate::queue::{Queue, SPIN_UP_MAX};
use crate::store::engine::Engine;
use crate::store::shared::Shared;

/// Finds the zones that have gone bad unnoticed, and writes both root zones of every drive afresh.
pub async fn inspect_drives(shared: &Arc<Shared>) {
    let drives: Vec<_> = shared.look(|engine| {
        let drives = engine.drives().iter();
        drives
            .filter_map(|drive| Some((drive.id(), drive.queue()?.clone(), drive.roots().clone())))
            .collect()
    });
    join_all(
        drives
            .iter()
            .map(|(_, queue, _)| check_zones(shared, queue)),
    )
    .await;
    shared.step(Engine::progress);
    shared
        .wait_for(|engine| !engine.drives().any_is_recovering())
        .await;
    for &(id, ..) in &drives {
        shared.look(|engine| {
            engine
                .drives()
                .get(id)
                .inspect(|drive| drive.reset_free_zones())
                .is_some()
        });
    }
    for _ in 0..2 {
        for (.., zones) in &drives {
            zones.lock().await.switch();
        }
        // If no checkpoint can be written, `status` says so already.
        let _ = shared.checkpoint().await;
        roots::settle(shared).await;
    }
    shared.step(Engine::give_up_hopeless_drive);
}

async fn check_zones(shared: &Shared, queue: &Queue) {
    let report = timeout(
        shared.config.settings.prepare_timeout() + SPIN_UP_MAX,
        queue.report(),
    )
    .await;
    let known = queue.geometry();
    if let Ok(Ok(now)) = report
        && (now.bad != known.bad || now.offline != known.offline)
    {
        tracing::warn!(path = ?queue.name(), bad_zones = now.bad.len(), "a drive has lost zones");
        shared.events.count("zones_found_bad");
        // Making the drive writable again takes the new report in.
        queue.end_writes();
    }
}
