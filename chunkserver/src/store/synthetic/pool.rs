//! Adding what was never written, and looking into the index.

use std::sync::Arc;

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use zone_alloc::ZoneAddress;

use super::drives::AgedRack;
use crate::device::BLOCK_BYTES;
use crate::device::sim::SimRack;
use crate::store::chunk::{Chunk, Extent};
use crate::store::engine::Engine;
use crate::store::errors::invalid;
use crate::store::handle::Store;
use crate::store::ids::{EntryNumber, SegmentId};
use crate::store::index::BlockKind;
use crate::store::options::StoreOptions;
use crate::store::pages::{GroupReader, make_room, pin_keys};
use crate::store::segments::{Layout, Segment};
use crate::store::shared::Shared;
use crate::store::tasks::clean_segment;
use crate::{Attributes, Lifetime, Result};

/// Made-up numbers are as large as those of a pool's first epoch, and no real one is as small.
const FIRST_NUMBER: u64 = 1 << 39;

/// A chunk whose bytes cannot be read.
pub struct SyntheticChunk {
    pub key: String,
    pub attributes: Attributes,
    pub length: u64,
    /// Made-up segments are numbered from 0, in the order in which chunks first name them.
    pub segment: u64,
    /// The bytes of the segment that it keeps alive.
    pub extent: std::ops::Range<u64>,
}

/// What the index takes, in bytes.
pub struct IndexMemory {
    /// The recent changes.
    pub tables: u64,
    /// The list of runs, and their directories and filters.
    pub directories: u64,
    /// The rest of the cache.
    pub pages: u64,
}

pub struct SyntheticPool {
    pub store: Store,
    drives: AgedRack,
    zone_bytes: u64,
    /// By drive, the lowest zone that a made-up segment has taken.
    lowest_zones: Vec<u32>,
    segments: u64,
    versions: u64,
    rng: Xoshiro256PlusPlus,
}

impl SyntheticPool {
    /// Opens an empty pool of equal drives. Real segments lie below the zone `real_zones`, and
    /// made-up ones from the last of the `zones` down.
    pub async fn open(
        rack: SimRack,
        zones: u32,
        real_zones: u32,
        options: StoreOptions,
    ) -> Result<Self> {
        let lowest_zones = vec![zones; rack.drives().len()];
        let drives = AgedRack {
            rack,
            first_full_zone: real_zones,
        };
        // A scrub would find that the made-up segments hold nothing.
        let store = Store::open(drives.clone(), options.scrub_interval(None)).await?;
        Ok(Self {
            zone_bytes: store.shared().look(|engine| engine.drives().zone_bytes()),
            store,
            drives,
            lowest_zones,
            segments: 0,
            versions: 0,
            rng: Xoshiro256PlusPlus::seed_from_u64(1),
        })
    }

    /// Opens the pool again, after its store was closed or has lost its power. Returns that store.
    pub async fn reopen(&mut self, options: StoreOptions) -> Result<Store> {
        self.shared().tasks.end().await;
        let store = Store::open(self.drives.clone(), options.scrub_interval(None)).await?;
        Ok(std::mem::replace(&mut self.store, store))
    }

    fn shared(&self) -> &Arc<Shared> {
        self.store.shared()
    }

    pub fn rack(&self) -> &SimRack {
        &self.drives.rack
    }

    /// How many made-up segments there are.
    pub fn segments(&self) -> u64 {
        self.segments
    }

    /// The chunk bytes that a segment holds.
    pub fn segment_bytes(&self) -> u64 {
        self.shared()
            .look(|engine| engine.capacity().segment_bytes())
    }

    fn new_segment(&mut self) -> Result<Segment> {
        let config = self.shared().config.clone();
        let id = SegmentId(FIRST_NUMBER + self.segments);
        self.segments += 1;
        // Members are drawn from the drives that are not far ahead, so that all fill up together.
        let lowest = &mut self.lowest_zones;
        let highest = lowest.iter().copied().max().unwrap_or(0);
        let mut drives = Vec::from_iter(0..lowest.len());
        drives.sort_by_key(|&drive| (highest - lowest[drive]) / 16);
        let near = drives.partition_point(|&drive| highest - lowest[drive] < 16);
        let members = drives[..near.max(config.width())].sample(&mut self.rng, config.width());
        let members = Vec::from_iter(members.copied());
        if (members.iter()).any(|&drive| lowest[drive] <= self.drives.first_full_zone) {
            return Err(invalid(
                "the drives have too few zones for so many records; give them more, or larger ones",
            ));
        }
        let places = Vec::from_iter(members.into_iter().map(|drive| {
            lowest[drive] -= 1;
            Some(ZoneAddress {
                drive: drive as u32,
                zone: lowest[drive],
            })
        }));
        let layout = Layout::new(id, self.rng.random(), config.k(), &places);
        Ok(Segment::new(layout, Lifetime::Medium, self.zone_bytes))
    }

