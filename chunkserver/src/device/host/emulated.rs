//! Zones emulated on a file or an ordinary block device. Every call here may block.
//!
//! A table says of each zone only whether it is empty. A zone is marked used before its first
//! write, so whichever flush makes the write durable makes the mark durable too.

use std::io;
use std::os::unix::fs::FileExt;

use parking_lot::Mutex;
use rustix::io::Errno;

use super::label::{Geometry, Label, TABLE_ENTRY_BYTES, TABLE_START};
use super::medium::Medium;
use crate::device::{AlignedBuf, BLOCK_BYTES, DeviceError, Zone, ZoneState};

type Entry = [u8; TABLE_ENTRY_BYTES];

/// Only this entry means empty, so that damage to the table hides no data.
const EMPTY: Entry = *b"free";
const USED: Entry = *b"USED";

pub(super) struct Emulated {
    pub label: Label,
    /// The table as it is on the medium. Held while a block of it is written.
    table: Mutex<Vec<u8>>,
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
        let (bytes, total) = (medium.bytes, label.geometry.total_bytes());
        if bytes < total {
            return Err(DeviceError::Unsuitable(format!(
                "it is truncated: it has {bytes} of its {total} bytes"
            )));
        }
        let read = |position| medium.read(position, BLOCK_BYTES);
        let table = Mutex::new(read_table(label.geometry.table_bytes(), read)?);
        Ok(Some(Self { label, table }))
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

    pub(super) fn report(&self) -> Vec<Zone> {
        let Geometry { zones, zone_bytes } = self.label.geometry;
        let describe = |entry: &Entry| match *entry {
            EMPTY => Zone::new(zone_bytes, ZoneState::Empty),
            _ => Zone::new(zone_bytes, ZoneState::Full),
        };
        let table = self.table.lock();
        let entries = table.as_chunks().0.iter().take(zones as usize);
        entries.map(describe).collect()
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
        let position = zone as usize * TABLE_ENTRY_BYTES;
        let start = position - position % BLOCK_BYTES;
        let mut table = self.table.lock();
        let stored = &mut table[start..][..BLOCK_BYTES];
        let mut block = AlignedBuf::new(BLOCK_BYTES);
        block.copy_from_slice(stored);
        block[position - start..][..TABLE_ENTRY_BYTES].copy_from_slice(&entry);
        let position = TABLE_START + start as u64;
        medium.file.write_all_at(&block, position)?;
        stored.copy_from_slice(&block);
        Ok(())
    }
}

/// Power loss can leave a block that was being overwritten unreadable, on many drives at once.
/// Its zones count as used, and the next change to one of them mends it.
fn read_table(
    bytes: usize,
    read_block: impl Fn(u64) -> io::Result<AlignedBuf>,
) -> io::Result<Vec<u8>> {
    let mut table = USED.repeat(bytes / TABLE_ENTRY_BYTES);
    let positions = (TABLE_START..).step_by(BLOCK_BYTES);
    for (position, block) in positions.zip(table.chunks_mut(BLOCK_BYTES)) {
        match read_block(position) {
            Ok(stored) => block.copy_from_slice(&stored),
            // Direct I/O passes a medium error on as ENODATA, and a failed integrity check as EILSEQ.
            Err(error) => match Errno::from_io_error(&error) {
                Some(Errno::IO | Errno::NODATA | Errno::ILSEQ) => {}
                _ => return Err(error),
            },
        }
    }
    Ok(table)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn table_with_a_bad_second_block(errno: Errno) -> io::Result<Vec<u8>> {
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
        let blocks =
            [EMPTY, USED, EMPTY].map(|entry| entry.repeat(BLOCK_BYTES / TABLE_ENTRY_BYTES));
        for errno in [Errno::IO, Errno::NODATA] {
            assert_eq!(
                table_with_a_bad_second_block(errno).unwrap(),
                blocks.concat()
            );
        }
        assert!(table_with_a_bad_second_block(Errno::NODEV).is_err());
    }
}
