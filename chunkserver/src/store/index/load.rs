//! Building an index from a checkpoint's records.
//!
//! A key's last change overrides the base even if the base comes later in the checkpoint, because
//! any change in between has a record too.

use std::collections::BTreeMap;

use prost::Message;

use super::charge::Charges;
use super::chunks::ChunkIndex;
use super::record::Encoded;
use super::runs::Runs;
use super::table::Table;
use super::totals::{Recount, Totals};
use super::usage::Usage;
use crate::format::{ChunkRecord, Keyed, RecentFields, RunsRecord, TotalsRecord, UsageRecord};
use crate::meta::{BucketChange, BucketTotals, Counts};
use crate::store::chunk::is_well_formed;
use crate::store::ids::SegmentId;

#[derive(Default)]
pub struct IndexLoader {
    base: Vec<Encoded>,
    changes: Vec<Encoded>,
    /// Formats 1 and 2 have no totals and no usage. All their chunks are in the checkpoint.
    pub totals: Option<TotalsRecord>,
    pub usage: BTreeMap<SegmentId, UsageRecord>,
    pub buckets: BTreeMap<String, Counts>,
    pub runs: RunsRecord,
}

/// `None` if the record is not safe to compute with.
fn decode(kind: Keyed, bytes: &[u8]) -> Option<Encoded> {
    if kind == Keyed::Removed {
        return Some(Encoded::of_key(str::from_utf8(bytes).ok()?));
    }
    let chunk = ChunkRecord::decode(bytes).ok().filter(is_well_formed)?;
    let recent = RecentFields::decode(bytes).ok()?;
    let kept = Some(&chunk).filter(|_| !recent.is_deleted);
    Some(Encoded::recent(&chunk.key, kept, &recent))
}

impl IndexLoader {
    /// Takes the checkpoint's next record of a key. `None` if it is malformed.
    pub fn add(&mut self, kind: Keyed, bytes: &[u8]) -> Option<()> {
        let record = decode(kind, bytes)?;
        if kind != Keyed::InBase {
            self.changes.push(record);
        } else if self.base.last().is_none_or(|last| record > *last) {
            // Smaller keys belong to a second, unfinished base, which says nothing new.
            self.base.push(record);
        }
        Some(())
    }

    /// Makes the index of so many `chunks`, whose `segments` may hold chunks or pages. `None` if the
    /// records contradict each other.
    pub fn finish(
        self,
        charges: Charges,
        segments: Vec<(SegmentId, usize)>,
        chunks: u64,
    ) -> Option<ChunkIndex> {
        let runs = Runs::from_record(self.runs)?;
        let mut records = self.base;
        records.extend(self.changes);
        // The sort is stable, and quick on the sorted stretches that increments are.
        records.sort();
        let mut tables = [Vec::new(), Vec::new()];
        let mut records = records.into_iter().peekable();
        while let Some(record) = records.next() {
            let recent = record.recent_fields();
            let is_needed = record.has_chunk() || !recent.replaces.is_empty();
            let age = recent.table.checked_sub(runs.tables);
            if let Some(age) = age.filter(|_| is_needed && records.peek() != Some(&record)) {
                tables.get_mut(age as usize)?.push(record);
            }
        }
        let [older, newer] = tables;
        let (totals, usage) = match self.totals {
            Some(totals) => {
                let usage = Usage::new(segments.into_iter(), &self.usage);
                let mut buckets = BucketTotals::default();
                for (bucket, counts) in self.buckets {
                    buckets.add(BucketChange { bucket, counts });
                }
                (Totals::from_record(totals, chunks, buckets), usage)
            }
            None => recount(&older, segments),
        };
        let older = Table::of_records(runs.tables, older);
        let newer = (!newer.is_empty()).then(|| Table::of_records(runs.tables + 1, newer));
        let index = ChunkIndex::from_parts(charges, older, newer, runs, usage, totals)?;
        (index.chunk_count() == chunks).then_some(index)
    }
}

/// The next checkpoint is to record all that this counts.
fn recount(chunks: &[Encoded], segments: Vec<(SegmentId, usize)>) -> (Totals, Usage) {
    let mut recount = Recount::default();
    for chunk in chunks {
        recount.add(chunk);
    }
    let mut usage = Usage::new(segments.into_iter(), &recount.usage);
    usage.changed = recount.usage;
    (recount.totals, usage)
}
