//! The index against a sorted map, and against what loads from its own records.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::{Charges, ChunkIndex, Encoded, Fetched, IndexLoader};
use crate::format::{ChunkRecord, Item, Keyed, Record, RecordReader, Slot};
use crate::store::chunk::{Chunk, Extent};
use crate::store::ids::{EntryNumber, SegmentId};

/// Segments are numbered after the groups that are none.
const FIRST: u64 = 100;
const SEGMENTS: u64 = 20;

fn segment(number: u64) -> SegmentId {
    SegmentId(FIRST + number)
}

fn segments() -> Vec<(SegmentId, usize)> {
    (1..=SEGMENTS).map(|number| (segment(number), 8)).collect()
}

fn empty_index() -> ChunkIndex {
    let mut index = ChunkIndex::new(Charges::new(6, 2));
    segments()
        .into_iter()
        .for_each(|(id, width)| index.add_segment(id, width));
    index
}

/// A chunk with 1,000 bytes in each of `segments`, stated in the log of `noted_in`.
fn chunk(key: &str, version: u64, segments: &[u64], noted_in: u64) -> Chunk {
    let extent = |(&number, index): (_, u64)| Extent {
        at: 1000 * index,
        length: 1000,
        segment: segment(number),
        shard_blocks: 1,
        ..Extent::default()
    };
    Chunk {
        key: key.into(),
        version: EntryNumber(version),
        length: 1000 * segments.len() as u64,
        extents: segments.iter().zip(0..).map(extent).collect(),
        noted_in: Some(segment(noted_in)),
        ..Chunk::default()
    }
}

fn insert(index: &mut ChunkIndex, chunk: &Chunk) {
    let _pin = index.pin(&chunk.key);
    index.insert(chunk);
}

fn remove(index: &mut ChunkIndex, key: &str) {
    let _pin = index.pin(key);
    index.remove(key);
}

/// The chunks of a group from a key on, in an index without runs.
fn listed(index: &ChunkIndex, slot: Slot, key: &str, count: usize) -> Vec<Chunk> {
    let fetched = Fetched::default();
    let listed = index.listed((slot, Encoded::of_key(key)), None, &fetched);
    listed
        .take(count)
        .map(|listed| listed.ok().unwrap().1.decode())
        .collect()
}

fn keys_in(index: &ChunkIndex, segment: SegmentId) -> BTreeSet<String> {
    let chunks = listed(index, Slot::first_of(segment.0), "", usize::MAX);
    chunks.into_iter().map(|chunk| chunk.key).collect()
}

/// An index and a plain map that get the same random changes.
struct Twins {
    index: ChunkIndex,
    model: BTreeMap<String, Chunk>,
    rng: Xoshiro256PlusPlus,
}

impl Twins {
    fn new(seed: u64) -> Self {
        Self {
            index: empty_index(),
            model: BTreeMap::new(),
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
        }
    }

    fn change(&mut self, times: usize, insert_share: f64) {
        for _ in 0..times {
            let width = [1, 300][self.rng.random_range(0..2)];
            let key = format!("{:0width$}", self.rng.random_range(0..900));
            if self.rng.random_bool(insert_share) {
                let places = [(); 4].map(|()| self.rng.random_range(1..=SEGMENTS));
                let chunk = chunk(
                    &key,
                    self.rng.random_range(1..u64::MAX),
                    &places[..self.rng.random_range(0..3)],
                    places[3],
                );
                insert(&mut self.index, &chunk);
                self.model.insert(key.clone(), chunk);
            } else {
                remove(&mut self.index, &key);
                self.model.remove(&key);
            }
            let expected = self
                .model
                .range(key.clone()..)
                .map(|(_, chunk)| chunk)
                .next();
            assert_eq!(listed(&self.index, Slot::ALL, &key, 1).first(), expected);
        }
    }

