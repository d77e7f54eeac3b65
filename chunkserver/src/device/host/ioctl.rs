//! The block-device ioctls of `linux/blkzoned.h` and `linux/fs.h`, in bytes instead of sectors.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;

use rustix::io::Errno;
use rustix::ioctl::{Getter, Opcode, Setter, Updater, ioctl, opcode};

use crate::device::{AlignedBuf, BLOCK_BYTES, Zone, ZoneState};

/// The zone ioctls count in these, whatever the drive's block size.
const SECTOR_BYTES: u64 = 512;
const REPORT_HAS_CAPACITY: u32 = 1;

const BLKDISCARD: Opcode = opcode::none(0x12, 119);
const BLKREPORTZONE: Opcode = opcode::read_write::<ReportHeader>(0x12, 130);
const BLKRESETZONE: Opcode = opcode::write::<[u64; 2]>(0x12, 131);
const BLKGETZONESZ: Opcode = opcode::read::<u32>(0x12, 132);
const BLKFINISHZONE: Opcode = opcode::write::<[u64; 2]>(0x12, 136);

#[repr(C)]
struct ReportHeader {
    sector: u64,
    count: u32,
    flags: u32,
}

#[repr(C)]
struct RawZone {
    start: u64,
    length: u64,
    write_pointer: u64,
    kind: u8,
    condition: u8,
    hints: [u8; 6],
    capacity: u64,
    reserved: [u8; 24],
}

const _: () = assert!(size_of::<RawZone>() == 64);

#[repr(C)]
struct Report<const ZONES: usize> {
    header: ReportHeader,
    zones: [RawZone; ZONES],
}

impl<const ZONES: usize> Report<ZONES> {
    fn within(buffer: &mut AlignedBuf) -> &mut Self {
        assert_eq!(buffer.len(), size_of::<Self>());
        // SAFETY: the buffer is page-aligned, initialised and of the right size. A report is
        // integers without padding, so any bytes make a valid one, and it leaves none undefined.
        unsafe { &mut *buffer.as_mut_ptr().cast() }
    }
}

impl RawZone {
    fn decode(&self, flags: u32) -> Zone {
        let sectors = match flags & REPORT_HAS_CAPACITY {
            0 => self.length,
            _ => self.capacity,
        };
        let state = match (self.kind, self.condition) {
            (_, 0xd) => ZoneState::ReadOnly,
            (_, 0xf) => ZoneState::Offline,
            (1, _) => ZoneState::Conventional,
            (_, 1) => ZoneState::Empty,
            (_, 2..=4) => ZoneState::Active {
                write_pointer: self.write_pointer.saturating_sub(self.start) * SECTOR_BYTES,
            },
            (_, 0xe) => ZoneState::Full,
            _ => ZoneState::Offline,
        };
        let bytes = sectors * SECTOR_BYTES;
        Zone::new(bytes - bytes % BLOCK_BYTES as u64, state)
    }
}

/// The distance between the starts of a block device's zones, or 0 if it is not zoned.
pub(super) fn zone_bytes(file: &File) -> io::Result<u64> {
    // SAFETY: the kernel writes one `u32` for this opcode.
    match unsafe { ioctl(file, Getter::<BLKGETZONESZ, u32>::new()) } {
        Ok(sectors) => Ok(u64::from(sectors) * SECTOR_BYTES),
        Err(Errno::NOTTY) => Ok(0),
        Err(errno) => Err(errno.into()),
    }
}

/// Describes up to `ZONES` zones, from the one that starts at byte `start`.
pub(super) fn report<const ZONES: usize>(
    file: &File,
    start: u64,
) -> io::Result<impl ExactSizeIterator<Item = Zone>> {
    // On the stack, a large report would stay resident in every thread that has ever made one.
    let mut buffer = AlignedBuf::new(size_of::<Report<ZONES>>());
    let report = Report::<ZONES>::within(&mut buffer);
    report.header = ReportHeader {
        sector: start / SECTOR_BYTES,
        count: ZONES as u32,
        flags: 0,
    };
    // SAFETY: the kernel updates the header and fills at most `count` zones that follow it.
    unsafe { ioctl(file, Updater::<BLKREPORTZONE, _>::new(report)) }?;
    let ReportHeader { count, flags, .. } = report.header;
    let decode =
        move |index: usize| Report::<ZONES>::within(&mut buffer).zones[index].decode(flags);
    Ok((0..ZONES.min(count as usize)).map(decode))
}

pub(super) fn reset(file: &File, zone: Range<u64>) -> io::Result<()> {
    // SAFETY: the kernel reads a start and a length for this opcode.
    Ok(unsafe { ioctl(file, Setter::<BLKRESETZONE, _>::new(sectors(zone))) }?)
}

pub(super) fn finish(file: &File, zone: Range<u64>) -> io::Result<()> {
    // SAFETY: the kernel reads a start and a length for this opcode.
    Ok(unsafe { ioctl(file, Setter::<BLKFINISHZONE, _>::new(sectors(zone))) }?)
}

pub(super) fn discard(file: &File, bytes: Range<u64>) -> rustix::io::Result<()> {
    let range = [bytes.start, bytes.end - bytes.start];
    // SAFETY: the kernel reads a start and a length, in bytes, for this opcode.
    unsafe { ioctl(file, Setter::<BLKDISCARD, _>::new(range)) }
}

fn sectors(bytes: Range<u64>) -> [u64; 2] {
    [bytes.start, bytes.end - bytes.start].map(|bytes| bytes / SECTOR_BYTES)
}

#[cfg(test)]
mod tests {
    use super::*;

    const OPEN: RawZone = RawZone {
        start: 8192,
        length: 8192,
        write_pointer: 8200,
        kind: 2,
        condition: 2,
        hints: [0; 6],
        capacity: 6144,
        reserved: [0; 24],
    };

    #[test]
    fn capacity_counts_only_when_the_report_says_that_it_has_one() {
        assert_eq!(OPEN.decode(REPORT_HAS_CAPACITY).capacity, 3 << 20);
        assert_eq!(OPEN.decode(0).capacity, 4 << 20);
    }

    #[test]
    fn every_condition_has_its_state_and_an_unknown_one_is_never_written() {
        let active = ZoneState::Active {
            write_pointer: 4096,
        };
        for (kind, condition, state) in [
            (1, 0x0, ZoneState::Conventional),
            (1, 0xf, ZoneState::Offline),
            (2, 0x1, ZoneState::Empty),
            (2, 0x2, active),
            (2, 0x3, active),
            (3, 0x4, active),
            (2, 0xd, ZoneState::ReadOnly),
            (2, 0xe, ZoneState::Full),
            (2, 0xf, ZoneState::Offline),
            (2, 0x5, ZoneState::Offline),
        ] {
            let zone = RawZone {
                kind,
                condition,
                ..OPEN
            };
            assert_eq!(zone.decode(0).state, state, "{kind}, {condition}");
        }
    }
}
