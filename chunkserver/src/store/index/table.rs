//! The recent changes: in memory, and in the checkpoint, until they have been written as a run.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Bound::{Excluded, Included, Unbounded};

use itertools::Either::{Left, Right};
use itertools::Itertools;

use super::record::{Encoded, Listed, Listings};
use crate::format::{PageValue, Slot};

/// What a record takes beside its bytes: its allocation, and its place in a tree.
const RECORD_OVERHEAD_BYTES: u64 = 68;
const SLOT_BYTES: u64 = 64;
/// What an entry takes in a page beside its key and its fields, with its share of the directories.
const ENTRY_OVERHEAD_BYTES: u64 = 32;
/// What a record takes in a checkpoint beside its bytes, at most.
const FRAME_BYTES: u64 = 8;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Listing {
    Copy,
    Bare,
    Removed,
}

#[derive(Default)]
pub struct Table {
    pub number: u64,
    /// What is there and what is gone are apart, so that a listing has no deletions to pass over.
    chunks: BTreeSet<Encoded>,
    deletions: BTreeSet<Encoded>,
    /// All slots but [`Slot::ALL`].
    filled: BTreeMap<Listed, Listing>,
    emptied: BTreeMap<Listed, Listing>,
    sizes: Sizes,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sizes {
    pub memory_bytes: u64,
    /// In a checkpoint's base, at most.
    pub base_bytes: u64,
    /// In a run, about, if nothing can be compressed.
    pub run_bytes: u64,
}

pub fn base_bytes(record: &Encoded) -> u64 {
    record.bytes().len() as u64 + FRAME_BYTES
}

/// The slots that a record of a table fills or empties.
fn slots_of(listings: &Listings, replaces: &[Slot]) -> Vec<(Slot, Listing)> {
    let filled = match listings.are_copies() {
        true => Listing::Copy,
        false => Listing::Bare,
    };
    let filled = listings.slots().map(|slot| (slot, filled));
    let emptied = replaces.iter().filter(|&&slot| slot != Slot::ALL);
    let mut slots = Vec::from_iter(filled.chain(emptied.map(|&slot| (slot, Listing::Removed))));
    slots.sort_by_key(|&(slot, _)| slot);
    slots.dedup_by_key(|&mut (slot, _)| slot);
    slots
}

impl Sizes {
    fn count(&mut self, record: &Encoded, slots: &[(Slot, Listing)], sign: i64) {
        let bytes = record.bytes().len() as u64;
        let slot_count = slots.len() as u64;
        let copies = slots.iter().filter(|(_, kind)| *kind == Listing::Copy);
        let run_bytes = (1 + slot_count) * (record.key_bytes().len() as u64 + ENTRY_OVERHEAD_BYTES)
            + (1 + copies.count() as u64) * record.fields().len() as u64;
        let add = |sum: &mut u64, part: u64| *sum = sum.strict_add_signed(sign * part as i64);
        add(
            &mut self.memory_bytes,
            bytes + RECORD_OVERHEAD_BYTES + slot_count * SLOT_BYTES,
        );
        add(&mut self.base_bytes, base_bytes(record));
        add(&mut self.run_bytes, run_bytes);
    }
}

impl Table {
    pub(super) fn new(number: u64) -> Self {
        Self {
            number,
            ..Self::default()
        }
    }

    /// Builds a table at once, which is quicker than adding each record.
    pub(super) fn of_records(number: u64, records: Vec<Encoded>) -> Self {
        let mut sizes = Sizes::default();
        let mut all_slots = Vec::with_capacity(records.len());
        for record in &records {
            let listings = Listings::of_encoded(record);
            let slots = slots_of(&listings, &record.recent_fields().replaces);
            sizes.count(record, &slots, 1);
            let listed = |(slot, listing)| ((slot, record.clone()), listing);
            all_slots.extend(slots.into_iter().map(listed));
        }
        let (chunks, deletions): (Vec<_>, _) = records.into_iter().partition(Encoded::has_chunk);
        let (emptied, filled): (Vec<_>, _) =
            (all_slots.into_iter()).partition(|(_, listing)| *listing == Listing::Removed);
        Self {
            number,
            chunks: BTreeSet::from_iter(chunks),
            deletions: BTreeSet::from_iter(deletions),
            filled: BTreeMap::from_iter(filled),
            emptied: BTreeMap::from_iter(emptied),
            sizes,
        }
    }

