//! What a pool reports about itself. Counters start at zero when the store opens.

use std::collections::BTreeMap;
use std::fmt;
use std::time::SystemTime;

use serde::{Serialize, Serializer};

use super::{Advice, Clocks};

/// A drive's number in its pool. It is stored on the drive, and never given to another.
pub type DriveId = u32;

/// The random identity that `format` gives a pool. Shown as 32 hexadecimal digits.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct PoolId(pub(crate) u128);

impl fmt::Display for PoolId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

impl Serialize for PoolId {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// A pool that has just been formatted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct NewPool {
    /// Its identity.
    pub pool_id: PoolId,
    /// k: the data shards in a stripe.
    pub data_shards: usize,
    /// m: the parity shards in a stripe, and so how many drives may fail.
    pub parity_shards: usize,
    /// Whether a whole failure domain may fail instead.
    pub survives_domain: bool,
    /// What it can hold, with the default options.
    pub capacity_bytes: u64,
    /// The size of the zones that can hold stripes.
    pub drive_bytes: u64,
}

/// What a writer needs to know about a pool.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct PoolInfo {
    /// The pool's identity.
    pub pool_id: PoolId,
    /// k: the data shards in a stripe.
    pub data_shards: usize,
    /// m: the parity shards in a stripe.
    pub parity_shards: usize,
    /// How much more the pool will take.
    pub writable_bytes: u64,
    /// Too many drives are missing or have failed to read some chunk that is not listed as lost,
    /// or no drive can be read at all.
    pub has_unreadable_data: bool,
}

/// The state of the pool as a whole.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Health {
    /// All data survives the loss of any m drives.
    #[default]
    Ok,
    /// A drive is away, some data is short of shards, or a failure domain holds too many of them.
    Degraded,
    /// Too few drives are left for puts and appends.
    ReadOnly,
    /// Some data cannot be read until hosts return, or the catalog does not serve. Only a cluster
    /// reports it.
    Unavailable,
    /// Some chunks are beyond repair.
    DataLoss,
}

/// The state of one drive.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum DriveState {
    /// In full use.
    #[default]
    Online,
    /// Far behind its peers: reads and writes go around it where they can.
    Slow,
    /// Absent or not answering. The store takes it back when it returns.
    Missing,
    /// Still read, while its data moves to other drives.
    Draining,
    /// Given up, by the operator or after repeated errors. It is read only for what the others lack.
    Failed,
}

/// A snapshot of a pool.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Status {
    /// The pool's identity.
    pub pool_id: PoolId,
    /// k: the data shards in a stripe.
    pub data_shards: usize,
    /// m: the parity shards in a stripe.
    pub parity_shards: usize,
    /// The allocator's name.
    pub allocator: String,
    /// Time since the store opened.
    pub uptime_seconds: f64,
    /// The state of the pool as a whole.
    pub health: Health,
    /// How many more drives the worst-off data can lose.
    pub failures_tolerated: usize,
    /// How many whole failure domains it can lose. `None` if no drive has one.
    pub domain_failures_tolerated: Option<usize>,
    /// What is wrong and what to do about it, the most urgent first.
    pub advice: Vec<Advice>,
    /// When a scrub last ended a whole pass. JSON has it in RFC 3339.
    #[serde(serialize_with = "serialize_time")]
    pub last_scrub: Option<SystemTime>,
    /// No pass has ended for twice the scrub interval.
    pub scrub_overdue: bool,
    /// The host's clock and the store's. `None` without buckets, since only S3 goes by them.
    pub clocks: Option<Clocks>,
    /// How many chunks there are.
    pub chunks: u64,
    /// The prefixes of the keys that clusters keep in this pool. Their chunks are counted here,
    /// but a server lists them only if they are lost, and lets only gateways read or change them.
    pub cluster_prefixes: Vec<String>,
    /// How many chunks are known to be beyond repair.
    pub lost_chunks: u64,
    /// The sum of their lengths.
    pub live_bytes: u64,
    /// What they count against `capacity_bytes`: their lengths plus the charge per chunk.
    pub used_bytes: u64,
    /// What users can store, and overwrite for ever.
    pub capacity_bytes: u64,
    /// The memory that the index takes.
    pub index_bytes: u64,
    /// The most that it may take: `index_limit`.
    pub index_bytes_max: u64,
    /// What the rest of the index takes on the drives, without parity.
    pub index_drive_bytes: u64,
    /// The budget for buffers.
    pub memory_budget_bytes: u64,
    /// How much of it is in use.
    pub memory_used_bytes: u64,
    /// Chunk bytes that clients have written.
    pub written_bytes: u64,
    /// Chunk bytes that the cleaner has copied.
    pub cleaned_bytes: u64,
    /// Where the time of gets went.
    pub reads: RequestStats,
    /// Where the time of puts and appends went.
    pub writes: RequestStats,
    /// The rebuild or drain that is running or waiting for a drive.
    pub rebuild: Option<Progress>,
    /// The conversion to the pool's code, while any data has an earlier one. It counts from the
    /// store's start.
    pub conversion: Option<Progress>,
    /// The scrub that is running.
    pub scrub: Option<Progress>,
    /// Every drive of the pool, by id.
    pub drives: Vec<DriveStatus>,
    /// Some data may exist only on drives that have failed, so those should stay attached.
    pub needs_failed_drives: bool,
    /// The drives that have left the pool since the store opened, and that it has erased.
    pub erased_drives: Vec<DriveId>,
    /// How often each notable thing has happened. The names are for people, and may change.
    pub events: BTreeMap<String, u64>,
    /// What each kind of background work is doing.
    pub workers: Vec<WorkerStatus>,
}

