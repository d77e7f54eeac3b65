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
    /// What lies where a root after the newest would, if that is neither a root nor blank.
    pub remains: Option<Remains>,
    /// It lacks one of the last stripes that it has flushed.
    pub lacks_last_writes: bool,
}

/// A block that may once have started a root. It may also be a root that was torn and never counted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Remains {
    /// It could as well be left over from before the zone's last reset.
    Unrecognisable,
    DamagedRoot,
}

/// Where a drive's next root goes.
#[derive(Default)]
pub struct RootZones {
    /// Which of the two holds the newest durable root, and so must not be reset.
    keep: usize,
    /// The kept zone and its written length, while it can take more roots.
    open: Option<(ZoneWriter, u64)>,
    /// The kept zone starts with damage, which would pass for a newer root once the other zone has
    /// the newest. So the root after the next goes there, and resets it.
    is_kept_damaged: bool,
}

/// What a block of a root zone starts with.
enum Block {
    Root(Box<Root>),
    Blank,
    Garbled(Remains),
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
    let mut area = vec![0; length];
    let mut unreadable = Vec::new();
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

/// Drives show zeros, or another one byte, where nothing is written.
fn is_blank(block: &[u8]) -> bool {
    block[1..] == block[..block.len() - 1]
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
    // Only `format` writes blank blocks, and it fills the whole area.
    let is_all_roots = length < ROOT_AREA_BYTES.min(geometry.zone_bytes) as usize;
    let mut blocks = Vec::new();
    let mut root_end = 0;
    // A damaged root must not hide those after it, so every block is tried.
    for start in (0..length).step_by(BLOCK_BYTES) {
        let block = &area[start..][..BLOCK_BYTES];
        match Root::from_blocks(&area[start..]) {
            Ok(root) => {
                root_end = start + Root::stored_bytes(block);
                blocks.push(Block::Root(root.into()));
            }
            Err(RootError::Newer(what)) => {
                return Err(DeviceError::NewerFormat(format!("the pool has {what}")));
            }
            Err(_) if start < root_end => {}
            Err(_) if unreadable.contains(&start) => blocks.push(Block::Unreadable),
            Err(_) if Root::is_like_start(block) => {
                blocks.push(Block::Garbled(Remains::DamagedRoot))
            }
            Err(_) if !is_all_roots && is_blank(block) => blocks.push(Block::Blank),
            Err(_) => blocks.push(Block::Garbled(Remains::Unrecognisable)),
        }
    }
    Ok(blocks)
}

/// A zone's blocks from where a root after `newest` would lie. Roots are appended, so that is
/// straight after `newest`, or at the start of the zone that does not hold it.
fn blocks_after<'a>(blocks: &'a [Block], newest: Option<&Root>) -> &'a [Block] {
    let is_newest = |block: &Block| matches!(block, Block::Root(root) if Some(order(root)) == newest.map(order));
    let next = blocks
        .iter()
        .rposition(is_newest)
        .map_or(0, |index| index + 1);
    &blocks[next..]
}

pub async fn read_label(
    device: &dyn ZonedDevice,
    geometry: &Geometry,
) -> Result<Label, DeviceError> {
    let mut label = Label::default();
    let mut zones = Vec::new();
    for (index, &zone) in geometry.root_zones.iter().enumerate() {
        let blocks = read_blocks(device, geometry, zone).await?;
        for block in &blocks {
            let Block::Root(root) = block else { continue };
            label.claimed_epoch = label.claimed_epoch.max(root.claimed_epoch);
            if Some(order(root)) > label.newest.as_ref().map(order) {
                label.newest = Some(Root::clone(root));
                label.zones.keep = index;
            }
        }
        zones.push(blocks);
    }
    let first_kept = zones
        .get(label.zones.keep)
        .and_then(|blocks| blocks.first());
    label.zones.is_kept_damaged = matches!(first_kept, Some(Block::Garbled(_) | Block::Unreadable));
    let newest = label.newest.as_ref();
    for blocks in zones.iter().map(|blocks| blocks_after(blocks, newest)) {
        let mut others = blocks
            .iter()
            .filter(|block| !matches!(block, Block::Garbled(_)));
        label.is_partial |= matches!(others.next(), Some(Block::Unreadable));
        if let Some(&Block::Garbled(remains)) = blocks.first() {
            label.remains = label.remains.max(Some(remains));
        }
    }
    Ok(label)
}

impl Label {
    /// Whether the drive is an old copy of itself: it lacks its last writes, or the root
    /// `held_root`, which it once flushed.
    pub fn is_stale(&self, held_root: u64) -> bool {
        let newest = self.newest.as_ref();
        self.lacks_last_writes || newest.is_some_and(|root| root.number < held_root)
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
        let stays = !std::mem::take(&mut self.is_kept_damaged);
        self.keep = index;
        self.open = stays.then_some((writer, offset + length));
        Ok(())
    }
}
