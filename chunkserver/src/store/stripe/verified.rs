//! Bytes that have passed their CRCs, which need not be computed again to send them on.

use std::collections::VecDeque;
use std::ops::Range;

use bytes::Bytes;
use chunkserver_ec::crc32c_combine;

use crate::format::{CRC_BLOCK_BYTES, Header};

/// A range of one shard.
pub struct Verified {
    pub bytes: Bytes,
    /// Of the whole blocks at the start of `bytes`.
    crcs: VecDeque<u32>,
}

impl Verified {
    /// `bytes` are that `range` of the shard `index`.
    pub fn new(header: &Header, index: usize, range: &Range<usize>, bytes: Bytes) -> Self {
        let blocks = range.start / CRC_BLOCK_BYTES..range.end / CRC_BLOCK_BYTES;
        let crcs = blocks
            .filter(|_| range.start.is_multiple_of(CRC_BLOCK_BYTES))
            .map(|block| header.crc(index, block))
            .collect();
        Self { bytes, crcs }
    }

    pub fn without_crcs(bytes: Bytes) -> Self {
        let crcs = VecDeque::new();
        Self { bytes, crcs }
    }

    /// Takes up to `bytes_max` off the front, with their CRC if they are whole blocks.
    pub fn take(&mut self, bytes_max: usize) -> (Bytes, Option<u32>) {
        let front = self.bytes.split_to(self.bytes.len().min(bytes_max));
        let blocks = front.len() / CRC_BLOCK_BYTES;
        if !front.len().is_multiple_of(CRC_BLOCK_BYTES) || blocks > self.crcs.len() {
            self.crcs.clear();
            return (front, None);
        }
        let append = |crc, block| crc32c_combine(crc, block, CRC_BLOCK_BYTES as u64);
        (front, self.crcs.drain(..blocks).reduce(append))
    }
}

#[cfg(test)]
mod tests {
    use chunkserver_ec::crc32c;

    use super::*;

    #[test]
    fn only_runs_of_whole_blocks_come_with_a_crc_and_it_is_theirs() {
        let bytes: Bytes = (0..6 * CRC_BLOCK_BYTES).map(|n| (n % 251) as u8).collect();
        let crcs = bytes.chunks(CRC_BLOCK_BYTES).map(crc32c).collect();
        let mut verified = Verified { bytes, crcs };
        for blocks in [1, 2] {
            let (bytes, crc) = verified.take(blocks * CRC_BLOCK_BYTES);
            assert_eq!(crc, Some(crc32c(&bytes)));
        }
        for length in [100, CRC_BLOCK_BYTES] {
            assert_eq!(verified.take(length).1, None);
        }
    }
}
