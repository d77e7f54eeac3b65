//! The memory behind simulated drives.

use std::collections::HashMap;
use std::sync::Arc;

use chunkserver_ec::{crc32c, crc32c_append};
use rand::Rng as _;

use super::Rng;
use crate::device::BLOCK_BYTES;

/// Shared between zones, drives and forks of a rack, and copied before it is damaged.
pub(super) type Block = Arc<[u8; BLOCK_BYTES]>;

pub(super) fn copy(bytes: &[u8]) -> Block {
    Arc::<[u8]>::from(bytes).try_into().expect("a whole block")
}

pub(super) fn noise(rng: &mut Rng) -> Block {
    let mut bytes = [0; BLOCK_BYTES];
    rng.fill_bytes(&mut bytes);
    Arc::new(bytes)
}

/// Finds an earlier block with the same bytes. What it finds affects only memory use.
#[derive(Default)]
pub(super) struct Deduplicator {
    /// By the CRC of a block's two ends, which spares a pass over the rest.
    by_sample: HashMap<u32, Block>,
    /// The table is swept of unused blocks whenever it has doubled.
    sweep_at: usize,
}

impl Deduplicator {
    pub(super) fn share(&mut self, bytes: &[u8]) -> Block {
        let crc = crc32c_append(crc32c(&bytes[..16]), &bytes[BLOCK_BYTES - 16..]);
        if let Some(block) = self.by_sample.get(&crc)
            && block[..] == *bytes
        {
            return block.clone();
        }
        if self.by_sample.len() >= self.sweep_at {
            self.by_sample
                .retain(|_, block| Arc::strong_count(block) > 1);
            self.sweep_at = 2 * self.by_sample.len() + 1024;
        }
        let block = copy(bytes);
        self.by_sample.insert(crc, block.clone());
        block
    }
}

#[cfg(test)]
mod tests {
    use super::{Arc, BLOCK_BYTES, Deduplicator};

    #[test]
    fn equal_blocks_are_stored_once_and_unused_ones_are_freed() {
        let mut blocks = Deduplicator::default();
        let kept = blocks.share(&[1; BLOCK_BYTES]);
        for number in 0..5000u32 {
            let bytes = number.to_le_bytes().repeat(BLOCK_BYTES / 4);
            assert_eq!(blocks.share(&bytes)[..], bytes);
        }
        assert!(Arc::ptr_eq(&kept, &blocks.share(&[1; BLOCK_BYTES])));
        assert!(blocks.by_sample.len() < 1100);
    }
}
