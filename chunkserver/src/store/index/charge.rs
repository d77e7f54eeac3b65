//! What a chunk counts against the pool's capacity.

use prost::Message;

use crate::Attributes;
use crate::format::ChunkRecord;
use crate::store::chunk::Chunk;

#[derive(Clone, Copy)]
pub struct Charges {
    /// How many times a chunk's record is stored: by the cleaner, and in two narrow checkpoints.
    record_copies: u64,
}

fn nominal_record_bytes(key: &str, attributes: &Attributes, length: u64) -> u64 {
    let attributes = attributes
        .iter()
        .map(|(name, value)| name.len() + value.len() + 8);
    (128 + key.len() + attributes.sum::<usize>()) as u64 + length / 65536
}

impl Charges {
    pub fn new(k: usize, m: usize) -> Self {
        Self {
            record_copies: 1 + (2 * k).div_ceil(k - m) as u64,
        }
    }

    /// What a chunk's record is taken to need, before it is known where the chunk will lie.
    fn nominal_record_bytes(chunk: &Chunk) -> u64 {
        nominal_record_bytes(&chunk.key, &chunk.attributes, chunk.length)
    }

    /// The charge for a chunk that has no extents yet.
    pub fn expected(self, chunk: &Chunk) -> u64 {
        chunk.length + self.record_copies * Self::nominal_record_bytes(chunk)
    }

    /// The charge, and the length of the chunk's record.
    pub fn with_record_bytes(self, chunk: &Chunk) -> (u64, usize) {
        let record = chunk.to_record();
        let bytes = record.encoded_len();
        (self.of_record(&record, bytes), bytes)
    }

    pub(super) fn of_record(self, record: &ChunkRecord, encoded_bytes: usize) -> u64 {
        let nominal = nominal_record_bytes(&record.key, &record.attributes, record.length);
        record.length + self.record_copies * nominal.max(encoded_bytes as u64 + 8)
    }
}
