//! An upload's bytes before they have a place.

use std::collections::VecDeque;
use std::sync::Arc;

use chunkserver_ec::{crc32c, crc32c_combine};
use tokio::time::Instant;
use zone_alloc::Buffer;

use crate::device::AlignedBuf;
use crate::format::CRC_BLOCK_BYTES;
use crate::runtime::memory::Permit;
use crate::store::stripe::Piece;

/// The buffer that is being filled.
pub struct Partial {
    pub at: u64,
    pub buffer: AlignedBuf,
    pub filled: usize,
    pub permit: Permit,
    /// Of each whole CRC block so far, and of the bytes after those.
    block_crcs: Vec<u32>,
    rest_crc: u32,
}

impl Partial {
    pub fn new(at: u64, bytes: usize, permit: Permit) -> Self {
        Self {
            at,
            buffer: AlignedBuf::new(bytes),
            filled: 0,
            permit,
            block_crcs: Vec::new(),
            rest_crc: 0,
        }
    }

    /// Goes on from what a smaller buffer holds.
    pub fn take_over(&mut self, old: Self) {
        self.buffer[..old.filled].copy_from_slice(&old.buffer[..old.filled]);
        self.at = old.at;
        self.filled = old.filled;
        self.block_crcs = old.block_crcs;
        self.rest_crc = old.rest_crc;
    }

    /// Copies as much of `data` as fits, and returns that many bytes and their CRC. The one pass
    /// serves the chunk's CRC and the blocks', and finds each block in the cache.
    pub fn fill(&mut self, data: &[u8]) -> (usize, u32) {
        let count = data.len().min(self.buffer.len() - self.filled);
        let (first, others) =
            data[..count].split_at(count.min(CRC_BLOCK_BYTES - self.filled % CRC_BLOCK_BYTES));
        let mut whole_crc = 0;
        for part in [first].into_iter().chain(others.chunks(CRC_BLOCK_BYTES)) {
            self.buffer[self.filled..][..part.len()].copy_from_slice(part);
            self.filled += part.len();
            let crc = crc32c(part);
            whole_crc = crc32c_combine(whole_crc, crc, part.len() as u64);
            self.rest_crc = crc32c_combine(self.rest_crc, crc, part.len() as u64);
            if !part.is_empty() && self.filled.is_multiple_of(CRC_BLOCK_BYTES) {
                self.block_crcs.push(std::mem::take(&mut self.rest_crc));
            }
        }
        (count, whole_crc)
    }
}

/// The store shares this with the upload, so that it can spill an upload that is not running.
/// Lock it before the engine.
pub struct Staging {
    /// Full stripes, and at most one shorter piece for each spill.
    pub pieces: VecDeque<Piece>,
    pub partial: Option<Partial>,
    /// Since when the upload has waited for its client.
    pub idle_since: Option<Instant>,
}

impl Staging {
    pub fn new() -> Self {
        Self {
            pieces: VecDeque::new(),
            partial: None,
            idle_since: Some(Instant::now()),
        }
    }

    pub fn piece_bytes(&self) -> usize {
        self.pieces.iter().map(|piece| piece.data.len()).sum()
    }

    pub fn bytes(&self) -> usize {
        self.piece_bytes() + self.partial.as_ref().map_or(0, |partial| partial.filled)
    }

    /// Turns the buffer that is being filled into a piece.
    pub fn cut(&mut self) {
        if let Some(Partial {
            at,
            buffer,
            filled,
            permit,
            block_crcs,
            ..
        }) = self.partial.take().filter(|partial| partial.filled > 0)
        {
            self.pieces.push_back(Piece {
                at,
                data: buffer.freeze().slice(..filled),
                block_crcs,
                permit: Some(Arc::new(permit)),
            });
        }
    }

    /// Describes what is staged to the allocator, which says when to write it.
    pub fn as_buffer(&self, bytes_max: u64, hinted: bool) -> Buffer {
        let mut buffer = Buffer::default();
        buffer.bytes = self.bytes() as u64;
        buffer.bytes_max = bytes_max;
        buffer.hinted = hinted;
        buffer.idle = self
            .idle_since
            .map(|since| since.elapsed())
            .unwrap_or_default();
        buffer
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::runtime::memory::{Budget, Use};

    #[test]
    fn the_crcs_of_blocks_and_pieces_are_right_however_the_bytes_arrive() {
        let data: Vec<u8> = (0..5 * CRC_BLOCK_BYTES + 9)
            .map(|at| (at % 251) as u8)
            .collect();
        let permit = || Budget::new(0, Arc::default()).overdraw(Use::Write, 0);
        for step in [1000, CRC_BLOCK_BYTES, CRC_BLOCK_BYTES + 1, usize::MAX] {
            let mut partial = Partial::new(0, 100_000, permit());
            while partial.filled < data.len() {
                let rest = &data[partial.filled..];
                let (count, crc) = partial.fill(&rest[..step.min(rest.len())]);
                assert_eq!(crc, crc32c(&rest[..count]));
                if count == 0 {
                    let small =
                        std::mem::replace(&mut partial, Partial::new(7, data.len(), permit()));
                    partial.take_over(small);
                }
            }
            let expected: Vec<_> = data.chunks_exact(CRC_BLOCK_BYTES).map(crc32c).collect();
            assert!(partial.at == 0 && *partial.buffer == data && partial.block_crcs == expected);
        }
    }
}