    fn complete(&mut self, chunk: SyntheticChunk) -> Chunk {
        let config = self.shared().config.clone();
        let segment = SegmentId(FIRST_NUMBER + chunk.segment);
        let shard_blocks = (config.shard_bytes() / BLOCK_BYTES) as u32;
        let stripe_bytes = config.stripe_bytes() as u64;
        let extent = Extent {
            length: chunk.extent.end - chunk.extent.start,
            segment,
            stripe_block: (chunk.extent.start / stripe_bytes) as u32 * (1 + shard_blocks),
            shard_blocks,
            rotation: self.rng.random_range(0..config.width() as u32),
            skip: chunk.extent.start % stripe_bytes,
            ..Extent::default()
        };
        self.versions += 1;
        Chunk {
            key: chunk.key,
            version: EntryNumber(FIRST_NUMBER + self.versions),
            length: chunk.length,
            crc32c: self.rng.random(),
            modified_micros: config.now_micros() + 200 * self.versions,
            attributes: chunk.attributes,
            extents: vec![extent],
            noted_in: Some(segment),
            ..Chunk::default()
        }
    }

    /// Puts chunks in the index as commits would, lookups included. It first lets the merges catch up.
    pub async fn add(&mut self, chunks: Vec<SyntheticChunk>) -> Result<()> {
        let shared = self.shared().clone();
        let mut segments = Vec::new();
        while chunks.iter().any(|chunk| chunk.segment >= self.segments) {
            segments.push(self.new_segment()?);
        }
        let chunks = Vec::from_iter(chunks.into_iter().map(|chunk| self.complete(chunk)));
        make_room(&shared).await?;
        self.settle().await;
        let keys = Vec::from_iter(chunks.iter().map(|chunk| chunk.key.as_str()));
        let _pins = pin_keys(&shared, &keys).await?;
        shared.step(|engine| {
            (segments.into_iter()).for_each(|segment| engine.add_found_segment(segment));
            engine.adopt_repairs(&chunks, &[]);
            engine.count_towards_checkpoint(chunks.iter().map(|chunk| chunk.length).sum());
        });
        Ok(())
    }

    /// Waits until no table, merge or checkpoint is being written, or is due.
    pub async fn settle(&self) {
        let is_busy = |engine: &Engine| {
            engine.can_write_table()
                || engine.index_is_at_work()
                || engine.checkpoints().is_pending()
        };
        self.shared().wait_for(|engine| !is_busy(engine)).await;
    }

    pub fn runs(&self) -> usize {
        self.shared().look(|engine| engine.index().runs().len())
    }

    pub fn memory(&self) -> IndexMemory {
        let shared = self.shared();
        let of_runs = shared.look(|engine| engine.index().runs().memory_bytes);
        IndexMemory {
            tables: shared.look(|engine| engine.index().memory_bytes()) - of_runs,
            directories: of_runs + shared.cache.bytes(BlockKind::Directory),
            pages: shared.cache.bytes(BlockKind::Page),
        }
    }

    /// The segment that a real chunk begins in.
    pub async fn segment_of(&self, key: &str) -> Result<Option<u64>> {
        let chunk = pin_keys(self.shared(), &[key]).await?[0].chunk();
        Ok(chunk.and_then(|chunk| Some(chunk.extents.first()?.segment.0)))
    }

    /// Reads the pages that list a segment's chunks. Returns how many chunks it has.
    pub async fn list_segment(&self, segment: u64) -> Result<u64> {
        let mut chunks = GroupReader::of_segment(self.shared(), SegmentId(segment));
        let mut count = 0;
        while chunks.next_pin().await?.is_some() {
            count += 1;
        }
        Ok(count)
    }

    /// Has the cleaner empty a real segment that is not open. Returns whether it did.
    pub async fn clean(&self, segment: u64) -> bool {
        clean_segment(self.shared(), SegmentId(segment)).await
    }
}
