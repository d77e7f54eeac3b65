//! What has changed in the index since a checkpoint last took it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::record::Encoded;
use super::runs::Runs;
use crate::format::{BucketRecord, Item, Keyed, TotalsRecord, UsageRecord};
use crate::meta::Counts;
use crate::store::ids::SegmentId;

/// A change's place in the set, and its allocation.
const OVERHEAD_BYTES: u64 = 100;

#[derive(Default)]
pub struct IndexChanges {
    /// For each key, its newest record.
    records: BTreeSet<Encoded>,
    memory_bytes: u64,
    pub(super) usage: BTreeMap<SegmentId, UsageRecord>,
    pub(super) buckets: BTreeMap<String, Counts>,
    pub(super) runs: Option<Arc<Runs>>,
    pub(super) totals: TotalsRecord,
}

pub(super) fn write_bucket(name: &str, counts: &Counts, out: &mut Vec<u8>) {
    let name = name.into();
    let counts = counts.clone();
    Item::Bucket(BucketRecord { name, counts }).write(out);
}

fn memory_bytes(record: &Encoded) -> u64 {
    OVERHEAD_BYTES + record.bytes().len() as u64
}

impl IndexChanges {
    pub fn memory_bytes(&self) -> u64 {
        self.memory_bytes
    }

    pub(super) fn set(&mut self, record: Encoded) {
        self.memory_bytes += memory_bytes(&record);
        self.memory_bytes -= self
            .records
            .replace(record)
            .as_ref()
            .map_or(0, memory_bytes);
    }

    /// Drops the records of the tables that are numbered below `tables`, which the runs hold.
    pub(super) fn forget_tables(&mut self, tables: u64) {
        self.records
            .retain(|record| record.recent_fields().table >= tables);
        self.memory_bytes = self.records.iter().map(memory_bytes).sum();
    }

    /// Lays later changes over these.
    pub fn absorb(&mut self, mut later: Self) {
        if self.records.is_empty() {
            self.records = later.records;
            self.memory_bytes = later.memory_bytes;
        } else {
            (later.records.into_iter()).for_each(|record| self.set(record));
        }
        self.usage.append(&mut later.usage);
        self.buckets.append(&mut later.buckets);
        self.runs = later.runs.or(self.runs.take());
        self.totals = later.totals;
    }

    /// Appends the changes to an increment.
    pub fn write(&self, out: &mut Vec<u8>) {
        Item::Totals(self.totals.clone()).write(out);
        if let Some(runs) = &self.runs {
            Item::Runs(runs.to_record()).write(out);
        }
        for usage in self.usage.values() {
            Item::Usage(*usage).write(out);
        }
        for (name, counts) in &self.buckets {
            write_bucket(name, counts, out);
        }
        for record in &self.records {
            Keyed::Changed.write(record.bytes(), out);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_changes_of_several_failed_checkpoints_add_up() {
        let mut unsaved = IndexChanges::default();
        for _ in 0..2 {
            let mut later = IndexChanges::default();
            later.set(Encoded::of_key("key"));
            unsaved.absorb(later);
            assert_eq!(
                unsaved.memory_bytes(),
                memory_bytes(&Encoded::of_key("key"))
            );
        }
    }
}
