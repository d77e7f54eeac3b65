//! The settings and the code of an open pool, and the limits that follow from them.

use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use chunkserver_ec::Codec;
use tokio::time::Instant;

use super::clock::PoolClock;
use super::errors::invalid;
use super::options::Settings;
use super::target::Target;
use crate::Result;
use crate::api::clock::to_micros;
use crate::device::BLOCK_BYTES;
use crate::format::{Code, HEADER_BYTES, Root};
use crate::limits::{SHARD_BYTES_MAX, SHARDS_MAX};
use crate::runtime::clock::HostClock;

/// The longest failure domain or serial number in the drive table.
pub const LABEL_BYTES_MAX: usize = 64;
/// A block has at most this many rows, and takes at most one part in so many of the budget.
const BLOCK_ROWS_MAX: u64 = 4;
const BLOCK_BUDGET_PARTS: u64 = 32;
/// A table takes no more, so that an open soon has read it.
const TABLE_BYTES_MAX: u64 = 256 << 20;

/// How the index divides its memory.
pub struct IndexSizes {
    pub limit_bytes: u64,
    /// There are two tables while one is being written.
    pub table_bytes: u64,
    pub cache_bytes: u64,
    /// What a merge reads ahead.
    pub sweep_bytes: u64,
    /// Before compression.
    pub page_bytes: usize,
    pub directory_pages: usize,
}

impl IndexSizes {
    fn new(limit_bytes: u64) -> Self {
        let table_bytes = (limit_bytes / 4).clamp(1, TABLE_BYTES_MAX);
        let page_bytes = (table_bytes as usize / 16).clamp(256, 32 << 10);
        Self {
            limit_bytes,
            table_bytes,
            // Half a table is for a merge, and for what is committed while a table is full.
            cache_bytes: limit_bytes.saturating_sub(table_bytes * 5 / 2),
            sweep_bytes: (table_bytes / 4).min(32 << 20),
            page_bytes,
            directory_pages: (page_bytes / 256).max(4),
        }
    }
}

pub struct PoolConfig {
    pub pool: u128,
    /// The k that the pool was formatted with. Extents state their data shards against it.
    pub first_k: usize,
    /// Changes only in a step of the engine.
    target: AtomicU64,
    pub settings: Settings,
    pub memory_budget: u64,
    pub index: IndexSizes,
    /// By data shards, and then by parity shards.
    codecs: Vec<[OnceLock<Box<Codec>>; SHARDS_MAX]>,
    pub opened: Instant,
    pub clock: PoolClock,
}

pub fn check_label(label: &str) -> Result<()> {
    if label.len() > LABEL_BYTES_MAX {
        return Err(invalid(format!(
            "the domain {label:?} has {} bytes; the limit is {LABEL_BYTES_MAX}",
            label.len()
        )));
    }
    Ok(())
}

impl PoolConfig {
    pub fn new(root: &Root, settings: Settings) -> Result<Self> {
        let shard_bytes = settings.shard_bytes;
        if !(1..=SHARD_BYTES_MAX).contains(&shard_bytes) || !shard_bytes.is_multiple_of(BLOCK_BYTES)
        {
            return Err(invalid(format!(
                "shard_bytes is {shard_bytes}; it must be a multiple of 4 KiB, up to 1 MiB"
            )));
        }
        let share = settings.background_share;
        if !(share > 0.0 && share <= 1.0) {
            return Err(invalid(format!(
                "background_share is {share}; it must be above 0 and at most 1"
            )));
        }
        settings.check_durations()?;

        let quarter_of_ram = memory_limit() / 4;
        let by_drives = (root.drives.len().max(8) as u64 * (128 << 20)).min(4 << 30);
        let memory_budget = settings
            .memory_budget
            .unwrap_or(by_drives.min(quarter_of_ram));
        let k = root.data_shards as usize;
        let target = Target::new(k, root.parity_shards as usize, &settings, memory_budget)?;
        let host_clock = (settings.host_clock.clone())
            .unwrap_or_else(|| HostClock::new(settings.seed.is_some()));
        Ok(Self {
            pool: root.pool().unwrap_or(0),
            first_k: root.first_data_shards.map_or(k, |first| first as usize),
            target: target.to_bits().into(),
            memory_budget,
            index: IndexSizes::new(settings.index_limit.unwrap_or(quarter_of_ram)),
            codecs: (0..SHARDS_MAX).map(|_| Default::default()).collect(),
            opened: Instant::now(),
            clock: PoolClock::new(host_clock),
            settings,
        })
    }

