//! The bytes that a benchmark writes, and the check of those that it reads back.

use bytes::Bytes;
use chunkserver::device::BLOCK_BYTES;
use rand::{Rng, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

/// The longest piece that [`Payload::piece`] gives.
pub const PIECE_BYTES_MAX: usize = 1 << 20;

/// A ring of random bytes. A chunk is a run of it, starting where the chunk's seed says.
///
/// Writing is slicing and verifying is comparing, so neither holds up what is being measured.
/// A shard of 1 MiB is no whole number of turns, so bytes from the next one do not match.
#[derive(Clone)]
pub struct Payload {
    /// One turn of the ring and the start of the next, so that no piece has to wrap.
    ring: Bytes,
    starts: u64,
    step_bytes: u64,
}

impl Payload {
    /// Does not repeat within 64 MiB. Pieces at block offsets are aligned for direct I/O.
    pub fn incompressible() -> Self {
        Self::new(16_411, BLOCK_BYTES as u64)
    }

    /// Has so few distinct blocks, however it is cut, that modelled drives hold terabytes of it. Its
    /// turn is a whole number of blocks, so the parity of any mix of chunks repeats too.
    pub fn repeating() -> Self {
        Self::new(7 * BLOCK_BYTES as u64, 1)
    }

    fn new(starts: u64, step_bytes: u64) -> Self {
        let turn_bytes = (starts * step_bytes) as usize;
        let length = turn_bytes + PIECE_BYTES_MAX;
        let mut memory = vec![0; length + BLOCK_BYTES];
        let skip = memory.as_ptr().addr().wrapping_neg() % BLOCK_BYTES;
        let ring = &mut memory[skip..][..length];
        Xoshiro256PlusPlus::seed_from_u64(starts).fill_bytes(&mut ring[..turn_bytes]);
        for at in (turn_bytes..length).step_by(turn_bytes) {
            ring.copy_within(..turn_bytes.min(length - at), at);
        }
        Self {
            ring: Bytes::from(memory).slice(skip..skip + length),
            starts,
            step_bytes,
        }
    }

    /// The length after which the bytes repeat.
    pub fn turn_bytes(&self) -> u64 {
        self.starts * self.step_bytes
    }

    fn position(&self, seed: u64, offset: u64) -> usize {
        // Consecutive seeds start far apart.
        let start = seed % self.starts * 7919 % self.starts;
        ((start * self.step_bytes + offset) % self.turn_bytes()) as usize
    }

    /// Up to [`PIECE_BYTES_MAX`] bytes of a chunk, without a copy.
    pub fn piece(&self, seed: u64, offset: u64, length: u64) -> Bytes {
        let at = self.position(seed, offset);
        let length = length.min(PIECE_BYTES_MAX as u64) as usize;
        self.ring.slice(at..at + length)
    }

    /// The offset in the chunk of the first byte of `data` that is not what was written there.
    pub fn first_wrong_byte(&self, seed: u64, mut offset: u64, data: &[u8]) -> Option<u64> {
        for found in data.chunks(PIECE_BYTES_MAX) {
            let written = &self.ring[self.position(seed, offset)..][..found.len()];
            if found != written {
                let right = found.iter().zip(written).take_while(|(a, b)| a == b);
                return Some(offset + right.count() as u64);
            }
            offset += found.len() as u64;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn pieces_join_up_across_the_end_of_the_ring_and_one_wrong_bit_is_found() {
        for payload in [Payload::repeating(), Payload::incompressible()] {
            let start = payload.turn_bytes() - 5;
            let pieces = [0, 1, 2].map(|n| payload.piece(0, start + n * MIB, MIB));
            let mut data = pieces.concat();
            assert_eq!(payload.first_wrong_byte(0, start + 3, &data[3..]), None);
            data[2_000_000] ^= 1;
            let wrong = payload.first_wrong_byte(0, start, &data);
            assert_eq!(wrong, Some(start + 2_000_000));
        }
    }

    #[test]
    fn bytes_of_another_chunk_block_or_shard_do_not_pass() {
        let payload = Payload::repeating();
        let piece = payload.piece(7, 0, 4096);
        for (seed, offset) in [(8, 0), (7, 4096), (7, MIB), (7, 6 * MIB)] {
            assert!(payload.first_wrong_byte(seed, offset, &piece).is_some());
        }
    }
}
