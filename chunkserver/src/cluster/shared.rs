//! What all calls and tasks of one gateway share.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::catalog::Catalog;
use super::catalog::blobs::{self, Blob};
use super::clock::ClusterClock;
use super::layout::CELL_BYTES;
use super::leases::Leases;
use super::names::{self, BlobId, Names};
use super::options::ClusterOptions;
use super::reader::{Reader, Source};
use super::view::View;
use crate::runtime::memory::{Budget, Permit};
use crate::{Error, ErrorKind, Result};

/// What a stream to or from a node may hold: its HTTP/2 window, and some cells.
const STREAM_BYTES: usize = (1 << 20) + 4 * CELL_BYTES;

pub struct Shared {
    pub options: ClusterOptions,
    pub catalog: Catalog,
    pub names: Names,
    pub random: crate::runtime::random::Random,
    pub workers: crate::runtime::worker::Workers,
    pub leases: Leases,
    pub clock: ClusterClock,
    view: Mutex<Arc<View>>,
    memory: Budget,
    /// When background work may read again.
    paced_until: Mutex<Instant>,
}

impl Shared {
    pub fn new(
        options: ClusterOptions,
        catalog: Catalog,
        names: Names,
        clock: ClusterClock,
    ) -> Self {
        Self {
            leases: Leases::new(options.lease_time()),
            view: Mutex::default(),
            random: Default::default(),
            workers: Default::default(),
            memory: Budget::for_streams(options.memory_budget.min(1 << 40) as usize),
            paced_until: Mutex::new(Instant::now()),
            options,
            catalog,
            names,
            clock,
        }
    }

    pub fn view(&self) -> Arc<View> {
        self.view.lock().clone()
    }

    pub fn set_view(&self, view: View) {
        *self.view.lock() = Arc::new(view);
    }

    /// Waits for the memory to write or read `length` bytes of a blob.
    pub async fn memory_for(&self, length: u64) -> Permit {
        let view = self.view();
        let most = (view.data_shards + view.parity_shards) * STREAM_BYTES;
        // Parity and the copies on their way multiply the bytes.
        let factor = 3 * (1 + view.parity_shards as u64);
        self.memory
            .take_for_stream(length.saturating_mul(factor).min(most as u64) as usize)
            .await
    }

    /// Keeps background work within its rate.
    pub async fn pace(&self, bytes: usize) {
        let time =
            Duration::from_secs_f64(bytes as f64 / self.options.repair_bytes_per_second as f64);
        let until = {
            let mut until = self.paced_until.lock();
            let start = Instant::now().max(*until);
            *until = start + time;
            start
        };
        if until > Instant::now() {
            sleep_until(until).await;
        }
    }

    pub fn lease_seconds(&self) -> f64 {
        self.options.lease_time().as_secs_f64()
    }

    pub fn grace_seconds(&self) -> f64 {
        self.options.garbage_grace.as_secs_f64()
    }

    /// How long a chunk or a blob is left alone before it is rewritten.
    pub fn rest_seconds(&self) -> f64 {
        5.0 * self.lease_seconds()
    }

    /// A blob that a chunk had when it was looked up.
    pub async fn blob(&self, id: BlobId) -> Result<Blob> {
        let lapsed = || {
            Error::new(
                ErrorKind::Aborted,
                "the chunk was deleted or replaced, and the lease on its bytes has lapsed; start again",
            )
        };
        blobs::find(&self.catalog, id).await?.ok_or_else(lapsed)
    }

    pub fn reader(&self, blob: &Blob) -> Result<Reader> {
        let view = self.view();
        let sources = blob.shards.iter().filter_map(|shard| {
            let (member, key) = (
                view.members.get(&shard.node)?,
                self.names.shard(blob.layout.blob, shard.intent),
            );
            Some(Source::new(
                shard.index,
                member.node.clone(),
                key,
                shard.is_lost || member.is_gone,
            ))
        });
        Reader::new(blob.layout, sources.collect())
    }

    /// Has the shards repaired that a reader has found damaged.
    pub async fn report(&self, reader: &mut Reader) {
        let damaged = reader
            .newly_damaged()
            .filter_map(|source| Some((source.node.id, names::parse_shard(&source.key)?)));
        for (node, shard) in Vec::from_iter(damaged) {
            // Otherwise the next read or scrub finds it.
            let _ = blobs::note_lost(&self.catalog, node, &[shard]).await;
        }
    }
}
