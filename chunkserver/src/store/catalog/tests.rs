//! The catalog against a sorted map, and against what loads from its own records.

use std::collections::{BTreeMap, BTreeSet};

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;

use super::{Catalog, CatalogLoader, Charges};
use crate::format::{Keyed, Record, RecordReader};
use crate::store::chunk::{Change, Chunk, Entry, Extent};
use crate::store::ids::{EntryNumber, SegmentId};

const SEGMENTS: u64 = 20;

fn segments() -> Vec<SegmentId> {
    (1..=SEGMENTS).map(SegmentId).collect()
}

fn empty_catalog() -> Catalog {
    let mut catalog = Catalog::new(Charges::new(6, 2));
    segments()
        .into_iter()
        .for_each(|id| catalog.add_segment(id));
    catalog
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

fn keys_in(catalog: &Catalog, segment: SegmentId) -> BTreeSet<String> {
    let (mut keys, mut after) = (BTreeSet::new(), None);
    while let chunks = catalog.chunks_in(segment, after)
        && let Some(&(last, _)) = chunks.last()
    {
        after = Some(last);
        keys.extend(chunks.into_iter().map(|(_, chunk)| chunk.key));
    }
    keys
}

/// A catalog and a plain map that get the same random changes.
struct Twins {
    catalog: Catalog,
    model: BTreeMap<String, Chunk>,
    rng: Xoshiro256PlusPlus,
}

impl Twins {
    fn new(seed: u64) -> Self {
        Self {
            catalog: empty_catalog(),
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
                self.catalog.insert(&chunk);
                self.model.insert(key.clone(), chunk);
            } else {
                self.catalog.remove(&key);
                self.model.remove(&key);
            }
            assert_eq!(
                self.catalog
                    .chunks_from(&key)
                    .map(|chunk| chunk.decode())
                    .next()
                    .as_ref(),
                self.model.range(key..).map(|(_, chunk)| chunk).next()
            );
        }
    }

    fn assert_holds_the_model(&self, catalog: &Catalog) {
        catalog.assert_invariants();
        assert!(
            catalog
                .chunks_from("")
                .map(|chunk| chunk.decode())
                .eq(self.model.values().cloned())
        );
        for id in segments() {
            let expected = self.model.values().filter(|chunk| chunk.refers_to(id));
            assert_eq!(
                keys_in(catalog, id),
                expected.map(|chunk| chunk.key.clone()).collect()
            );
        }
    }

    fn write_increment(&mut self, stream: &mut Vec<u8>) {
        self.catalog
            .take_changes()
            .records()
            .for_each(|(kind, record)| kind.write(record, stream));
    }

    /// Writes up to `slices` of a base, with changes and increments between them.
    fn write_base(&mut self, stream: &mut Vec<u8>, slices: usize) {
        let mut next = Some(Vec::new());
        for _ in 0..slices {
            let Some(from) = next else { return };
            next = self.catalog.write_base(&from, stream.len() + 9000, stream);
            self.change(20, 0.6);
            if self.rng.random() {
                self.write_increment(stream);
            }
        }
    }
}

async fn load(stream: &[u8]) -> Option<Catalog> {
    let (mut reader, mut loader) = (RecordReader::default(), CatalogLoader::default());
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
        twins.assert_holds_the_model(&twins.catalog);
    }
}

#[tokio::test]
async fn a_base_that_was_copied_among_changes_loads_as_the_state_at_the_last_increment() {
    for seed in 0..4 {
        let (mut twins, mut stream) = (Twins::new(seed), Vec::new());
        twins.change(2000, 0.8);
        twins.catalog.take_changes();
        twins.write_base(&mut stream, usize::MAX);
        // A crash can leave a second base that is unfinished, or that no root has taken up yet.
        twins.write_base(&mut stream, [0, 3, 10, usize::MAX][seed as usize]);
        twins.write_increment(&mut stream);
        twins.catalog = load(&stream).await.unwrap();
        twins.assert_holds_the_model(&twins.catalog);
        twins.change(500, 0.5);
        twins.assert_holds_the_model(&twins.catalog);
    }
}

#[tokio::test]
async fn a_malformed_chunk_refuses_the_load() {
    let mut catalog = empty_catalog();
    let mut broken = chunk("key", 1, &[1], 1);
    broken.extents[0].shard_blocks = 0;
    catalog.insert(&broken);
    let (mut base, mut increment) = (Vec::new(), Vec::new());
    catalog.write_base(b"", usize::MAX, &mut base);
    Keyed::Changed.write(b"no key", &mut increment);
    assert!(load(&base).await.is_none() && load(&increment).await.is_none());
}

#[test]
fn an_increment_holds_only_the_last_change_of_each_changed_key() {
    let mut catalog = empty_catalog();
    (0..100).for_each(|key| catalog.insert(&chunk(&key.to_string(), 1, &[1], 1)));
    catalog.take_changes();
    (2..50).for_each(|version| catalog.insert(&chunk("7", version, &[2], 2)));
    catalog.apply(&Entry::new(Change::Delete("8".into())), SegmentId(2));
    let kinds: Vec<_> = catalog
        .take_changes()
        .records()
        .map(|(kind, _)| kind)
        .collect();
    assert_eq!(kinds, [Keyed::Changed, Keyed::Removed]);
    assert_eq!(catalog.changed_memory_bytes(), 0);
}

#[test]
fn segments_are_offered_emptiest_first_and_never_with_a_lost_chunk() {
    let mut catalog = empty_catalog();
    catalog.insert(&chunk("a", 1, &[1, 1, 1], 1));
    catalog.insert(&chunk("b", 2, &[2], 3));
    let order = |catalog: &Catalog| catalog.emptiest().map(|(id, _)| id.0).collect::<Vec<_>>();
    assert_eq!(order(&catalog), [3, 2, 1]);
    assert_eq!(catalog.unreferenced_count(), SEGMENTS - 3);

    assert!(
        !catalog.set_lost(&chunk("b", 1, &[2], 3), true),
        "that was about another version"
    );
    assert!(catalog.set_lost(&chunk("b", 2, &[2], 3), true));
    assert_eq!(order(&catalog), [1]);
    catalog.remove("b");
    assert!(catalog.unreferenced().map(|id| id.0).eq(2..=SEGMENTS));
    catalog.assert_invariants();
}

#[test]
#[should_panic(expected = "freed while chunks refer to it")]
fn a_segment_that_only_states_a_chunk_cannot_be_freed() {
    let mut catalog = empty_catalog();
    catalog.insert(&chunk("empty", 1, &[], 5));
    catalog.remove_segment(SegmentId(5));
}

#[test]
fn a_segment_is_not_charged_for_the_extents_that_lie_in_others() {
    let live_bytes_in_first = |segments: &[u64]| {
        let mut catalog = Catalog::new(Charges::new(6, 2));
        (1..=2).for_each(|id| catalog.add_segment(SegmentId(id)));
        catalog.insert(&chunk("key", 1, segments, 2));
        catalog.live_bytes_in(SegmentId(1))
    };
    let scattered = [&[1][..], &[2; 1000]].concat();
    assert!(live_bytes_in_first(&scattered) < live_bytes_in_first(&[1, 2]) + 10);
}
