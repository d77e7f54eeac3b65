//! Looking for other programs' data. Every filesystem, partition table and RAID label has
//! non-zero bytes near an end of its device, so no list of signatures is needed.

use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::device::host::medium::Medium;
use crate::device::{AlignedBuf, BLOCK_BYTES};

const BLOCK: u64 = BLOCK_BYTES as u64;
const END_BYTES: u64 = 4 << 20;
const SAMPLES: u64 = 32;
const SAMPLE_BYTES: u64 = 64 << 10;

/// The first and the last few MiB of an area, in whole blocks.
pub(super) fn ends(area: &Range<u64>) -> [Range<u64>; 2] {
    let start = area.start;
    let end = area.end - area.end % BLOCK;
    let head_end = end.min(start + END_BYTES);
    let tail_start = end.saturating_sub(END_BYTES).max(head_end);
    [start..head_end, tail_start..end]
}

/// The position of a non-zero byte at an end of a block device's `area`, or in samples between.
pub(super) fn in_area(medium: &Medium, area: &Range<u64>) -> io::Result<Option<u64>> {
    let [head, tail] = ends(area);
    let step = (tail.start - head.end) / SAMPLES / BLOCK * BLOCK;
    let samples = (0..SAMPLES).map(|index| {
        let start = head.end + index * step;
        start..start + step.min(SAMPLE_BYTES)
    });
    // A label in the very last sector lies beyond the last whole block.
    let ends = [head.clone(), tail.start..area.end];
    for range in ends.into_iter().chain(samples) {
        if let Some(position) = scan(medium, range)? {
            return Ok(Some(position));
        }
    }
    Ok(None)
}

/// The position of a file's first non-zero byte. Holes are not read.
pub(super) fn in_file(medium: &Medium) -> io::Result<Option<u64>> {
    let mut position = 0;
    while position < medium.bytes {
        let start = match seek(&medium.file, SeekFrom::Data(position)) {
            Err(Errno::NXIO) => break,
            start => start?,
        };
        position = seek(&medium.file, SeekFrom::Hole(start))?;
        if let Some(position) = scan(medium, start - start % BLOCK..position)? {
            return Ok(Some(position));
        }
    }
    Ok(None)
}

fn scan(medium: &Medium, range: Range<u64>) -> io::Result<Option<u64>> {
    const ZEROS: &[u8] = &[0; BLOCK_BYTES];
    let mut position = range.start;
    while position < range.end {
        let length = (range.end - position).min(END_BYTES) as usize;
        let mut buffer = AlignedBuf::new(length.next_multiple_of(BLOCK_BYTES));
        let length = medium.file.read_at(&mut buffer, position)?;
        if length == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        let bytes = &buffer[..length];
        // Comparing blocks is many times faster than looking at each byte.
        if !bytes.chunks(BLOCK_BYTES).all(|b| ZEROS.starts_with(b)) {
            let zeros = bytes.iter().take_while(|&&byte| byte == 0).count();
            return Ok(Some(position + zeros as u64));
        }
        position += length as u64;
    }
    Ok(None)
}
