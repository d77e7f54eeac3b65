//! The index against a sorted map, and against what loads from its own records.

use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::{Charges, ChunkIndex, IndexLoader};
use crate::format::{Keyed, Record, RecordReader};
use crate::store::chunk::{Change, Chunk, Entry, Extent};
use crate::store::ids::{EntryNumber, SegmentId};

const SEGMENTS: u64 = 20;

fn segments() -> Vec<SegmentId> {
    (1..=SEGMENTS).map(SegmentId).collect()
}

fn empty_index() -> ChunkIndex {
    let mut index = ChunkIndex::new(Charges::new(6, 2));
    segments().into_iter().for_each(|id| index.add_segment(id));
    index
}

/// A chunk with 1,000 bytes in each of `segments`, stated in the log of `noted_in`.
fn chunk(key: &str, version: u64, segments: &[u64], noted_in: u64) -> Chunk {
    let extent = |(&segment, index): (_, u64)| Extent {
        at: 1000 * index,
        length: 1000,
        segment: SegmentId(segment),
        shard_blocks: 1,
        ..Extent::default()
    };
    Chunk {
        key: key.into(),
        version: EntryNumber(version),
        length: 1000 * segments.len() as u64,
        extents: segments.iter().zip(0..).map(extent).collect(),
        noted_in: Some(SegmentId(noted_in)),
        ..Chunk::default()
    }
}

fn keys_in(index: &ChunkIndex, segment: SegmentId) -> BTreeSet<String> {
    let mut keys = BTreeSet::new();
    let mut after = None;
    while let chunks = index.chunks_in(segment, after)
        && let Some(&(last, _)) = chunks.last()
    {
        after = Some(last);
        keys.extend(chunks.into_iter().map(|(_, chunk)| chunk.key));
    }
    keys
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
                    self.rng.random(),
                    &places[..self.rng.random_range(0..3)],
                    places[3],
                );
                self.index.insert(&chunk);
                self.model.insert(key.clone(), chunk);
            } else {
                self.index.remove(&key);
                self.model.remove(&key);
            }
            assert_eq!(
                self.index
                    .chunks_from(&key)
                    .map(|chunk| chunk.decode())
                    .next()
                    .as_ref(),
                self.model.range(key..).map(|(_, chunk)| chunk).next()
            );
        }
    }

    fn assert_holds_the_model(&self, index: &ChunkIndex) {
        index.assert_invariants();
        assert!(
            index
                .chunks_from("")
                .map(|chunk| chunk.decode())
                .eq(self.model.values().cloned())
        );
        for id in segments() {
            let expected = self.model.values().filter(|chunk| chunk.refers_to(id));
            assert_eq!(
                keys_in(index, id),
                expected.map(|chunk| chunk.key.clone()).collect()
            );
        }
    }

    fn write_increment(&mut self, stream: &mut Vec<u8>) {
        self.index
            .take_changes()
            .records()
            .for_each(|(kind, record)| kind.write(record, stream));
    }

    /// Writes up to `slices` of a base, with changes and increments between them.
    fn write_base(&mut self, stream: &mut Vec<u8>, slices: usize) {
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

async fn load(stream: &[u8]) -> Option<ChunkIndex> {
    let mut reader = RecordReader::default();
    let mut loader = IndexLoader::default();
    reader.feed(stream);
    while let Some(Record::Keyed(kind, bytes)) = reader.next().unwrap() {
        loader.add(kind, bytes)?;
    }
    loader.finish(Charges::new(6, 2), segments()).await
}

#[test]
fn chunks_are_found_by_key_and_by_segment_while_the_index_grows_and_shrinks() {
    let mut twins = Twins::new(1);
    for insert_share in [0.9, 0.5, 0.1, 0.0, 0.0, 0.7] {
        twins.change(3000, insert_share);
        twins.assert_holds_the_model(&twins.index);
    }
}

#[tokio::test]
async fn a_base_that_was_copied_among_changes_loads_as_the_state_at_the_last_increment() {
    for seed in 0..4 {
        let mut twins = Twins::new(seed);
        let mut stream = Vec::new();
        twins.change(2000, 0.8);
        twins.index.take_changes();
        twins.write_base(&mut stream, usize::MAX);
        // A crash can leave a second base that is unfinished, or that no root has taken up yet.
        twins.write_base(&mut stream, [0, 3, 10, usize::MAX][seed as usize]);
        twins.write_increment(&mut stream);
        twins.index = load(&stream).await.unwrap();
        twins.assert_holds_the_model(&twins.index);
        twins.change(500, 0.5);
        twins.assert_holds_the_model(&twins.index);
    }
}

#[tokio::test]
async fn a_malformed_chunk_refuses_the_load() {
    let mut index = empty_index();
    let mut broken = chunk("key", 1, &[1], 1);
    broken.extents[0].shard_blocks = 0;
    index.insert(&broken);
    let mut base = Vec::new();
    let mut increment = Vec::new();
    index.write_base(b"", usize::MAX, &mut base);
    Keyed::Changed.write(b"no key", &mut increment);
    assert!(load(&base).await.is_none() && load(&increment).await.is_none());
}

#[test]
fn an_increment_holds_only_the_last_change_of_each_changed_key() {
    let mut index = empty_index();
    (0..100).for_each(|key| index.insert(&chunk(&key.to_string(), 1, &[1], 1)));
    index.take_changes();
    (2..50).for_each(|version| index.insert(&chunk("7", version, &[2], 2)));
    index.apply(&Entry::new(Change::Delete("8".into())), SegmentId(2));
    let kinds: Vec<_> = index
        .take_changes()
        .records()
        .map(|(kind, _)| kind)
        .collect();
    assert_eq!(kinds, [Keyed::Changed, Keyed::Removed]);
    assert_eq!(index.changed_memory_bytes(), 0);
}

#[test]
fn segments_are_offered_emptiest_first_and_never_with_a_lost_chunk() {
    let mut index = empty_index();
    index.insert(&chunk("a", 1, &[1, 1, 1], 1));
    index.insert(&chunk("b", 2, &[2], 3));
    let order = |index: &ChunkIndex| index.emptiest().map(|(id, _)| id.0).collect::<Vec<_>>();
    assert_eq!(order(&index), [3, 2, 1]);
    assert_eq!(index.unreferenced_count(), SEGMENTS - 3);

    assert!(
        !index.set_lost(&chunk("b", 1, &[2], 3), true),
        "that was about another version"
    );
    assert!(index.set_lost(&chunk("b", 2, &[2], 3), true));
    assert_eq!(order(&index), [1]);
    index.remove("b");
    assert!(index.unreferenced().map(|id| id.0).eq(2..=SEGMENTS));
    index.assert_invariants();
}

#[test]
#[should_panic(expected = "freed while chunks refer to it")]
fn a_segment_that_only_states_a_chunk_cannot_be_freed() {
    let mut index = empty_index();
    index.insert(&chunk("empty", 1, &[], 5));
    index.remove_segment(SegmentId(5));
}

#[test]
fn a_segment_is_not_charged_for_the_extents_that_lie_in_others() {
    let live_bytes_in_first = |segments: &[u64]| {
        let mut index = ChunkIndex::new(Charges::new(6, 2));
        (1..=2).for_each(|id| index.add_segment(SegmentId(id)));
        index.insert(&chunk("key", 1, segments, 2));
        index.live_bytes_in(SegmentId(1))
    };
    let scattered = [&[1][..], &[2; 1000]].concat();
    assert!(live_bytes_in_first(&scattered) < live_bytes_in_first(&[1, 2]) + 10);
}
