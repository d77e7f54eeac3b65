//! Options of formatting and opening a pool.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use zone_alloc::{Allocator, Fill};

use crate::runtime::clock::HostClock;

/// Options of [`Store::format`](crate::Store::format). By default the number of drives decides
/// the code: 6+2 for up to 15, and up to 20+4 for 96 or more.
#[derive(Clone, Debug, Default)]
pub struct FormatOptions {
    pub(super) code: Option<(usize, usize)>,
    pub(super) force: bool,
    pub(super) erased_pools: Vec<String>,
    pub(super) domains: BTreeMap<String, String>,
    pub(super) seed: Option<u64>,
}

impl FormatOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets k and m: any k > m >= 1 with k+m <= 32.
    pub fn shards(mut self, data: usize, parity: usize) -> Self {
        self.code = Some((data, parity));
        self
    }

    /// Overwrites drives that hold other data, and one drive of a pool. More drives of one pool
    /// need [`erase_pool`](Self::erase_pool) too.
    pub fn force(mut self, force: bool) -> Self {
        self.force = force;
        self
    }

    /// Lets [`force`](Self::force) erase any number of drives of the pool with this id, which is a
    /// [`PoolId`](crate::PoolId) or its text. It may be given for several pools.
    pub fn erase_pool(mut self, id: impl ToString) -> Self {
        self.erased_pools.push(id.to_string().to_ascii_lowercase());
        self
    }

    /// Puts the drive called `drive` in a failure domain. Segments spread over domains.
    pub fn domain(mut self, drive: impl Into<String>, label: impl Into<String>) -> Self {
        self.domains.insert(drive.into(), label.into());
        self
    }

    /// Derives the pool's identity from a seed, for tests that must replay exactly.
    pub fn seed(mut self, seed: u64) -> Self {
        self.seed = Some(seed);
        self
    }
}

/// Options of [`Store::open`](crate::Store::open). None is stored: all may change at a restart.
pub struct StoreOptions {
    pub(super) allocator: Box<dyn Allocator>,
    pub(super) settings: Settings,
}

#[derive(Clone, Debug)]
pub(super) struct Settings {
    pub memory_budget: Option<u64>,
    pub index_limit: Option<u64>,
    pub commit_interval: Duration,
    pub min_write_shards: Option<usize>,
    pub shard_bytes: usize,
    pub checkpoint_interval: u64,
    pub io_timeout: Duration,
    pub stall_timeout: Duration,
    pub avoid_slow_drives: bool,
    pub rebuild_grace: Duration,
    pub scrub_interval: Option<Duration>,
    pub defragment_after: Option<Duration>,
    pub standby_after: Option<Duration>,
    pub background_share: f64,
    pub seed: Option<u64>,
    pub host_clock: Option<HostClock>,
    /// Only the tools for a stopped pool have one.
    pub scratch: Option<std::path::PathBuf>,
}

impl Settings {
    /// Preparing a drive takes a zone report and a flush.
    pub(super) fn prepare_timeout(&self) -> Duration {
        self.io_timeout.saturating_mul(4)
    }
}

impl Default for StoreOptions {
    fn default() -> Self {
        let settings = Settings {
            memory_budget: None,
            index_limit: None,
            commit_interval: Duration::from_millis(500),
            min_write_shards: None,
            shard_bytes: crate::limits::SHARD_BYTES_MAX,
            checkpoint_interval: 10_000_000_000,
            io_timeout: Duration::from_secs(30),
            stall_timeout: Duration::from_secs(30),
            avoid_slow_drives: true,
            rebuild_grace: Duration::from_secs(600),
            scrub_interval: Some(Duration::from_secs(30 * 24 * 3600)),
            defragment_after: Some(Duration::from_secs(300)),
            standby_after: None,
            background_share: 0.2,
            seed: None,
            host_clock: None,
            scratch: None,
        };
        Self {
            allocator: Box::new(Fill::default()),
            settings,
        }
    }
}

