//! The index itself: its tables and runs, and all that must change together with them.

use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;

use super::changes::{IndexChanges, write_bucket};
use super::charge::Charges;
use super::fetched::{Fetched, Unread};
use super::pins::{KeyPin, Pins};
use super::record::{Encoded, Listed, Listings};
use super::runs::Runs;
use super::table::{Table, base_bytes};
use super::totals::{Recount, Totals, bucket_change};
use super::usage::Usage;
use crate::format::{Item, Keyed, RecentFields, Slot, UsageRecord};
use crate::store::chunk::{Change, Chunk, Entry};
use crate::store::ids::SegmentId;

/// What the usage of one segment takes in a checkpoint, at most.
const USAGE_RECORD_BYTES: u64 = 32;

pub struct ChunkIndex {
    charges: Charges,
    /// Takes all changes.
    active: Table,
    /// The table before it, until that has been written as a run.
    frozen: Option<Arc<Table>>,
    /// What the frozen records that the active table overrides would take in a base.
    overridden_bytes: u64,
    runs: Arc<Runs>,
    pins: Pins,
    usage: Usage,
    totals: Totals,
    /// Those whose sums the next checkpoint has to record.
    changed_buckets: BTreeSet<String>,
    changes: IndexChanges,
}

impl ChunkIndex {
    pub fn new(charges: Charges) -> Self {
        Self {
            charges,
            active: Table::default(),
            frozen: None,
            overridden_bytes: 0,
            runs: Arc::default(),
            pins: Pins::default(),
            usage: Usage::default(),
            totals: Totals::default(),
            changed_buckets: BTreeSet::new(),
            changes: IndexChanges::default(),
        }
    }

    /// `None` if a run lies in a segment that the usage lacks.
    pub(super) fn from_parts(
        charges: Charges,
        table: Table,
        newer: Option<Table>,
        runs: Runs,
        mut usage: Usage,
        totals: Totals,
    ) -> Option<Self> {
        let has_all = (runs.parts()).all(|part| usage.set_page_bytes(part.segment(), part.bytes()));
        let mut index = Self {
            active: table,
            runs: Arc::new(runs),
            usage,
            // A checkpoint of an earlier format lacks them.
            changed_buckets: (totals.buckets.iter().map(|(name, _)| name.clone())).collect(),
            totals,
            ..Self::new(charges)
        };
        if let Some(newer) = newer {
            index.freeze();
            index.active = newer;
        }
        has_all.then_some(index)
    }

    pub fn charges(&self) -> Charges {
        self.charges
    }

    pub fn totals(&self) -> &Totals {
        &self.totals
    }

    pub fn chunk_count(&self) -> u64 {
        self.totals.counts.chunks as u64
    }

    pub fn live_bytes(&self) -> u64 {
        self.totals.counts.bytes as u64
    }

    pub fn lost_count(&self) -> u64 {
        self.totals.lost_chunks
    }

    /// What the chunks count against the capacity.
    pub fn used_bytes(&self) -> u64 {
        self.used_bytes_under(self.charges)
    }

    pub fn used_bytes_under(&self, charges: Charges) -> u64 {
        charges.of(self.live_bytes(), self.totals.record_bytes)
    }

    pub fn set_charges(&mut self, charges: Charges) {
        self.charges = charges;
    }

    pub fn active(&self) -> &Table {
        &self.active
    }

    pub fn frozen(&self) -> Option<&Arc<Table>> {
        self.frozen.as_ref()
    }

    /// The newest first.
    pub fn tables(&self) -> impl Iterator<Item = &Table> {
        [&self.active].into_iter().chain(self.frozen.as_deref())
    }

    pub fn runs(&self) -> &Arc<Runs> {
        &self.runs
    }

    /// Without the cache.
    pub fn memory_bytes(&self) -> u64 {
        let tables = self.tables().map(|table| table.sizes().memory_bytes);
        tables.sum::<u64>() + self.runs.memory_bytes + self.totals.buckets.memory_bytes()
    }

    /// What the index takes in a checkpoint's base, at most.
    pub fn base_bytes(&self) -> u64 {
        let tables = self.tables().map(|table| table.sizes().base_bytes);
        tables.sum::<u64>() - self.overridden_bytes
            + USAGE_RECORD_BYTES * self.usage.segments().len() as u64
            + self.runs.memory_bytes
            + self.totals.buckets.memory_bytes()
    }

