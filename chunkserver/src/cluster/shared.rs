//! What all calls and tasks of one gateway share.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::catalog::{Blob, Catalog};
use super::clock::ClusterClock;
use super::format::layout::CELL_BYTES;
use super::format::names::{BlobId, Names};
use super::leases::HeldLeases;
use super::nodes::{NodeWatch, View};
use super::options::ClusterOptions;
use crate::runtime::memory::{Budget, Permit};
use crate::runtime::random::Random;
use crate::runtime::worker::Workers;
use crate::{Error, ErrorKind, Result};

/// What a stream to or from a node may hold: its HTTP/2 window, and some cells.
const STREAM_BYTES: usize = (1 << 20) + 4 * CELL_BYTES;

pub struct Shared {
    pub options: ClusterOptions,
    pub catalog: Arc<dyn Catalog>,
    pub names: Names,
    pub node_watch: NodeWatch,
    pub leases: HeldLeases,
    pub clock: ClusterClock,
    pub random: Random,
    pub workers: Workers,
    /// Held while the view is renewed.
    pub survey_turn: tokio::sync::Mutex<()>,
    view: Mutex<Arc<View>>,
    memory: Budget,
    /// When background work may read again.
    paced_until: Mutex<Instant>,
}

impl Shared {
    /// Its view has no nodes until the first survey.
    pub async fn connect(options: ClusterOptions) -> Result<Self> {
        let catalog = options.open_catalog()?;
        catalog.migrate().await?;
        let names = Names(catalog.identity().await?.id);
        let random = options.random.clone();
        Ok(Self {
            node_watch: NodeWatch {
                network: options.network.clone(),
                names,
                wanted_mark: Arc::default(),
            },
            leases: HeldLeases::new(catalog.clone(), options.terms().lease, random.clone()),
            clock: ClusterClock::load(catalog.clone(), options.host_clock.clone()).await?,
            workers: Workers::default(),
            survey_turn: tokio::sync::Mutex::default(),
            view: Mutex::default(),
            memory: Budget::for_streams(options.memory_budget.min(1 << 40) as usize),
            paced_until: Mutex::new(Instant::now()),
            options,
            catalog,
            names,
            random,
        })
    }

    pub fn view(&self) -> Arc<View> {
        self.view.lock().clone()
    }

    pub fn set_view(&self, view: Arc<View>) {
        *self.view.lock() = view;
    }

    /// Waits for the memory to write or read `length` bytes of a blob.
    pub async fn memory_for(&self, length: u64) -> Permit {
        let view = self.view();
        let most = (view.data_shards + view.parity_shards) * STREAM_BYTES;
        // Parity and the copies on their way multiply the bytes.
        let factor = 3 * (1 + view.parity_shards as u64);
        let bytes = length.saturating_mul(factor).min(most as u64);
        self.memory.take_for_stream(bytes as usize).await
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

    /// A blob that a chunk had when it was looked up.
    pub async fn blob(&self, id: BlobId) -> Result<Blob> {
        let message =
            "the chunk was deleted or replaced, and the lease on its bytes has lapsed; start again";
        let blob = self.catalog.blob(id).await?;
        blob.ok_or_else(|| Error::new(ErrorKind::Aborted, message))
    }
}
