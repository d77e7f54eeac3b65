//! The two zones in which a drive keeps its roots.

use crate::device::{AlignedBuf, BLOCK_BYTES, DeviceError, ZonedDevice};
use crate::format::{ROOT_AREA_BYTES, Root, RootError};
use crate::queue::{Class, Fault, Geometry, Queue, ZoneWriter};

/// What a drive's root zones hold.
#[derive(Default)]
pub struct Label {
    pub newest: Option<Root>,
    pub zones: RootZones,
    /// A root zone could not be read, so the drive may hold a newer root.
    pub is_partial: bool,
}

/// Where a drive's next root goes.
#[derive(Default)]
pub struct RootZones {
    /// Which of the two holds the newest durable root, and so must not be reset.
    keep: usize,
    /// The kept zone and its written length, while it can take more roots.
    open: Option<(ZoneWriter, u64)>,
}

pub async fn read_label(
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
        if let Err(shortage @ DeviceError::HostShortage(_)) = area {
            return Err(shortage);
        }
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
    pub fn switch(&mut self) {
        self.open = None;
    }

    /// Appends a root, and waits until it is durable on this drive.
    pub async fn write(&mut self, queue: &Queue, root: &Root) -> Result<(), Fault> {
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