    /// The record of a key that has changed lately. It overrides whatever the runs say of the key.
    pub fn recent(&self, key: &[u8]) -> Option<&Encoded> {
        self.tables().find_map(|table| table.get(key))
    }

    /// Keeps a key's chunk at hand. If the pin is not known yet, the caller has to ask the runs.
    pub fn pin(&mut self, key: &str) -> KeyPin {
        if let Some(pin) = self.pins.get(key) {
            return pin;
        }
        let pin = self.pins.add(key);
        match self.recent(key.as_bytes()) {
            Some(record) => pin.fill(Some(record).filter(|record| record.has_chunk()).cloned()),
            None if self.runs.is_empty() => pin.fill(None),
            None => {}
        }
        pin
    }

    fn pinned(&self, key: &str) -> KeyPin {
        let pin = self.pins.get(key);
        pin.unwrap_or_else(|| panic!("{key:?} is used without a pin"))
    }

    /// The key must be pinned.
    pub fn get(&self, key: &str) -> Option<Chunk> {
        self.pinned(key).chunk()
    }

    /// The chunks of a group from a place on, and before the key `end`.
    pub fn listed<'a>(
        &'a self,
        from: Listed,
        end: Option<&'a str>,
        fetched: &'a Fetched,
    ) -> impl Iterator<Item = Result<Listed, Unread>> + 'a {
        let is_wanted = move |(_, chunk): &(Slot, &Encoded)| {
            end.is_none_or(|end| chunk.key_bytes() < end.as_bytes())
        };
        let active = self.active.listed_from(&from).take_while(is_wanted);
        let frozen = self.frozen.as_ref().map(|table| table.listed_from(&from));
        let frozen = frozen.into_iter().flatten().take_while(is_wanted);
        let frozen = frozen.filter(|(_, chunk)| self.active.get(chunk.key_bytes()).is_none());
        let stored =
            (!self.runs.is_empty()).then(|| fetched.chunks_from(self.runs.tables, from, end));
        let stored = (stored.into_iter().flatten())
            .map_ok(|(slot, chunk)| (*slot, chunk))
            .take_while(move |stored| stored.as_ref().map_or(true, is_wanted))
            .filter_ok(|(_, chunk)| self.recent(chunk.key_bytes()).is_none());
        // Any chunk of a table may lie after those that have yet to be read.
        let merged = stored.merge_by(active.merge(frozen).map(Ok), |stored, recent| {
            !matches!((stored, recent), (Ok(stored), Ok(recent)) if recent < stored)
        });
        merged.map_ok(|(slot, chunk)| (slot, chunk.clone()))
    }

    /// About how many chunks the tables have in a range of keys.
    pub fn count_recent(&self, start: &str, end: Option<&str>) -> u64 {
        self.tables().map(|table| table.count(start, end)).sum()
    }

    /// Applies a durable entry from the log of `segment`. Its key must be pinned.
    pub fn apply(&mut self, entry: &Entry, segment: SegmentId) {
        match &entry.change {
            Change::Commit(commit) => {
                let base = entry.base.and_then(|_| self.get(&commit.key));
                self.insert(&commit.laid_over(base, segment));
            }
            Change::Delete(key) => self.remove(key),
            Change::Note(_) | Change::Unknown => {}
        }
    }

    /// Adds a chunk, in place of any that has its key. The key must be pinned.
    pub fn insert(&mut self, chunk: &Chunk) {
        self.set(&chunk.key, Some(chunk));
    }

    /// The key must be pinned.
    pub fn remove(&mut self, key: &str) {
        self.set(key, None);
    }

    fn set(&mut self, key: &str, chunk: Option<&Chunk>) {
        let pin = self.pinned(key);
        let old = pin.record().map(|old| old.record());
        let new = chunk.map(Chunk::to_record);
        if old.is_none() && new.is_none() {
            return;
        }
        let [old_listings, listings] = [(&old, -1), (&new, 1)].map(|(record, sign)| {
            let Some(record) = record else {
                return Listings::default();
            };
            let listings = Listings::of(record);
            self.totals.count(record, &listings, sign);
            self.usage.count(&listings, sign);
            listings
        });
        if let Some(change) = bucket_change(key, old.as_ref(), new.as_ref()) {
            self.changed_buckets.insert(change.bucket.clone());
            self.totals.buckets.add(change);
        }
        let replaces = self.active.take(key.as_bytes(), &old_listings);
        let recent = RecentFields {
            table: self.active.number,
            replaces: replaces
                .unwrap_or_else(|| self.override_older(key, old.map(|_| old_listings))),
            is_deleted: new.is_none(),
        };
        let record = Encoded::recent(key, new.as_ref(), &recent);
        pin.set(new.as_ref().map(|_| record.clone()));
        if new.is_some() || !recent.replaces.is_empty() {
            self.active.add(record.clone(), &listings, &recent.replaces);
        }
        self.changes.set(record);
    }

    /// For a key that enters the active table: the slots in which it may be listed already.
    fn override_older(&mut self, key: &str, old: Option<Listings>) -> Vec<Slot> {
        let mut slots = BTreeSet::new();
        if let Some(old) = old {
            slots.extend(old.slots().chain([Slot::ALL]));
        }
        // A checkpoint keeps only the newer record, so that must empty the slots of both.
        if let Some(frozen) = self
            .frozen
            .as_ref()
            .and_then(|table| table.get(key.as_bytes()))
        {
            slots.extend(frozen.recent_fields().replaces);
            self.overridden_bytes += base_bytes(frozen);
        }
        slots.into_iter().collect()
    }

    /// Records whether a chunk is beyond repair, unless `judged` says nothing about the present
    /// version. Returns whether that changed the chunk. The key must be pinned.
    pub fn set_lost(&mut self, judged: &Chunk, lost: bool) -> bool {
        let Some(current) = self.get(&judged.key) else {
            return false;
        };
        let applies = if lost {
            current.origin() == judged.origin()
        } else {
            current.version == judged.version
        };
        let changes = applies && current.lost != lost;
        if changes {
            self.insert(&Chunk { lost, ..current });
        }
        changes
    }

    /// The table to write as the next run. Changes go to another from now on.
    pub fn freeze(&mut self) -> Arc<Table> {
        let next = Table::new(self.active.number + 1);
        let freeze = || Arc::new(std::mem::replace(&mut self.active, next));
        self.frozen.get_or_insert_with(freeze).clone()
    }

    /// Takes new runs, whose segments have their [page bytes](Self::set_page_bytes) already.
    /// Returns the segments that no run needs any more.
    pub fn replace_runs(&mut self, runs: Runs) -> BTreeSet<SegmentId> {
        let mut released = BTreeSet::from_iter(self.runs.parts().map(|part| part.segment()));
        for part in runs.parts() {
            released.remove(&part.segment());
        }
        for &id in &released {
            self.usage.set_page_bytes(id, 0);
        }
        if self
            .frozen
            .take_if(|table| table.number < runs.tables)
            .is_some()
        {
            self.overridden_bytes = 0;
            self.changes.forget_tables(runs.tables);
        }
        self.runs = Arc::new(runs);
        self.changes.runs = Some(self.runs.clone());
        released
    }

    /// Keeps a segment for a part of a run, or with 0 lets it go.
    pub fn set_page_bytes(&mut self, id: SegmentId, bytes: u64) {
        self.usage.set_page_bytes(id, bytes);
    }

    pub fn holds_pages(&self, id: SegmentId) -> bool {
        self.usage.get(id).is_some_and(|usage| usage.page_bytes > 0)
    }

    /// Starts to count the references to a segment.
    pub fn add_segment(&mut self, id: SegmentId, width: usize) {
        self.usage.add_segment(id, width);
    }

    /// Forgets a segment that nothing refers to.
    pub fn remove_segment(&mut self, id: SegmentId) {
        self.usage.remove_segment(id);
    }

    /// The sums over a segment's chunks.
    pub fn usage_of(&self, id: SegmentId) -> UsageRecord {
        self.usage
            .get(id)
            .map(|usage| usage.of_chunks)
            .unwrap_or_default()
    }

    /// What cleaning a segment would write.
    pub fn live_bytes_in(&self, id: SegmentId) -> u64 {
        self.usage.get(id).map_or(0, |usage| usage.live_bytes())
    }

    pub fn has_lost_chunks_in(&self, id: SegmentId) -> bool {
        self.usage_of(id).lost_chunks > 0
    }

    pub fn has_chunks_not_lost_in(&self, id: SegmentId) -> bool {
        let usage = self.usage_of(id);
        usage.chunks > usage.lost_chunks
    }

    /// The segments that nothing refers to.
    pub fn unreferenced(&self) -> impl Iterator<Item = SegmentId> {
        let empty = self
            .usage
            .emptiest(0)
            .take_while(|&(_, live_bytes)| live_bytes == 0);
        empty.map(|(id, _)| id)
    }

    pub fn is_unreferenced(&self, id: SegmentId) -> bool {
        self.usage
            .get(id)
            .is_some_and(|usage| usage.live_bytes() == 0)
    }

    pub fn unreferenced_count(&self) -> u64 {
        self.usage.unreferenced_count()
    }

    /// How many zones the segments have that nothing refers to.
    pub fn unreferenced_zones(&self) -> u64 {
        self.usage.unreferenced_zones()
    }

    /// The segments that copying could free, with their live bytes for each member, emptiest first.
    pub fn emptiest(&self) -> impl Iterator<Item = (SegmentId, u64)> {
        self.usage.emptiest(1)
    }

    /// A segment whose live bytes have changed since this last gave it, and those bytes.
    pub fn take_resized(&mut self) -> Option<(SegmentId, u64)> {
        self.usage.take_resized()
    }

    /// The segments whose references are counted.
    pub fn segments(&self) -> impl Iterator<Item = SegmentId> {
        self.usage.segments()
    }

    pub fn changed_memory_bytes(&self) -> u64 {
        self.changes.memory_bytes()
    }

    pub fn take_changes(&mut self) -> IndexChanges {
        self.changes.usage = std::mem::take(&mut self.usage.changed);
        self.changes.totals = self.totals.to_record();
        for name in std::mem::take(&mut self.changed_buckets) {
            let counts = self.totals.buckets.get(&name).cloned().unwrap_or_default();
            self.changes.buckets.insert(name, counts);
        }
        std::mem::take(&mut self.changes)
    }

    /// The newest record of each key in the tables, from a key on.
    fn recent_from<'a>(&'a self, key: &[u8]) -> impl Iterator<Item = &'a Encoded> + use<'a> {
        let frozen = self.frozen.as_ref().map(|table| table.records_from(key));
        let active = self.active.records_from(key);
        let both = active.merge_join_by(frozen.into_iter().flatten(), Ord::cmp);
        both.map(|records| records.reduce(|newer, _| newer))
    }

    /// The chunks that the tables hold.
    pub fn recent_chunks(&self) -> impl Iterator<Item = &Encoded> {
        self.recent_from(b"").filter(|record| record.has_chunk())
    }

    /// Appends the tables' records from the key `from` on to a checkpoint's base, until `out` has
    /// `bytes_max`. Returns the key to go on with. At the end it appends the runs and the buckets' sums,
    /// and returns `None`.
    pub fn write_base(&self, from: &[u8], bytes_max: usize, out: &mut Vec<u8>) -> Option<Vec<u8>> {
        for record in self.recent_from(from) {
            if out.len() >= bytes_max {
                return Some(record.key_bytes().into());
            }
            Keyed::InBase.write(record.bytes(), out);
        }
        Item::Runs(self.runs.to_record()).write(out);
        for (name, counts) in self.totals.buckets.iter() {
            write_bucket(name, counts, out);
        }
        None
    }

    /// Whether the running totals are right, given a count of those chunks that only the runs hold.
    pub fn agrees_with(&self, mut recount: Recount) -> bool {
        for chunk in self.recent_chunks() {
            recount.add(chunk);
        }
        self.totals == recount.totals && self.usage.agrees_with(&recount.usage)
    }

    /// Counts again all that needs no runs, and panics if a running total differs.
    pub fn assert_invariants(&self) {
        self.tables().for_each(Table::assert_invariants);
        self.usage.assert_invariants();
        let tables = self.tables().map(|table| table.sizes().base_bytes);
        assert_eq!(
            tables.sum::<u64>() - self.overridden_bytes,
            self.recent_from(b"").map(base_bytes).sum::<u64>()
        );
        assert!(
            !self.runs.is_empty() || self.agrees_with(Recount::default()),
            "the totals have drifted"
        );
    }
}
