//! Looking for missing drives, under any name.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;

use crate::device::Access;
use crate::store::pool::Drive;
use crate::store::probe::{Found, probe};
use crate::store::shared::Shared;

/// How often missing drives are looked for.
const SEARCH_PERIOD: Duration = Duration::from_secs(2);

fn is_sought(drive: &Drive) -> bool {
    drive.queue().is_none() && !drive.is_failed()
}

pub async fn search_for_missing(shared: Arc<Shared>) {
    loop {
        shared
            .wait_for(|engine| engine.pool().drives().iter().any(Drive::may_return))
            .await;
        sleep(SEARCH_PERIOD).await;
        search(&shared).await;
    }
}

/// Looks for the missing drives among those that the store does not have open.
pub async fn search(shared: &Arc<Shared>) {
    let _turn = shared.drive_changes.lock().await;
    let open = shared.step(|engine| {
        engine.pool_mut().note_overdue_drives();
        let drives = engine.pool().drives();
        drives.iter().any(is_sought).then(|| drives.queues())
    });
    let Some(open) = open else { return };
    let names = shared
        .source
        .names()
        .into_iter()
        .filter(|name| open.iter().all(|queue| queue.name() != name));
    let io_timeout = shared.config.settings.io_timeout;
    let probes = names.map(|name| probe(&*shared.source, name, Access::ReadWrite, io_timeout));
    for found in join_all(probes).await.into_iter().flatten() {
        take_back(shared, found);
    }
}

fn take_back(shared: &Arc<Shared>, found: Found) {
    let Some(uid) = found.root().map(|root| root.drive_uid) else {
        return;
    };
    shared.step(|engine| {
        let drive = engine
            .pool()
            .drives()
            .iter()
            .find(|drive| drive.record().uid == uid && is_sought(drive));
        if let Some(id) = drive.map(Drive::id) {
            tracing::info!(drive = id, path = ?found.name, "a drive has returned");
            let (queue, roots) = found.start(&shared.tasks, &shared.queues);
            engine.pool_mut().take_back(id, queue, roots);
        }
    });
}