    pub fn sizes(&self) -> Sizes {
        self.sizes
    }

    /// How many records say that a key has no chunk.
    pub fn deletion_count(&self) -> u64 {
        self.deletions.len() as u64
    }

    pub(super) fn get(&self, key: &[u8]) -> Option<&Encoded> {
        self.chunks.get(key).or_else(|| self.deletions.get(key))
    }

    fn slots_mut(&mut self, listing: Listing) -> &mut BTreeMap<Listed, Listing> {
        match listing {
            Listing::Removed => &mut self.emptied,
            Listing::Copy | Listing::Bare => &mut self.filled,
        }
    }

    /// The table must not have the record's key.
    pub(super) fn add(&mut self, record: Encoded, listings: &Listings, replaces: &[Slot]) {
        let slots = slots_of(listings, replaces);
        self.sizes.count(&record, &slots, 1);
        for (slot, listing) in slots {
            self.slots_mut(listing)
                .insert((slot, record.clone()), listing);
        }
        match record.has_chunk() {
            true => self.chunks.insert(record),
            false => self.deletions.insert(record),
        };
    }

    /// Takes a key's record out, and returns the slots that it has replaced.
    pub(super) fn take(&mut self, key: &[u8], listings: &Listings) -> Option<Vec<Slot>> {
        let record = self.chunks.take(key).or_else(|| self.deletions.take(key))?;
        let replaces = record.recent_fields().replaces;
        let slots = slots_of(listings, &replaces);
        self.sizes.count(&record, &slots, -1);
        for (slot, listing) in slots {
            self.slots_mut(listing).remove(&(slot, record.clone()));
        }
        Some(replaces)
    }

    /// Deletions included.
    pub(super) fn records_from<'a>(
        &'a self,
        key: &[u8],
    ) -> impl Iterator<Item = &'a Encoded> + use<'a> {
        let from = (Included(key), Unbounded);
        (self.chunks.range::<[u8], _>(from)).merge(self.deletions.range::<[u8], _>(from))
    }

    /// How many chunks lie in a range of keys.
    pub(super) fn count(&self, start: &str, end: Option<&str>) -> u64 {
        let end = end.map_or(Unbounded, |end| Excluded(end.max(start).as_bytes()));
        let chunks = self
            .chunks
            .range::<[u8], _>((Included(start.as_bytes()), end));
        chunks.count() as u64
    }

    /// The chunks that a group lists from a place on.
    pub(super) fn listed_from<'a>(
        &'a self,
        from: &Listed,
    ) -> impl Iterator<Item = (Slot, &'a Encoded)> + use<'a> {
        let keys = (Included(from.1.key_bytes()), Unbounded);
        let group = from.0.group;
        match from.0 == Slot::ALL {
            true => Left(
                self.chunks
                    .range::<[u8], _>(keys)
                    .map(|chunk| (Slot::ALL, chunk)),
            ),
            false => Right(
                (self.filled.range(from..))
                    .map(|((slot, chunk), _)| (*slot, chunk))
                    .take_while(move |(slot, _)| slot.group == group),
            ),
        }
    }

    /// All entries, in the order of a run.
    pub fn entries(&self) -> impl Iterator<Item = (Slot, &Encoded, PageValue<'_>)> {
        let of_all = self
            .records_from(b"")
            .map(|record| match record.has_chunk() {
                true => (Slot::ALL, record, PageValue::Fields(record.fields())),
                false => (Slot::ALL, record, PageValue::Removed),
            });
        let others = self.filled.iter().merge_by(&self.emptied, |a, b| a.0 < b.0);
        of_all.chain(others.map(|((slot, record), listing)| {
            let value = match listing {
                Listing::Copy => PageValue::Fields(record.fields()),
                Listing::Bare => PageValue::Bare,
                Listing::Removed => PageValue::Removed,
            };
            (*slot, record, value)
        }))
    }

    pub(super) fn assert_invariants(&self) {
        let again = Self::of_records(self.number, self.records_from(b"").cloned().collect());
        assert_eq!(self.sizes, again.sizes);
        let is_same = self.filled == again.filled && self.emptied == again.emptied;
        assert!(is_same, "a table's slots have drifted");
    }
}
