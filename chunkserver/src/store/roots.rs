//! Reading a drive's roots, and writing a root to enough drives.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::shared::Shared;
use crate::device::{AlignedBuf, BLOCK_BYTES, DeviceError, ZonedDevice};
use crate::format::{DriveRecord, ROOT_AREA_BYTES, Role, Root, RootError};
use crate::queue::{Class, Fault, Geometry, Queue, ZoneWriter};

/// What a drive's root zones hold.
#[derive(Default)]
pub(super) struct Label {
    pub newest: Option<Root>,
    pub zones: RootZones,
    /// A root zone could not be read, so the drive may hold a newer root.
    pub is_partial: bool,
}

/// Where a drive's next root goes.
#[derive(Default)]
pub(super) struct RootZones {
    /// Which of the two holds the newest durable root, and so must not be reset.
    keep: usize,
    /// That zone, and how much of it is written, while it can take more.
    open: Option<(ZoneWriter, u64)>,
}

pub(super) async fn read_label(
    device: &dyn ZonedDevice,
    geometry: &Geometry,
) -> Result<Label, DeviceError> {
    let mut label = Label::default();
    for (index, &zone) in geometry.root_zones.iter().enumerate() {
        let length =
            geometry.written_bytes(zone).min(ROOT_AREA_BYTES) as usize / BLOCK_BYTES * BLOCK_BYTES;
        if length == 0 {
            continue;
        }
        let area = match device.read(zone, 0, length).await {
            Err(DeviceError::Io(_)) => device.read(zone, 0, length).await,
            first => first,
        };
        label.is_partial |= area.is_err();
        let area = area.unwrap_or_default();
        // A damaged root must not hide those after it, so every block is tried.
        for start in (0..area.len()).step_by(BLOCK_BYTES) {
            let order = |root: &Root| (root.pool().is_some(), root.number, root.claimed_epoch);
            match Root::from_blocks(&area[start..]) {
                Ok(root)
                    if label
                        .newest
                        .as_ref()
                        .is_none_or(|newest| order(&root) > order(newest)) =>
                {
                    (label.newest, label.zones.keep) = (Some(root), index);
                }
                Err(RootError::Newer(what)) => {
                    return Err(DeviceError::NewerFormat(format!("the pool has {what}")));
                }
                _ => {}
            }
        }
    }
    Ok(label)
}

impl RootZones {
    /// Sends the next root to the other zone, which is reset for it.
    pub(super) fn switch(&mut self) {
        self.open = None;
    }

    async fn write(&mut self, queue: &Queue, root: &Root) -> Result<(), Fault> {
        let blocks = root.to_blocks();
        let length = blocks.len() as u64;
        let geometry = queue.geometry();
        let area_bytes = ROOT_AREA_BYTES.min(geometry.zone_bytes);
        if length > area_bytes {
            return Err(Fault::Io("the root does not fit its zone".into()));
        }
        let open = self
            .open
            .take()
            .filter(|(writer, offset)| writer.fault().is_none() && offset + length <= area_bytes);
        let index = if open.is_some() {
            self.keep
        } else {
            1 - self.keep
        };
        if geometry.bad.contains(geometry.root_zones[index]) {
            // Trying would break the queue, and the checkpoint that follows would try again.
            return Err(Fault::Io("a root zone is read-only or offline".into()));
        }
        let (writer, offset) = open.unwrap_or_else(|| {
            (
                queue.open_zone(geometry.root_zones[index], Class::Urgent),
                0,
            )
        });
        drop(writer.write(
            offset,
            vec![AlignedBuf::join(vec![blocks.into()], length as usize)],
        ));
        writer.sync(offset + length).await?;
        (self.keep, self.open) = (index, Some((writer, offset + length)));
        Ok(())
    }
}

/// Writes a root to every drive that takes writes. Returns true once it is durable under each of
/// the drive tables; the slower drives go on by themselves.
pub(super) async fn publish(shared: &Arc<Shared>, root: &Root, tables: &[&[DriveRecord]]) -> bool {
    let mut writes: FuturesUnordered<_> = (shared.state().drives.values())
        .filter(|drive| {
            tables
                .iter()
                .copied()
                .flatten()
                .any(|record| record.uid == drive.record.uid)
        })
        .filter_map(|drive| {
            let (queue, zones) = (
                drive.queue.clone().filter(|_| drive.writable)?,
                drive.roots.clone(),
            );
            let root = Root {
                drive_uid: drive.record.uid,
                ..root.clone()
            };
            let write = async move {
                zones
                    .lock()
                    .await
                    .write(&queue, &root)
                    .await
                    .ok()
                    .map(|()| root.drive_uid)
            };
            Some(shared.tasks.spawn(write))
        })
        .collect();
    let mut written = BTreeSet::new();
    while let Some(result) = writes.next().await {
        written.extend(result.ok().flatten().flatten());
        let is_durable = |table: &&[DriveRecord]| {
            let voters = table
                .iter()
                .filter(|record| record.role() != Role::WrittenOff);
            voters
                .clone()
                .filter(|record| written.contains(&record.uid))
                .count()
                >= shared.shape.quorum(voters.count())
        };
        if tables.iter().all(is_durable) {
            return true;
        }
    }
    false
}

/// Waits for the roots that slower drives are still writing.
pub(super) async fn settle(shared: &Shared) {
    let drives: Vec<_> = shared
        .state()
        .drives
        .values()
        .filter(|drive| !drive.slow)
        .map(|drive| drive.roots.clone())
        .collect();
    for zones in drives {
        drop(zones.lock().await);
    }
}
