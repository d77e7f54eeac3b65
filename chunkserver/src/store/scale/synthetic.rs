//! A real store whose tables also hold segments and chunks that were never written.

use rand::SeedableRng;
use rand::seq::IndexedRandom;
use rand_xoshiro::Xoshiro256PlusPlus;
use zone_alloc::ZoneAddress;

use super::drives::AgedRack;
use crate::Lifetime;
use crate::device::sim::{SimRack, SimSpec, Timing};
use crate::limits::SHARD_BYTES_MAX;
use crate::store::chunk::{Chunk, Extent};
use crate::store::handle::Store;
use crate::store::ids::{EntryNumber, SegmentId};
use crate::store::options::{FormatOptions, StoreOptions};
use crate::store::segments::{Layout, Segment};

/// Synthesised numbers are as large as those of a pool's first epoch, and no real one is as small.
const FIRST_NUMBER: u64 = 1 << 39;

#[derive(Clone, Copy)]
pub struct Geometry {
    pub zones: u32,
    /// Real segments lie below this zone, and synthesised ones from the last zone down.
    pub real_zones: u32,
    pub zone_bytes: u64,
    pub shard_bytes: usize,
}

impl Geometry {
    /// As many zones as a real drive has, and the default shards.
    pub fn real(zone_bytes: u64) -> Self {
        Self {
            zones: 111_760,
            real_zones: 300,
            zone_bytes,
            shard_bytes: SHARD_BYTES_MAX,
        }
    }

    pub fn options(self) -> StoreOptions {
        let options = StoreOptions::new().seed(1).shard_bytes(self.shard_bytes);
        // A scrub would find that the synthesised segments hold nothing.
        options.scrub_interval(None)
    }
}

pub struct Synthetic {
    pub drives: AgedRack,
    pub store: Store,
    /// Freeing these would leave `malloc` work that a restarted process does not have.
    pub crashed: Vec<Store>,
    pub geometry: Geometry,
    /// By drive, the lowest zone that a synthesised segment has taken.
    lowest_zones: Vec<u32>,
    segments: u64,
    chunks: u64,
    /// The segments that the chunks are spread over.
    chunk_segments: u64,
    changes: u64,
    rng: Xoshiro256PlusPlus,
}

/// Scatters numbers as a hash would.
fn scattered(number: u64) -> u64 {
    number.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

impl Synthetic {
    /// A 6+2 pool of modelled drives in which `chunks` with keys of 16 bytes fill `segments`.
    pub async fn new(drives: usize, geometry: Geometry, segments: u64, chunks: u64) -> Self {
        let rack = SimRack::new(1);
        for drive in 0..drives {
            rack.add(
                format!("{drive:03}"),
                SimSpec::new(geometry.zones, geometry.zone_bytes)
                    .timing(Timing::Epmr)
                    .deduplicate(true),
            );
        }
        Store::format(rack.clone(), FormatOptions::new().seed(1))
            .await
            .unwrap();
        let rack = AgedRack {
            rack,
            first_full_zone: geometry.real_zones,
        };
        let mut pool = Self {
            store: Store::open(rack.clone(), geometry.options()).await.unwrap(),
            drives: rack,
            crashed: Vec::new(),
            geometry,
            lowest_zones: vec![geometry.zones; drives],
            segments: 0,
            chunks,
            chunk_segments: segments,
            changes: 0,
            rng: Xoshiro256PlusPlus::seed_from_u64(1),
        };
        (0..segments).for_each(|_| _ = pool.add_segment());
        (0..chunks).for_each(|number| pool.put(number));
        pool.write_base().await;
        pool
    }

    pub fn chunks(&self) -> u64 {
        self.chunks
    }

    fn add_segment(&mut self) -> SegmentId {
        let id = SegmentId(FIRST_NUMBER + self.segments);
        self.segments += 1;
        // Members are drawn from the drives that are not far ahead, so that all fill up together.
        let highest = *self.lowest_zones.iter().max().unwrap();
        let mut drives: Vec<usize> = (0..self.lowest_zones.len()).collect();
        drives.sort_by_key(|&drive| (highest - self.lowest_zones[drive]) / 16);
        let near = drives
            .partition_point(|&drive| highest - self.lowest_zones[drive] < 16)
            .max(8);
        let places = drives[..near].sample(&mut self.rng, 8).map(|&drive| {
            self.lowest_zones[drive] -= 1;
            assert!(self.lowest_zones[drive] >= self.geometry.real_zones);
            Some(ZoneAddress {
                drive: drive as u32,
                zone: self.lowest_zones[drive],
            })
        });
        let layout = Layout::new(id, scattered(id.0), 6, &places.collect::<Vec<_>>());
        let segment = Segment::new(layout, Lifetime::Medium, self.geometry.zone_bytes);
        self.store
            .shared()
            .quiet_step(|engine| engine.add_found_segment(segment));
        id
    }

    /// Adds a chunk whose extent takes `bytes` of a segment. The chunk itself is short, so that it
    /// leaves the capacity to real ones.
    fn add_chunk(&mut self, key: String, segment: SegmentId, bytes: u64) {
        self.changes += 1;
        let extent = Extent {
            length: bytes,
            segment,
            stripe_block: 20_000,
            shard_blocks: 256,
            rotation: 2,
            ..Extent::default()
        };
        let chunk = Chunk {
            key,
            version: EntryNumber(FIRST_NUMBER + self.changes),
            length: 20_000,
            crc32c: 1,
            modified_micros: self.store.shared().config.now_micros(),
            extents: vec![extent],
            noted_in: Some(segment),
            ..Chunk::default()
        };
        self.store
            .shared()
            .quiet_step(|engine| engine.add_found_chunk(&chunk));
    }

    /// Puts a new version of a synthesised chunk. Its segment stays wholly live.
    fn put(&mut self, number: u64) {
        let segment = SegmentId(FIRST_NUMBER + number % self.chunk_segments);
        let bytes = 6 * self.geometry.zone_bytes / (self.chunks / self.chunk_segments);
        self.add_chunk(format!("{:016x}", scattered(number)), segment, bytes);
    }

    /// Overwrites synthesised chunks, all different ones as long as there are more.
    pub fn overwrite(&mut self, count: u64) {
        (0..count).for_each(|_| self.put(self.changes % self.chunks));
    }

    /// Fills free zones with live segments until clients can open only `segments` more.
    pub fn leave_free(&mut self, segments: u64) {
        let shared = self.store.shared().clone();
        while shared.look(|engine| engine.space().free > engine.space().client_floor() + segments) {
            let id = self.add_segment();
            self.add_chunk(format!("padding{}", id.0), id, 6 * self.geometry.zone_bytes);
        }
    }

    pub async fn event(&self, name: &str) -> u64 {
        self.store
            .status()
            .await
            .unwrap()
            .events
            .get(name)
            .copied()
            .unwrap_or(0)
    }

    /// Checkpoints all that was synthesised, and waits for the merge that so large an increment starts.
    async fn write_base(&self) {
        self.store.checkpoint().await.unwrap();
        while self.event("checkpoint_merged").await == 0 {
            tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        }
        self.store.checkpoint().await.unwrap();
    }
}