/// One loop of background work.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct WorkerStatus {
    /// What it does. The names are for people, and may change.
    pub name: String,
    /// What it is doing now.
    pub state: WorkerState,
    /// How many of its rounds have failed.
    pub failures: u64,
    /// Why its last round failed, if it did.
    pub error: Option<String>,
}

/// What a loop of background work is doing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum WorkerState {
    /// It waits for work.
    #[default]
    Idle,
    /// It is in a round.
    Busy,
    /// Its last round failed. It will try again.
    Failing,
}

fn serialize_time<S: Serializer>(
    time: &Option<SystemTime>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let text = time.map(super::clock::date);
    text.serialize(serializer)
}

/// The time that the store spent on requests of one kind, without waits for the client.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct RequestStats {
    /// Requests that have ended.
    pub count: u64,
    /// Waiting for memory, space or a turn at a drive.
    pub queue_seconds: f64,
    /// Waiting for a drive that was working on the request.
    pub device_seconds: f64,
    /// The rest: copying, CRCs, parity, page faults and waiting for a core.
    pub process_seconds: f64,
}

/// How far a background job has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Progress {
    /// Bytes done.
    pub done_bytes: u64,
    /// Bytes done and to do.
    pub total_bytes: u64,
    /// The time left at the rate so far, once there is one.
    pub remaining_seconds: Option<f64>,
}

/// A snapshot of one drive.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct DriveStatus {
    /// Its number in the pool.
    pub id: DriveId,
    /// Where it was last opened, or empty if that is not known.
    pub path: String,
    /// Its serial number, or empty.
    pub serial: String,
    /// Its failure domain, or empty.
    pub domain: String,
    /// Its state.
    pub state: DriveState,
    /// Writes completed.
    pub write_ops: u64,
    /// Bytes written.
    pub write_bytes: u64,
    /// Reads completed.
    pub read_ops: u64,
    /// Bytes read.
    pub read_bytes: u64,
    /// Cache flushes completed.
    pub flush_ops: u64,
    /// Reads and writes that did not continue the previous one.
    pub seeks: u64,
    /// Requests that failed or timed out, and reads that returned wrong bytes. Restarts keep this count.
    pub errors: u64,
    /// Time with at least one request at the drive.
    pub busy_seconds: f64,
    /// Time that reads and writes waited in the store's queue, summed.
    pub queue_seconds: f64,
    /// Time that reads and writes took at the drive, summed.
    pub device_seconds: f64,
    /// Zones that can hold stripes.
    pub zones: u32,
    /// What one of them can hold. The pool uses as much as its smallest zones have.
    pub zone_bytes: u64,
    /// The zones that hold no stripes.
    pub free_zones: u32,
    /// Zones that have gone offline or read-only.
    pub bad_zones: u32,
    /// The store has stopped the drive, and it has not spun up again.
    pub standby: bool,
    /// How often the store has started it since it was opened.
    pub starts: u64,
}

/// The outcome of a scrub or an offline check.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ScrubReport {
    /// Bytes read from the drives and verified, parity included.
    pub checked_bytes: u64,
    /// Shards that were absent, unreadable or wrong.
    pub damaged_shards: u64,
    /// Those of them that were rewritten.
    pub repaired_shards: u64,
    /// The keys of chunks beyond repair.
    pub lost_chunks: Vec<String>,
    /// The drives that were missing. While they may return, a scrub lists no chunk that needs them as lost.
    pub missing_drives: Vec<DriveId>,
    /// Pages of the index are beyond repair, so `lost_chunks` may not be complete.
    pub has_lost_pages: bool,
}

/// What a zone is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ZoneUse {
    /// Ready for a new segment.
    Free,
    /// Holds the drive's roots.
    Root,
    /// Holds a checkpoint, or pages of the index.
    Checkpoint,
    /// Being written.
    Open,
    /// Holds chunk data.
    Data {
        /// The share of its segment that is still referenced, from 0 to 100.
        live_percent: u8,
    },
    /// Conventional, read-only or offline.
    Unusable,
}
