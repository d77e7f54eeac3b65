//! The pools that these benchmarks run on: short keys, spread evenly over full segments.

use crate::device::sim::{SimRack, SimSpec, Timing};
use crate::limits::SHARD_BYTES_MAX;
use crate::store::handle::Store;
use crate::store::options::{FormatOptions, StoreOptions};
use crate::store::synthetic::{SyntheticChunk, SyntheticPool};

/// The chunks are short, so that they leave the capacity to real ones.
const CHUNK_BYTES: u64 = 20_000;
const BATCH_CHUNKS: u64 = 256;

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
        StoreOptions::new().seed(1).shard_bytes(self.shard_bytes)
    }
}

pub struct Synthetic {
    pub pool: SyntheticPool,
    pub geometry: Geometry,
    chunks: u64,
    /// The segments that the chunks are spread over.
    chunk_segments: u64,
    changes: u64,
}

fn chunk(key: String, segment: u64, bytes: u64) -> SyntheticChunk {
    SyntheticChunk {
        key,
        attributes: Default::default(),
        length: CHUNK_BYTES,
        segment,
        extent: 0..bytes,
    }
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
        let pool = SyntheticPool::open(
            rack,
            geometry.zones,
            geometry.real_zones,
            geometry.options(),
        );
        let mut pool = Self {
            pool: pool.await.unwrap(),
            geometry,
            chunks,
            chunk_segments: segments,
            changes: 0,
        };
        pool.overwrite(chunks).await;
        pool.store().checkpoint().await.unwrap();
        pool
    }

    pub fn store(&self) -> &Store {
        &self.pool.store
    }

    pub fn chunks(&self) -> u64 {
        self.chunks
    }

    /// Puts new versions of synthesised chunks, all different ones as long as there are more.
    /// Their segments stay wholly live.
    pub async fn overwrite(&mut self, count: u64) {
        let bytes = 6 * self.geometry.zone_bytes / (self.chunks / self.chunk_segments);
        let end = self.changes + count;
        while self.changes < end {
            let first = self.changes;
            self.changes = end.min(first + BATCH_CHUNKS);
            let numbers = (first..self.changes).map(|change| change % self.chunks);
            let chunks = numbers.map(|number| {
                // This scatters the keys as a hash would.
                let key = format!("{:016x}", number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
                chunk(key, number % self.chunk_segments, bytes)
            });
            self.pool.add(chunks.collect()).await.unwrap();
        }
    }

    /// Fills free zones with live segments until clients can open only `segments` more.
    pub async fn leave_free(&mut self, segments: u64) {
        let shared = self.store().shared().clone();
        while shared.look(|engine| engine.space().free > engine.space().client_floor() + segments) {
            let number = self.pool.segments();
            let padding = chunk(
                format!("padding{number}"),
                number,
                6 * self.geometry.zone_bytes,
            );
            self.pool.add(vec![padding]).await.unwrap();
        }
    }

    pub async fn event(&self, name: &str) -> u64 {
        let events = self.store().status().await.unwrap().events;
        events.get(name).copied().unwrap_or(0)
    }
}
