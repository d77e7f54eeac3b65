//! The index itself: the sorted chunks, and all that must change together with it.

use std::collections::BTreeSet;
use std::ops::Bound::{Excluded, Included, Unbounded};

use prost::Message;

use super::changes::ChunkChanges;
use super::charge::Charges;
use super::page::{ChunkId, key_of};
use super::sorted::SortedChunks;
use super::usage::{Usage, references};
use crate::format::{ChunkRecord, Keyed};
use crate::meta;
use crate::store::chunk::{Change, Chunk, Entry};
use crate::store::ids::SegmentId;

/// Calls that decode many chunks stop after this many bytes of records, to hold the lock briefly.
const DECODED_BYTES_MAX: usize = 32 << 10;

pub struct ChunkIndex {
    charges: Charges,
    sorted: SortedChunks,
    usage: Usage,
    totals: Totals,
    changes: ChunkChanges,
}

/// What follows from all chunks together.
#[derive(Debug, Default, PartialEq, Eq)]
pub(super) struct Totals {
    pub counts: meta::Totals,
    /// What the chunks count against the capacity.
    pub used_bytes: u64,
    pub lost_keys: BTreeSet<String>,
    /// The fragmented chunks that can be read, by when they were last changed.
    pub fragmented: BTreeSet<(u64, ChunkId)>,
}

/// A chunk in the index, which is decoded only on demand.
#[derive(Clone, Copy)]
pub struct Encoded<'a>(&'a [u8]);

impl<'a> Encoded<'a> {
    pub fn key(self) -> &'a str {
        str::from_utf8(key_of(self.0)).expect("keys are text")
    }

    pub fn decode(self) -> Chunk {
        decode(self.0).into()
    }
}

impl Totals {
    pub fn add(
        &mut self,
        charges: Charges,
        id: ChunkId,
        chunk: &ChunkRecord,
        encoded_bytes: usize,
    ) {
        if chunk.fragmented && !chunk.lost {
            self.fragmented.insert((chunk.modified_micros, id));
        }
        self.counts.note(None, Some(chunk.length));
        self.used_bytes += charges.of_record(chunk, encoded_bytes);
        self.lost_keys.extend(chunk.lost.then(|| chunk.key.clone()));
    }
}

fn decode(record: &[u8]) -> ChunkRecord {
    ChunkRecord::decode(record).expect("the index holds encoded chunks")
}

impl ChunkIndex {
    pub fn new(charges: Charges) -> Self {
        Self::from_parts(
            charges,
            SortedChunks::default(),
            Usage::default(),
            Totals::default(),
        )
    }

    pub(super) fn from_parts(
        charges: Charges,
        sorted: SortedChunks,
        usage: Usage,
        totals: Totals,
    ) -> Self {
        let changes = ChunkChanges::default();
        Self {
            charges,
            sorted,
            usage,
            totals,
            changes,
        }
    }

    pub fn charges(&self) -> Charges {
        self.charges
    }

    pub fn chunk_count(&self) -> u64 {
        self.totals.counts.chunks as u64
    }

    pub fn live_bytes(&self) -> u64 {
        self.totals.counts.bytes as u64
    }

    pub fn used_bytes(&self) -> u64 {
        self.totals.used_bytes
    }

    pub fn memory_bytes(&self) -> u64 {
        self.sorted.memory_bytes()
    }

    /// What all chunks take in a checkpoint's base, at most.
    pub fn base_bytes(&self) -> u64 {
        self.sorted.record_bytes() + 8 * self.sorted.chunks()
    }

    pub fn get(&self, key: &str) -> Option<Chunk> {
        self.sorted
            .get(key.as_bytes())
            .map(|record| decode(record).into())
    }

