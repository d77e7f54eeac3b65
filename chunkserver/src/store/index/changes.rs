//! The chunks that have changed since a checkpoint last took them.

use std::collections::BTreeMap;

use crate::format::Keyed;

/// A change's place in the map, and its two allocations.
const OVERHEAD_BYTES: u64 = 100;

/// For each key its newest record, or `None` if it was deleted.
#[derive(Default)]
pub struct ChunkChanges {
    records: BTreeMap<String, Option<Vec<u8>>>,
    memory_bytes: u64,
}

impl ChunkChanges {
    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    pub(super) fn set(&mut self, key: String, record: Option<Vec<u8>>) {
        let key_bytes = OVERHEAD_BYTES + key.len() as u64;
        let size =
            |record: &Option<Vec<u8>>| key_bytes + record.as_ref().map_or(0, Vec::len) as u64;
        self.memory_bytes += size(&record);
        self.memory_bytes -= self.records.insert(key, record).as_ref().map_or(0, size);
    }

    /// Lays later changes over these.
    pub fn absorb(&mut self, later: Self) {
        if self.records.is_empty() {
            *self = later;
        } else {
            later
                .records
                .into_iter()
                .for_each(|(key, record)| self.set(key, record));
        }
    }

    /// The changes as a checkpoint's records, in key order.
    pub fn records(&self) -> impl Iterator<Item = (Keyed, &[u8])> {
        self.records.iter().map(|(key, record)| match record {
            Some(record) => (Keyed::Changed, &record[..]),
            None => (Keyed::Removed, key.as_bytes()),
        })
    }
}
