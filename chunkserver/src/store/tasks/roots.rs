//! Writing a root to enough drives.

use std::collections::BTreeSet;
use std::sync::atomic::Ordering;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use crate::format::{DriveRecord, Root};
use crate::store::drives::quorum::quorum_margin;
use crate::store::shared::Shared;

/// Writes a root to every drive that takes writes. Returns true once it is durable under each of
/// the drive tables; the slower drives go on by themselves.
pub async fn publish(shared: &Shared, root: &Root, tables: &[&[DriveRecord]]) -> bool {
    let uids: BTreeSet<u64> = tables
        .iter()
        .copied()
        .flatten()
        .map(|record| record.uid)
        .collect();
    let drives: Vec<_> = shared.look(|engine| {
        let drives = engine.drives().iter();
        let drives = drives.filter(|drive| {
            drive.is_writable() && drive.votes() && uids.contains(&drive.record().uid)
        });
        drives
            .filter_map(|drive| {
                Some((
                    drive.record().uid,
                    drive.queue()?.clone(),
                    drive.roots().clone(),
                    drive.held_root().clone(),
                ))
            })
            .collect()
    });
    let writes = drives
        .into_iter()
        .map(|(drive_uid, queue, zones, held_root)| {
            let root = Root {
                drive_uid,
                ..root.clone()
            };
            shared.tasks.spawn(async move {
                zones.lock().await.write(&queue, &root).await.ok()?;
                held_root.fetch_max(root.number, Ordering::Relaxed);
                Some(drive_uid)
            })
        });
    let mut writes: FuturesUnordered<_> = writes.collect();
    let mut written = BTreeSet::new();
    while let Some(result) = writes.next().await {
        written.extend(result.ok().flatten().flatten());
        let is_durable = |table: &&[DriveRecord]| {
            quorum_margin(*table, shared.config.m(), |record| {
                written.contains(&record.uid)
            }) >= 0
        };
        if tables.iter().all(is_durable) {
            return true;
        }
    }
    false
}

/// Waits for the roots that slower drives are still writing.
pub async fn settle(shared: &Shared) {
    let drives: Vec<_> = shared.look(|engine| {
        let drives = engine.drives().iter().filter(|drive| !drive.is_slow());
        drives.map(|drive| drive.roots().clone()).collect()
    });
    for zones in drives {
        drop(zones.lock().await);
    }
}