    pub fn target(&self) -> Target {
        Target::from_bits(self.target.load(Ordering::Relaxed))
    }

    pub fn set_target(&self, target: Target) {
        self.target.store(target.to_bits(), Ordering::Relaxed);
    }

    pub fn k(&self) -> usize {
        self.target().k
    }

    pub fn m(&self) -> usize {
        self.target().m
    }

    pub fn width(&self) -> usize {
        self.target().width()
    }

    pub fn min_write_shards(&self) -> usize {
        self.target().min_write_shards
    }

    pub fn shard_bytes(&self) -> usize {
        self.target().shard_bytes
    }

    pub fn codec(&self, code: Code) -> &Codec {
        let new = || {
            Codec::new(code.data_shards, code.parity_shards)
                .expect("it was checked")
                .into()
        };
        self.codecs[code.data_shards][code.parity_shards].get_or_init(new)
    }

    /// The payload of a full stripe.
    pub fn stripe_bytes(&self) -> usize {
        self.k() * self.shard_bytes()
    }

    /// The most stripes in a block, on drives that seek.
    pub fn block_rows(&self) -> usize {
        let fitting = self.memory_budget / BLOCK_BUDGET_PARTS / self.stripe_bytes() as u64;
        fitting.clamp(1, BLOCK_ROWS_MAX) as usize
    }

    /// The memory that `payload_bytes` take by the time they have parity and headers.
    pub fn encoded_bytes(&self, payload_bytes: usize) -> u64 {
        self.narrow_encoded_bytes(payload_bytes, self.k())
    }

    /// The same, in a stripe of `data_shards`.
    pub fn narrow_encoded_bytes(&self, payload_bytes: usize, data_shards: usize) -> u64 {
        ((payload_bytes / data_shards + 2 * HEADER_BYTES) * (data_shards + self.m())) as u64
    }

    /// The most that is written or read in one sweep: a typical chunk, if memory allows.
    pub fn run_bytes(&self) -> u64 {
        (self.memory_budget / 8).min(72 << 20)
    }

    /// How many lanes the cleaner's own share of the memory can feed.
    pub fn cleaner_lanes_max(&self) -> usize {
        (self.memory_budget / 32 / self.encoded_bytes(self.stripe_bytes())).max(1) as usize
    }

    /// What each of the cleaner's lanes reads in one sweep.
    pub fn cleaner_window_bytes(&self, lanes: usize) -> u64 {
        self.memory_budget / 16 / lanes as u64
    }

    /// The time of day, in microseconds since 1970. It steps, back too, when the clock is set.
    pub fn now_micros(&self) -> u64 {
        to_micros(self.clock.host())
    }
}

/// The machine's RAM, or the limit of this process's cgroup or one above it if that is lower.
fn memory_limit() -> u64 {
    let system = rustix::system::sysinfo();
    let cgroups = std::fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let own = Path::new(
        cgroups
            .lines()
            .find_map(|line| line.strip_prefix("0::/"))
            .unwrap_or(""),
    );
    let limits = own.ancestors().filter_map(|group| {
        let limit =
            std::fs::read_to_string(Path::new("/sys/fs/cgroup").join(group).join("memory.max"));
        limit.ok()?.trim().parse().ok()
    });
    limits.fold(system.totalram * u64::from(system.mem_unit), u64::min)
}
