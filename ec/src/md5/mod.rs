//! MD5 of several streams at once, for the server's S3 front.
//!
//! Each step of MD5 waits for the one before, so one stream leaves most of a core idle. Eight
//! streams in the lanes of a vector take little longer than one.

#[cfg(target_arch = "x86_64")]
mod x86;

use md5::block_api::compress;

const LANES: usize = 8;
const BLOCK_BYTES: usize = 64;

type Block = [u8; BLOCK_BYTES];

/// The state of one stream.
#[derive(Clone, Debug)]
pub struct Md5 {
    words: [u32; 4],
    length: u64,
    /// Starts with the bytes after the last whole block.
    tail: Block,
}

impl Default for Md5 {
    fn default() -> Self {
        Self {
            words: [0x6745_2301, 0xefcd_ab89, 0x98ba_dcfe, 0x1032_5476],
            length: 0,
            tail: [0; BLOCK_BYTES],
        }
    }
}

fn best_kernel() -> Option<Kernel> {
    #[cfg(target_arch = "x86_64")]
    return x86::supported().next();
    #[cfg(not(target_arch = "x86_64"))]
    None
}

impl Md5 {
    /// How many streams this processor hashes side by side.
    pub fn lanes() -> usize {
        best_kernel().map_or(1, |_| LANES)
    }

    /// Adds bytes to this stream alone.
    pub fn add(&mut self, bytes: &[u8]) {
        let blocks = self.take(bytes);
        compress(&mut self.words, blocks);
    }

    /// Adds to each stream the bytes that come with it. They may differ in length.
    pub fn add_together<'a>(streams: impl IntoIterator<Item = (&'a mut Self, &'a [u8])>) {
        Self::add_with(best_kernel(), streams);
    }

    fn add_with<'a>(
        kernel: Option<Kernel>,
        streams: impl IntoIterator<Item = (&'a mut Self, &'a [u8])>,
    ) {
        let mut streams: Vec<_> = (streams.into_iter())
            .map(|(state, bytes)| (state.take(bytes), &mut state.words))
            .collect();
        streams.sort_unstable_by_key(|(blocks, _)| blocks.len());
        for first in 0..streams.len() {
            let end = streams.len().min(first + LANES);
            let lanes = &mut streams[first..end];
            let Some(kernel) = kernel.filter(|_| lanes.len() > 1) else {
                compress(lanes[0].1, lanes[0].0);
                continue;
            };
            // This ends the first and shortest stream. Spare lanes repeat the last.
            let count = lanes[0].0.len();
            let lane = |index: usize| &lanes[index.min(lanes.len() - 1)];
            let mut results = std::array::from_fn(|index| *lane(index).1);
            kernel(
                &mut results,
                std::array::from_fn(|index| &lane(index).0[..count]),
            );
            for ((blocks, words), result) in lanes.iter_mut().zip(results) {
                (*blocks, **words) = (&blocks[count..], result);
            }
        }
    }

    /// Takes in `bytes`, except for the whole blocks that it returns, which come next.
    fn take<'a>(&mut self, bytes: &'a [u8]) -> &'a [Block] {
        let held = self.length as usize % BLOCK_BYTES;
        self.length += bytes.len() as u64;
        let lacking = (BLOCK_BYTES - held) % BLOCK_BYTES;
        let (start, rest) = bytes.split_at(lacking.min(bytes.len()));
        self.tail[held..][..start.len()].copy_from_slice(start);
        if held + start.len() == BLOCK_BYTES {
            compress(&mut self.words, &[self.tail]);
        }
        let (blocks, end) = rest.as_chunks();
        self.tail[..end.len()].copy_from_slice(end);
        blocks
    }

    /// The digest of all that was added.
    pub fn finish(mut self) -> [u8; 16] {
        let bits = self.length.wrapping_mul(8).to_le_bytes();
        let zeros = (2 * BLOCK_BYTES - 9 - self.length as usize % BLOCK_BYTES) % BLOCK_BYTES;
        for padding in [&[0x80], &[0; BLOCK_BYTES][..zeros], &bits] {
            self.add(padding);
        }
        std::array::from_fn(|at| self.words[at / 4].to_le_bytes()[at % 4])
    }
}

/// Adds equally many blocks to the words of each lane.
type Kernel = fn(&mut [[u32; 4]; LANES], [&[Block]; LANES]);

#[cfg(test)]
mod tests {
    use md5::Digest;

    use super::*;
    use crate::crc32c_append;

    #[test]
    fn any_number_of_unequal_streams_get_the_digests_of_the_reference() {
        let mut kernels = Vec::new();
        #[cfg(target_arch = "x86_64")]
        kernels.extend(x86::supported().map(Some));
        kernels.extend([None]);
        for kernel in kernels {
            for seed in 0..200u32 {
                let stream = |lane: u32| -> Vec<u8> {
                    let random = |at: u32| crc32c_append(seed * 32 + lane, &at.to_le_bytes());
                    (0..random(0) % 700).map(|at| random(at) as u8).collect()
                };
                let bytes: Vec<_> = (0..=seed % 19).map(stream).collect();
                let mut states = vec![Md5::default(); bytes.len()];
                for third in 0..3 {
                    let pieces = bytes
                        .iter()
                        .map(|b| &b[b.len() * third / 3..b.len() * (third + 1) / 3]);
                    Md5::add_with(kernel, states.iter_mut().zip(pieces));
                }
                for (state, bytes) in states.into_iter().zip(&bytes) {
                    assert_eq!(state.finish(), md5::Md5::digest(bytes)[..]);
                }
            }
        }
    }
}
