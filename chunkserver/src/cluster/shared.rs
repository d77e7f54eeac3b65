//! What all calls and tasks of one gateway share.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until, timeout};

use super::bucket_sizes::SizeReader;
use super::catalog::{Blob, Catalog, Gate, read_only};
use super::clock::ClusterClock;
use super::format::layout::CELL_BYTES;
use super::format::names::{BlobId, Names};
use super::leases::HeldLeases;
use super::log_watch::LogWatch;
use super::memory::Memory;
use super::migration;
use super::nodes::{NodeWatch, View};
use super::options::ClusterOptions;
use super::watched::Watched;
use crate::runtime::memory::Permit;
use crate::runtime::random::Random;
use crate::runtime::worker::Workers;
use crate::{Error, ErrorKind, Result};

/// What a stream to or from a node may hold: its HTTP/2 window, and some cells.
const STREAM_BYTES: usize = (1 << 20) + 4 * CELL_BYTES;

const RENEWAL_WAIT_MAX: Duration = Duration::from_secs(2);

pub struct Shared {
    pub options: ClusterOptions,
    pub catalog: Arc<dyn Catalog>,
    pub gate: Arc<Gate>,
    pub log: LogWatch,
    pub bucket_sizes: SizeReader,
    pub names: Names,
    pub gateway_id: i64,
    pub node_watch: NodeWatch,
    pub leases: HeldLeases,
    pub clock: ClusterClock,
    pub random: Random,
    pub workers: Workers,
    /// Held while the view is renewed.
    pub survey_turn: tokio::sync::Mutex<()>,
    /// Held while the catalog is compared with the nodes.
    pub check_turn: tokio::sync::Mutex<()>,
    pub memory: Memory,
    /// Another gateway can use more nodes, so this one leaves the repairs to it.
    is_sick: AtomicBool,
    view: Watched<Arc<View>>,
    /// When background work may read again.
    paced_until: Mutex<Instant>,
}

impl Shared {
    /// Its view has no nodes until the first survey.
    pub async fn connect(options: ClusterOptions) -> Result<Self> {
        let (catalog, gate) = options.open_catalog()?;
        let identity = catalog.identity().await?;
        let names = Names(identity.id);
        let node_watch = NodeWatch {
            network: options.network.clone(),
            names,
            must_write: options.has_upkeep(),
        };
        migration::run(&options, &*catalog, identity, &node_watch).await?;
        let random = options.random.clone();
        Ok(Self {
            node_watch,
            gate,
            log: LogWatch::default(),
            bucket_sizes: SizeReader::default(),
            gateway_id: random.draw(),
            leases: HeldLeases::new(catalog.clone(), options.terms().lease, random.clone()),
            clock: ClusterClock::load(catalog.clone(), options.host_clock.clone()).await?,
            workers: Workers::default(),
            survey_turn: tokio::sync::Mutex::default(),
            check_turn: tokio::sync::Mutex::default(),
            is_sick: AtomicBool::new(true),
            view: Watched::default(),
            memory: Memory::new(options.memory_budget),
            paced_until: Mutex::new(Instant::now()),
            options,
            catalog,
            names,
            random,
        })
    }

    pub fn check_writable(&self) -> Result<()> {
        match self.gate.is_read_only {
            true => Err(read_only()),
            false => Ok(()),
        }
    }

    pub fn is_sick(&self) -> bool {
        self.is_sick.load(Ordering::Relaxed)
    }

    pub fn set_sick(&self, is_sick: bool) {
        self.is_sick.store(is_sick, Ordering::Relaxed);
    }

    /// How many repairs may run at once, and how many rewrites. Each kind gets up to a quarter of the memory.
    pub fn jobs_max(&self) -> usize {
        let view = self.view();
        let job_bytes = (view.data_shards + view.parity_shards).max(1) * STREAM_BYTES;
        (self.options.memory_budget / 4 / job_bytes as u64).clamp(1, 64) as usize
    }

    pub fn view(&self) -> Arc<View> {
        self.view.look(Arc::clone)
    }

    pub fn set_view(&self, view: Arc<View>) {
        self.view.replace(view);
    }

    /// Waits until the view is a newer one than `old`, or until that is overdue.
    pub async fn view_renewed(&self, old: &Arc<View>) {
        let renewed = self.view.until(|view| !Arc::ptr_eq(view, old));
        let _ = timeout(RENEWAL_WAIT_MAX, renewed).await;
    }

    /// Waits for the memory to read `length` bytes of a blob, or to rebuild their shards.
    pub async fn memory_for(&self, length: u64) -> Permit {
        self.memory.take_for_read(self.bytes_to_read(length)).await
    }

    /// The memory that it takes to read `length` bytes of a blob, or to rebuild their shards.
    pub fn bytes_to_read(&self, length: u64) -> usize {
        let view = self.view();
        let most = (view.data_shards + view.parity_shards) * STREAM_BYTES;
        // Parity and the copies on their way multiply the bytes.
        let factor = 3 * (1 + view.parity_shards as u64);
        length.saturating_mul(factor).min(most as u64) as usize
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

    /// Asks the catalog for the sum of the chunks' lengths.
    pub async fn live_bytes_now(&self) -> Result<u64> {
        let report = self.catalog.log_report(&[]).await?;
        self.log.set_live_bytes(report.totals.bytes);
        Ok(report.totals.bytes as u64)
    }

    /// A blob that a chunk had when it was looked up.
    pub async fn blob(&self, id: BlobId) -> Result<Blob> {
        let message =
            "the chunk was deleted or replaced, and the lease on its bytes has lapsed; start again";
        let blob = self.catalog.blob(id).await?;
        blob.ok_or_else(|| Error::new(ErrorKind::Aborted, message))
    }
}