    fn assert_holds_the_model(&self, index: &ChunkIndex) {
        index.assert_invariants();
        assert!(
            listed(index, Slot::ALL, "", usize::MAX)
                .iter()
                .eq(self.model.values())
        );
        for (id, _) in segments() {
            let expected = self.model.values().filter(|chunk| chunk.refers_to(id));
            assert_eq!(
                keys_in(index, id),
                expected.map(|chunk| chunk.key.clone()).collect()
            );
        }
    }

    fn write_increment(&mut self, stream: &mut Vec<u8>) {
        self.index.take_changes().write(stream);
    }

    /// Writes up to `slices` of a base, with changes and increments between them.
    fn write_base(&mut self, stream: &mut Vec<u8>, slices: usize) {
        (segments().into_iter())
            .for_each(|(id, _)| Item::Usage(self.index.usage_of(id)).write(stream));
        let mut next = Some(Vec::new());
        for _ in 0..slices {
            let Some(from) = next else { return };
            next = self.index.write_base(&from, stream.len() + 9000, stream);
            self.change(20, 0.6);
            if self.rng.random() {
                self.write_increment(stream);
            }
        }
    }
}

fn load(stream: &[u8], chunks: usize) -> Option<ChunkIndex> {
    let mut reader = RecordReader::default();
    let mut loader = IndexLoader::default();
    reader.feed(stream);
    while let Some(record) = reader.next().unwrap() {
        match record {
            Record::Keyed(kind, bytes) => loader.add(kind, bytes)?,
            Record::Item(Item::Totals(totals)) => loader.totals = Some(totals),
            Record::Item(Item::Usage(usage)) => {
                loader.usage.insert(SegmentId(usage.segment), usage);
            }
            Record::Item(Item::Bucket(bucket)) => {
                loader.buckets.insert(bucket.name, bucket.counts);
            }
            _ => {}
        }
    }
    loader.finish(Charges::new(6, 2), segments(), chunks as u64)
}

#[test]
fn chunks_are_found_by_key_and_by_segment_while_the_index_grows_and_shrinks() {
    let mut twins = Twins::new(1);
    for insert_share in [0.9, 0.5, 0.1, 0.0, 0.0, 0.7] {
        twins.change(3000, insert_share);
        twins.assert_holds_the_model(&twins.index);
        if insert_share == 0.5 {
            twins.index.freeze();
        }
    }
}

#[test]
fn a_base_that_was_copied_among_changes_loads_as_the_state_at_the_last_increment() {
    for seed in 0..4 {
        let mut twins = Twins::new(seed);
        let mut stream = Vec::new();
        twins.change(2000, 0.8);
        twins.index.take_changes();
        if seed % 2 == 1 {
            twins.index.freeze();
        }
        twins.write_base(&mut stream, usize::MAX);
        // A crash can leave a second base that is unfinished, or that no root has taken up yet.
        twins.write_base(&mut stream, [0, 3, 10, usize::MAX][seed as usize]);
        twins.write_increment(&mut stream);
        twins.index = load(&stream, twins.model.len()).unwrap();
        twins.assert_holds_the_model(&twins.index);
        twins.change(500, 0.5);
        twins.assert_holds_the_model(&twins.index);
    }
}

#[test]
fn the_sums_of_buckets_load_from_a_base_from_increments_and_from_an_earlier_format() {
    let mut index = empty_index();
    let key = |bucket| format!("\u{1}o/{bucket}/key");
    for bucket in ["kept", "emptied", "grown"] {
        insert(&mut index, &chunk(&key(bucket), 1, &[1], 1));
    }
    index.take_changes();
    let mut stream = Vec::new();
    index.write_base(b"", usize::MAX, &mut stream);
    remove(&mut index, &key("emptied"));
    insert(&mut index, &chunk(&key("grown"), 2, &[1, 1], 1));
    index.take_changes().write(&mut stream);
    let buckets = &index.totals().buckets;
    assert!(buckets.iter().map(|(name, _)| name).eq(["grown", "kept"]));
    assert_eq!(load(&stream, 2).unwrap().totals().buckets, *buckets);

    // An earlier format has only the chunks. The first increment then has to record all sums.
    let mut stream = Vec::new();
    for record in index.recent_chunks() {
        Keyed::InBase.write(record.bytes(), &mut stream);
    }
    let mut upgraded = load(&stream, 2).unwrap();
    assert_eq!(upgraded.totals().buckets, *buckets);
    upgraded.take_changes().write(&mut stream);
    assert_eq!(load(&stream, 2).unwrap().totals().buckets, *buckets);
}

