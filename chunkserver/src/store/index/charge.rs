//! What a chunk counts against the pool's capacity.

use prost::Message;

use crate::Attributes;
use crate::format::ChunkRecord;
use crate::store::chunk::Chunk;

#[derive(Clone, Copy)]
pub struct Charges {
    /// How many times a chunk's record is stored: beside its bytes, and in two narrow checkpoints.
    /// The runs have the room of those two for the record's slots.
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

    pub fn of_chunk(self, chunk: &Chunk) -> u64 {
        let record = chunk.to_record();
        self.of(
            chunk.length,
            Self::record_bytes(&record, record.encoded_len()),
        )
    }

    /// What one copy of a record is charged.
    pub(super) fn record_bytes(record: &ChunkRecord, encoded_bytes: usize) -> u64 {
        let nominal = nominal_record_bytes(&record.key, &record.attributes, record.length);
        nominal.max(encoded_bytes as u64 + 8)
    }

    /// The charge for chunks with so many bytes of their own, and of their records.
    pub(super) fn of(self, bytes: u64, record_bytes: u64) -> u64 {
        bytes + self.record_copies * record_bytes
    }
}
