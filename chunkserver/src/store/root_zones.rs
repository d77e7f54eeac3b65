//! The two zones in which a drive keeps its roots.

use crate::device::{AlignedBuf, BLOCK_BYTES, DeviceError, ZonedDevice};
use crate::format::{ROOT_AREA_BYTES, Root, RootError};
use crate::queue::{Class, Fault, Geometry, Queue, ZoneWriter};

/// After this many blocks of a root zone have failed, the rest count as unreadable too.
const UNREADABLE_BLOCKS_MAX: usize = 4;

/// What a drive's root zones hold.
#[derive(Default)]
pub struct Label {
    pub newest: Option<Root>,
    pub zones: RootZones,
    /// The greatest epoch that any of its roots claims.
    pub claimed_epoch: u32,
    /// A block that cannot be read may hold a newer root.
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

/// What a block of a root zone starts with, unless that is of no interest.
enum Block {
    Root(Box<Root>),
    Zeros,
    Unreadable,
}

fn order(root: &Root) -> impl Ord + use<> {
    (root.pool().is_some(), root.number, root.claimed_epoch)
}

/// Reads a root zone's blocks. Returns zeros for those that cannot be read, and their offsets.
async fn read_area(
    device: &dyn ZonedDevice,
    zone: u32,
    length: usize,
) -> Result<(Vec<u8>, Vec<usize>), DeviceError> {
    let read = async |offset: usize, length| match device.read(zone, offset as u64, length).await {
        Err(error @ (DeviceError::HostShortage(_) | DeviceError::Absent)) => Err(error),
        outcome => Ok(outcome.ok()),
    };
    if let Some(area) = read(0, length).await? {
        return Ok((area.into(), Vec::new()));
    }
    let (mut area, mut unreadable) = (vec![0; length], Vec::new());
    for offset in (0..length).step_by(BLOCK_BYTES) {
        // A drive takes seconds to give up on a block, so a zone that is beyond hope is left.
        let block = match unreadable.len() {
            ..UNREADABLE_BLOCKS_MAX => read(offset, BLOCK_BYTES).await?,
            _ => None,
        };
        match block {
            Some(block) => area[offset..][..BLOCK_BYTES].copy_from_slice(&block),
            None => unreadable.push(offset),
        }
    }
    Ok((area, unreadable))
}

async fn read_blocks(
    device: &dyn ZonedDevice,
    geometry: &Geometry,
    zone: u32,
) -> Result<Vec<Block>, DeviceError> {
    let length =
        geometry.written_bytes(zone).min(ROOT_AREA_BYTES) as usize / BLOCK_BYTES * BLOCK_BYTES;
    if length == 0 {
        return Ok(Vec::new());
    }
    let (area, unreadable) = read_area(device, zone, length).await?;
    let mut blocks = Vec::new();
    // A damaged root must not hide those after it, so every block is tried.
    for start in (0..length).step_by(BLOCK_BYTES) {
        match Root::from_blocks(&area[start..]) {
            Ok(root) => blocks.push(Block::Root(root.into())),
            Err(RootError::Newer(what)) => {
                return Err(DeviceError::NewerFormat(format!("the pool has {what}")));
            }
            Err(_) if unreadable.contains(&start) => blocks.push(Block::Unreadable),
            Err(_) if area[start..][..BLOCK_BYTES] == [0; BLOCK_BYTES] => blocks.push(Block::Zeros),
            Err(_) => {}
        }
    }
    Ok(blocks)
}

/// Whether an unreadable block of a zone lies where a root after `newest` would. Roots are appended,
/// so that is straight after `newest`, or at the start of the zone that does not hold it.
fn may_hide_newer_root(blocks: &[Block], newest: Option<&Root>) -> bool {
    let is_newest = |block: &Block| matches!(block, Block::Root(root) if Some(order(root)) == newest.map(order));
    let next = blocks
        .iter()
        .rposition(is_newest)
        .map_or(0, |index| index + 1);
    matches!(blocks.get(next), Some(Block::Unreadable))
}

pub async fn read_label(
    device: &dyn ZonedDevice,
    geometry: &Geometry,
) -> Result<Label, DeviceError> {
    let (mut label, mut zones) = (Label::default(), Vec::new());
    for (index, &zone) in geometry.root_zones.iter().enumerate() {
        let blocks = read_blocks(device, geometry, zone).await?;
        for block in &blocks {
            let Block::Root(root) = block else { continue };
            label.claimed_epoch = label.claimed_epoch.max(root.claimed_epoch);
            if Some(order(root)) > label.newest.as_ref().map(order) {
                (label.newest, label.zones.keep) = (Some(Root::clone(root)), index);
            }
        }
        zones.push(blocks);
    }
    let newest = label.newest.as_ref();
    label.is_partial = zones
        .iter()
        .any(|blocks| may_hide_newer_root(blocks, newest));
    Ok(label)
}

impl Label {
    /// Whether the drive is an old copy of itself: it once flushed the root `held_root`, and
    /// lacks it now.
    pub fn is_stale(&self, held_root: u64) -> bool {
        self.newest
            .as_ref()
            .is_some_and(|root| root.number < held_root)
    }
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