#[test]
fn a_malformed_chunk_refuses_the_load() {
    let mut index = empty_index();
    let mut broken = chunk("key", 1, &[1], 1);
    broken.extents[0].shard_blocks = 0;
    insert(&mut index, &broken);
    let mut base = Vec::new();
    let mut increment = Vec::new();
    index.write_base(b"", usize::MAX, &mut base);
    Keyed::Changed.write(b"no key", &mut increment);
    assert!(load(&base, 1).is_none() && load(&increment, 1).is_none());
}

#[test]
fn an_increment_holds_only_the_last_change_of_each_changed_key() {
    let mut index = empty_index();
    (0..100).for_each(|key| insert(&mut index, &chunk(&key.to_string(), 1, &[1], 1)));
    index.take_changes();
    (2..50).for_each(|version| insert(&mut index, &chunk("7", version, &[2], 2)));
    remove(&mut index, "8");
    let mut increment = Vec::new();
    index.take_changes().write(&mut increment);
    let mut reader = RecordReader::default();
    reader.feed(&increment);
    let mut versions = Vec::new();
    while let Some(record) = reader.next().unwrap() {
        if let Record::Keyed(_, bytes) = record {
            versions.push(ChunkRecord::decode(bytes).unwrap().version);
        }
    }
    assert_eq!(versions, [49, 0]);
    assert_eq!(index.changed_memory_bytes(), 0);
}

#[test]
fn segments_are_offered_emptiest_first_and_never_with_a_lost_chunk() {
    let mut index = empty_index();
    insert(&mut index, &chunk("a", 1, &[1, 1, 1], 1));
    insert(&mut index, &chunk("b", 2, &[2], 3));
    let order = |index: &ChunkIndex| {
        index
            .emptiest()
            .map(|(id, _)| id.0 - FIRST)
            .collect::<Vec<_>>()
    };
    assert_eq!(order(&index), [3, 2, 1]);
    assert_eq!(index.unreferenced_count(), SEGMENTS - 3);

    let _pin = index.pin("b");
    assert!(
        !index.set_lost(&chunk("b", 1, &[2], 3), true),
        "that was about another version"
    );
    assert!(index.set_lost(&chunk("b", 2, &[2], 3), true));
    assert_eq!(order(&index), [1]);
    remove(&mut index, "b");
    assert!(index.unreferenced().map(|id| id.0 - FIRST).eq(2..=SEGMENTS));
    index.assert_invariants();
}

#[test]
#[should_panic(expected = "freed while it is in use")]
fn a_segment_that_only_states_a_chunk_cannot_be_freed() {
    let mut index = empty_index();
    insert(&mut index, &chunk("empty", 1, &[], 5));
    index.remove_segment(segment(5));
}

#[test]
fn a_segment_is_not_charged_for_the_extents_that_lie_in_others() {
    let live_bytes_in_first = |segments: &[u64]| {
        let mut index = ChunkIndex::new(Charges::new(6, 2));
        (1..=2).for_each(|id| index.add_segment(segment(id), 8));
        insert(&mut index, &chunk("key", 1, segments, 2));
        index.live_bytes_in(segment(1))
    };
    let scattered = [&[1][..], &[2; 1000]].concat();
    assert!(live_bytes_in_first(&scattered) < live_bytes_in_first(&[1, 2]) + 10);
}