impl StoreOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// The placement policy. Default: [`Fill`].
    pub fn allocator(mut self, allocator: impl Allocator) -> Self {
        self.allocator = Box::new(allocator);
        self
    }

    /// The most memory for buffers. Default: 1 GiB per 8 drives, at most 4 GiB or a quarter of RAM.
    pub fn memory_budget(mut self, bytes: u64) -> Self {
        self.settings.memory_budget = Some(bytes);
        self
    }

    /// The most memory for the index. What does not fit lies on the drives. Default: a quarter of RAM.
    pub fn index_limit(mut self, bytes: u64) -> Self {
        self.settings.index_limit = Some(bytes);
        self
    }

    /// Under load, a write waits up to this long so that many writes can share one drive flush.
    /// Lower it for latency; raise it for throughput. Default: 500 ms.
    pub fn commit_interval(mut self, interval: Duration) -> Self {
        self.settings.commit_interval = interval;
        self
    }

    /// The fewest writable drives with which the pool takes puts, from k to k+m. A stripe that
    /// loses more members than k+m less this number fails its writes. Default: k+1.
    pub fn min_write_shards(mut self, shards: usize) -> Self {
        self.settings.min_write_shards = Some(shards);
        self
    }

    /// The largest shard to write: a multiple of 4 KiB. Default, and at most: 1 MiB.
    /// It shrinks if the memory budget would hold fewer than 32 stripes.
    pub fn shard_bytes(mut self, bytes: usize) -> Self {
        self.settings.shard_bytes = bytes;
        self
    }

    /// The most to write between checkpoints, for each k+m drives. A start after a crash reads
    /// this much again. Default: 10 GB.
    pub fn checkpoint_interval(mut self, bytes: u64) -> Self {
        self.settings.checkpoint_interval = bytes;
        self
    }

    /// How long a drive may take over one request before it counts as missing. Default: 30 s.
    pub fn io_timeout(mut self, timeout: Duration) -> Self {
        self.settings.io_timeout = timeout;
        self
    }

    /// How long an idle upload or download may hold up cleaning before it is aborted. Default: 30 s.
    pub fn stall_timeout(mut self, timeout: Duration) -> Self {
        self.settings.stall_timeout = timeout;
        self
    }

    /// Whether writes go around a drive that is far behind its peers, which leaves the pool degraded
    /// until it has caught up. Turn it off where the drives share one disk, and so its pauses.
    /// Default: on.
    pub fn avoid_slow_drives(mut self, avoid: bool) -> Self {
        self.settings.avoid_slow_drives = avoid;
        self
    }

    /// How long to wait for a missing drive before rebuilding onto the others. Default: 10 minutes.
    pub fn rebuild_grace(mut self, grace: Duration) -> Self {
        self.settings.rebuild_grace = grace;
        self
    }

    /// The time over which all data is scrubbed once, or `None` for never. Default: 30 days.
    pub fn scrub_interval(mut self, interval: Option<Duration>) -> Self {
        self.settings.scrub_interval = interval;
        self
    }

    /// A chunk that edits have cut into many extents is written again once it has not changed for
    /// this long, or never. Default: 5 minutes.
    pub fn defragment_after(mut self, delay: Option<Duration>) -> Self {
        self.settings.defragment_after = delay;
        self
    }

    /// A hard drive that has had no request for this long is stopped, or never. The next request
    /// waits about 20 s for it. Default: never.
    pub fn standby_after(mut self, delay: Option<Duration>) -> Self {
        self.settings.standby_after = delay;
        self
    }

    /// The share of a drive's time, above 0 and at most 1, that rebuilds and scrubs may take
    /// while clients want it. Default: 0.2.
    pub fn background_share(mut self, share: f64) -> Self {
        self.settings.background_share = share;
        self
    }

    /// Derives all randomness from a seed, for tests that must replay exactly.
    pub fn seed(mut self, seed: u64) -> Self {
        self.settings.seed = Some(seed);
        self
    }

    /// Takes the host's time of day from `now`, for tests of a clock that goes wrong.
    pub fn host_clock(mut self, now: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        self.settings.host_clock = Some(HostClock(Arc::new(now)));
        self
    }
}

impl Settings {
    pub(super) fn check_durations(&self) -> crate::Result<()> {
        const LONGEST: Duration = Duration::from_secs(100 * 365 * 24 * 3600);
        let shortest = Duration::from_millis(1);
        for (name, value, least) in [
            ("commit_interval", self.commit_interval, Duration::ZERO),
            ("io_timeout", self.io_timeout, shortest),
            ("stall_timeout", self.stall_timeout, shortest),
            ("rebuild_grace", self.rebuild_grace, Duration::ZERO),
            (
                "scrub_interval",
                self.scrub_interval.unwrap_or(LONGEST),
                shortest,
            ),
            (
                "defragment_after",
                self.defragment_after.unwrap_or(LONGEST),
                shortest,
            ),
            (
                "standby_after",
                self.standby_after.unwrap_or(LONGEST),
                Duration::from_secs(1),
            ),
        ] {
            if !(least..=LONGEST).contains(&value) {
                let message =
                    format!("{name} is {value:?}; it must be from {least:?} to 100 years");
                return Err(super::errors::invalid(message));
            }
        }
        Ok(())
    }
}