    /// The chunks from a key on, in key order.
    pub fn chunks_from<'a>(&'a self, key: &str) -> impl Iterator<Item = Encoded<'a>> + use<'a> {
        self.sorted
            .records_from(key.as_bytes())
            .map(|(_, record)| Encoded(record))
    }

    /// How many keys from `first` on pass a test that holds up to some key and not after it.
    /// Counting stops at a few million, to hold the lock briefly.
    pub fn count_from(&self, first: &str, is_within: impl Fn(&str) -> bool) -> u64 {
        (self.sorted).count_from(first.as_bytes(), |record| is_within(Encoded(record).key()))
    }

    /// The first fragmented chunk after a place in their order, which is by time, and its place.
    pub fn next_fragmented(
        &self,
        after: Option<(u64, ChunkId)>,
    ) -> Option<((u64, ChunkId), Encoded<'_>)> {
        let mut places =
            (self.totals.fragmented).range((after.map_or(Unbounded, Excluded), Unbounded));
        let place = *places.next()?;
        Some((place, Encoded(self.sorted.get_by_id(place.1)?)))
    }

    pub fn lost_count(&self) -> u64 {
        self.totals.lost_keys.len() as u64
    }

    /// The keys of the chunks that are beyond repair, from a key on.
    pub fn lost_keys_from<'a>(&'a self, key: &str) -> impl Iterator<Item = &'a String> + use<'a> {
        self.totals
            .lost_keys
            .range::<str, _>((Included(key), Unbounded))
    }

    /// Applies a durable entry from the log of `segment`.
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

    /// Adds a chunk, in place of any that has its key.
    pub fn insert(&mut self, chunk: &Chunk) {
        let record = chunk.to_record();
        let encoded = record.encode_to_vec();
        let (id, old) = self.sorted.insert(&encoded);
        if let Some(old) = old {
            self.discount(id, &old);
        }
        self.totals.add(self.charges, id, &record, encoded.len());
        for reference in references(id, &record, encoded.len()) {
            self.usage.add(reference);
        }
        self.changes.set(record.key, Some(encoded));
    }

    pub fn remove(&mut self, key: &str) {
        if let Some((id, old)) = self.sorted.remove(key.as_bytes()) {
            self.discount(id, &old);
            self.changes.set(key.into(), None);
        }
    }

    fn discount(&mut self, id: ChunkId, encoded: &[u8]) {
        let record = decode(encoded);
        self.totals.counts.note(Some(record.length), None);
        self.totals.used_bytes -= self.charges.of_record(&record, encoded.len());
        self.totals.lost_keys.remove(&record.key);
        self.totals.fragmented.remove(&(record.modified_micros, id));
        for reference in references(id, &record, encoded.len()) {
            self.usage.remove(reference);
        }
    }

    /// Records whether a chunk is beyond repair, unless `judged` says nothing about the present
    /// version. Returns whether that changed the chunk.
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

    /// Starts to count the references to a segment.
    pub fn add_segment(&mut self, id: SegmentId) {
        self.usage.add_segment(id);
    }

    /// Forgets a segment that no chunk refers to.
    pub fn remove_segment(&mut self, id: SegmentId) {
        self.usage.remove_segment(id);
    }

    /// What cleaning a segment would write.
    pub fn live_bytes_in(&self, id: SegmentId) -> u64 {
        self.usage.get(id).map_or(0, |usage| usage.live_bytes)
    }

    pub fn has_lost_chunks_in(&self, id: SegmentId) -> bool {
        self.usage
            .get(id)
            .is_some_and(|usage| usage.lost_chunks > 0)
    }

    pub fn has_chunks_not_lost_in(&self, id: SegmentId) -> bool {
        self.usage
            .get(id)
            .is_some_and(|usage| usage.chunks.len() > usage.lost_chunks as usize)
    }

    /// The segments that no chunk refers to.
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
            .is_some_and(|usage| usage.live_bytes == 0)
    }

    pub fn unreferenced_count(&self) -> u64 {
        self.usage.unreferenced_count()
    }

    /// The segments that copying could free, with their live bytes, emptiest first.
    pub fn emptiest(&self) -> impl Iterator<Item = (SegmentId, u64)> {
        self.usage.emptiest(1)
    }

    /// A segment whose live bytes have changed since this last gave it, and those bytes.
    pub fn take_resized(&mut self) -> Option<(SegmentId, u64)> {
        self.usage.take_resized()
    }

    /// The next few chunks that refer to a segment, in the order of their ids. Empty at the end.
    pub fn chunks_in(&self, segment: SegmentId, after: Option<ChunkId>) -> Vec<(ChunkId, Chunk)> {
        let range = (after.map_or(Unbounded, Excluded), Unbounded);
        let ids = self
            .usage
            .get(segment)
            .into_iter()
            .flat_map(|usage| usage.chunks.range(range));
        self.decode_some(ids.copied())
            .filter_map(|(id, chunk)| Some((id, chunk?)))
            .collect()
    }

    /// The chunks that have the first few of `ids` now. At least one id is looked up.
    pub fn decode_some(
        &self,
        ids: impl Iterator<Item = ChunkId>,
    ) -> impl Iterator<Item = (ChunkId, Option<Chunk>)> {
        ids.scan(0, |bytes, id| {
            let record = (*bytes < DECODED_BYTES_MAX).then(|| self.sorted.get_by_id(id))?;
            *bytes += record.map_or(64, <[u8]>::len);
            Some((id, record.map(|record| decode(record).into())))
        })
    }

    pub fn changed_memory_bytes(&self) -> u64 {
        self.changes.memory_bytes()
    }

    pub fn take_changes(&mut self) -> ChunkChanges {
        std::mem::take(&mut self.changes)
    }

    /// Appends the chunks from the key `from` on to a checkpoint's base, until `out` has
    /// `bytes_max`. Returns the key to go on with, or `None` at the end.
    pub fn write_base(&self, from: &[u8], bytes_max: usize, out: &mut Vec<u8>) -> Option<Vec<u8>> {
        for (_, record) in self.sorted.records_from(from) {
            if out.len() >= bytes_max {
                return Some(key_of(record).into());
            }
            Keyed::InBase.write(record, out);
        }
        None
    }

    /// The segments whose references are counted.
    pub fn segments(&self) -> impl Iterator<Item = SegmentId> {
        self.usage.segments()
    }

    /// Counts everything again from the records, and panics if a running total differs.
    pub fn assert_invariants(&self) {
        let mut usage = Usage::default();
        let mut totals = Totals::default();
        self.segments().for_each(|id| usage.add_segment(id));
        let mut chunks = 0;
        let mut bytes = 0;
        let mut last_key = None;
        for (id, encoded) in self.sorted.records_from(b"") {
            assert!(
                last_key.replace(key_of(encoded)) < Some(key_of(encoded)),
                "keys are out of order"
            );
            assert_eq!(self.sorted.get_by_id(id), Some(encoded));
            let record = decode(encoded);
            totals.add(self.charges, id, &record, encoded.len());
            references(id, &record, encoded.len())
                .into_iter()
                .for_each(|reference| usage.add(reference));
            chunks += 1;
            bytes += encoded.len() as u64;
        }
        assert_eq!(
            (self.sorted.chunks(), self.sorted.record_bytes()),
            (chunks, bytes)
        );
        assert_eq!(self.totals, totals);
        self.usage.assert_equal(&usage);
    }
}
