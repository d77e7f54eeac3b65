//! Zones emulated on a file or an ordinary block device. Every call here may block.
//!
//! A table says of each zone only whether it is empty. A zone is marked used before its first
//! write, so whichever flush makes the write durable makes the mark durable too.

use std::io;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use roaring::RoaringBitmap;
use rustix::io::Errno;

use super::label::{Geometry, Label, TABLE_ENTRY_BYTES, TABLE_START};
use super::medium::Medium;
use super::zone_list::ZoneList;
use crate::device::{AlignedBuf, BLOCK_BYTES, DeviceError, Zone, ZoneState};

type Entry = [u8; TABLE_ENTRY_BYTES];

/// Only this entry means empty, so that damage to the table hides no data.
const EMPTY: Entry = *b"free";
const USED: Entry = *b"USED";

const BLOCK_ENTRIES: u32 = (BLOCK_BYTES / TABLE_ENTRY_BYTES) as u32;

pub(super) struct Emulated {
    pub label: Label,
    /// The entries of the table on the medium that are not `EMPTY`. Held while a block of the
    /// table is written.
    used: Mutex<RoaringBitmap>,
}

impl Emulated {
    /// `None` if the medium has no label.
    pub(super) fn load(medium: &Medium) -> Result<Option<Self>, DeviceError> {
        if medium.bytes < BLOCK_BYTES as u64 {
            return Ok(None);
        }
        let Some(label) = Label::decode(&medium.read(0, BLOCK_BYTES)?)? else {
            return Ok(None);
        };
        let bytes = medium.bytes;
        let total = label.geometry.total_bytes();
        if bytes < total {
            return Err(DeviceError::Unsuitable(format!(
                "it is truncated: it has {bytes} of its {total} bytes"
            )));
        }
        let read = |position| medium.read(position, BLOCK_BYTES);
        let used = Mutex::new(read_table(label.geometry.table_bytes(), read)?);
        Ok(Some(Self { label, used }))
    }

    /// Makes the medium an emulated drive whose zones are all empty.
    pub(super) fn lay_out(medium: &Medium, geometry: Geometry) -> io::Result<()> {
        if !medium.is_block_device {
            // A size that the filesystem refuses must fail before the old contents go.
            let total = geometry.total_bytes();
            for bytes in [total.max(medium.bytes), 0, total] {
                medium.file.set_len(bytes)?;
            }
        }
        // The table is written whole, so that changing it later needs no new space.
        let mut table = AlignedBuf::new(geometry.table_bytes());
        table.as_chunks_mut().0.fill(EMPTY);
        medium.file.write_all_at(&table, TABLE_START)?;
        let serial = rand::random();
        let label = Label { geometry, serial };
        medium.file.write_all_at(&label.encode(), 0)?;
        medium.file.sync_all()
    }

    pub(super) fn serial(&self) -> String {
        format!("EMU-{:016X}", self.label.serial)
    }

    pub(super) fn report(&self) -> ZoneList {
        let Geometry { zones, zone_bytes } = self.label.geometry;
        let mut list = ZoneList::with_room_for(zones);
        (0..zones).for_each(|_| list.push(Zone::new(zone_bytes, ZoneState::Empty)));
        for zone in self.used.lock().range(..zones) {
            list.set_state(zone, ZoneState::Full);
        }
        list
    }

    /// Takes an empty zone into use.
    pub(super) fn begin(&self, medium: &Medium, zone: u32) -> io::Result<()> {
        self.check_label(medium)?;
        if !medium.is_block_device {
            // Power loss may have kept bytes of this zone, and lost the mark that went with them.
            medium.release(self.label.geometry.zone(zone))?;
        }
        self.mark(medium, zone, USED)
    }

    pub(super) fn reset(&self, medium: &Medium, zone: u32) -> io::Result<()> {
        self.check_label(medium)?;
        // Space first: a full copy-on-write filesystem needs some to change the table.
        medium.release(self.label.geometry.zone(zone))?;
        self.mark(medium, zone, EMPTY)
    }

    /// A medium that something else has overwritten would not open again: it is no longer ours.
    fn check_label(&self, medium: &Medium) -> io::Result<()> {
        match Label::decode(&medium.read(0, BLOCK_BYTES)?) {
            Ok(Some(label)) if label == self.label => Ok(()),
            _ => Err(Errno::NODEV.into()),
        }
    }

    fn mark(&self, medium: &Medium, zone: u32, entry: Entry) -> io::Result<()> {
        let first = zone - zone % BLOCK_ENTRIES;
        let mut used = self.used.lock();
        let mut block = AlignedBuf::new(BLOCK_BYTES);
        let entries = block.as_chunks_mut().0;
        entries.fill(EMPTY);
        for other in used.range(first..first + BLOCK_ENTRIES) {
            entries[(other - first) as usize] = USED;
        }
        entries[(zone - first) as usize] = entry;
        medium.file.write_all_at(&block, entry_position(first))?;
        match entry {
            EMPTY => used.remove(zone),
            _ => used.insert(zone),
        };
        Ok(())
    }
}

fn entry_position(zone: u32) -> u64 {
    TABLE_START + u64::from(zone) * TABLE_ENTRY_BYTES as u64
}

/// Returns the entries that are not `EMPTY`.
///
/// Power loss can leave a block that was being overwritten unreadable, on many drives at once.
/// Its zones count as used, and the next change to one of them mends it.
fn read_table(
    bytes: usize,
    read_block: impl Fn(u64) -> io::Result<AlignedBuf>,
) -> io::Result<RoaringBitmap> {
    let mut used = RoaringBitmap::new();
    for first in (0..(bytes / TABLE_ENTRY_BYTES) as u32).step_by(BLOCK_ENTRIES as usize) {
        match read_block(entry_position(first)) {
            Ok(block) => {
                let entries = (first..).zip(block.as_chunks().0);
                used.extend(entries.filter_map(|(zone, &entry)| (entry != EMPTY).then_some(zone)));
            }
            // Direct I/O passes a medium error on as ENODATA, and a failed integrity check as EILSEQ.
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::IO | Errno::NODATA | Errno::ILSEQ) => {
                    used.insert_range(first..first + BLOCK_ENTRIES);
                }
                _ => return Err(error),
            },
        }
    }
    Ok(used)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table_with_a_bad_second_block(errno: Errno) -> io::Result<RoaringBitmap> {
        read_table(3 * BLOCK_BYTES, |position| {
            if position == TABLE_START + BLOCK_BYTES as u64 {
                return Err(errno.into());
            }
            let mut block = AlignedBuf::new(BLOCK_BYTES);
            block.as_chunks_mut().0.fill(EMPTY);
            Ok(block)
        })
    }

    #[test]
    fn an_unreadable_block_of_the_table_hides_no_zone_and_costs_no_drive() {
        for errno in [Errno::IO, Errno::NODATA] {
            assert_eq!(
                table_with_a_bad_second_block(errno).unwrap(),
                (1024..2048).collect()
            );
        }
        assert!(table_with_a_bad_second_block(Errno::NODEV).is_err());
    }
}
