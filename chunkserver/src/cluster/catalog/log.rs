//! The catalog's operations for its log, and for a restore from the log.

use std::time::{Duration, SystemTime};

use async_trait::async_trait;

use super::changes::Count;
use super::records::{Identity, NodeRecord};
use crate::Result;
use crate::api::Basis;
use crate::cluster::format::log::{Cursor, LogState, Position, Record};
use crate::cluster::format::rows::Rows;
use crate::meta::{BucketTotals, Totals};

/// A slice of a snapshot has at most this many rows of each table.
pub const SLICE_ROWS: usize = 5000;
/// [`Log::log_report`] always knows this many of the last records.
pub const RECENT_RECORDS: usize = 16;

/// Each change of a chunk, a blob, a node or the layout, and each new row of garbage, enters the
/// *outbox* in its own transaction. An operation that takes a [`Revision`] does nothing, and returns
/// false, if the log's state or the server has changed since.
#[async_trait]
pub trait Log {
    /// Also finds the ids of the records with these numbers. Ungated.
    async fn log_report(&self, numbers: &[u64]) -> Result<LogReport>;
    /// Admits the server. It gives later versions and intents numbers from `first_number` on, and
    /// puts an entry in the outbox. Ungated.
    async fn start(&self, at: Revision, state: &LogState, start: Start) -> Result<bool>;
    /// Reads the outbox, the rows that it names, and any slice after `cursor`, all at one instant.
    async fn read_changes(&self, cursor: Option<&Cursor>) -> Result<Changes>;
    /// Stores a record, and empties the entries of the outbox that it was made from.
    async fn seal(
        &self,
        taken: &Taken,
        state: &LogState,
        record: &Record,
        buckets: &BucketUpdate,
    ) -> Result<bool>;
    /// The first record after the one numbered `after` that has yet to be copied to nodes. Confirmed.
    async fn uncopied_record(&self, after: u64) -> Result<Option<Record>>;
    /// Also forgets the bytes of records that are now copied, and those that are now settled.
    async fn save_log(&self, at: Revision, old: &LogState, new: &LogState) -> Result<bool>;
    /// Fails unless the database is empty. Ungated.
    async fn begin_restore<'a>(&'a self) -> Result<Box<dyn Restoring + 'a>>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Revision {
    pub server: Basis,
    pub number: i64,
}

/// The catalog's side of the comparison with the nodes, at one instant.
pub struct LogReport {
    pub at: Revision,
    pub state: LogState,
    /// Some process has made the start of this server.
    pub is_admitted: bool,
    /// Its tables are not the ones that were admitted last: they come from a dump, or are a copy.
    pub has_other_tables: bool,
    /// The addresses of the catalog's home, and whether this process lists one of them.
    pub home_addresses: Vec<String>,
    pub is_at_home: bool,
    /// Of the records that are not settled, the last few and those that were asked for.
    pub known: Vec<Position>,
    /// How many rows the outbox has.
    pub changes: u64,
    /// The age of the oldest change that is not on the nodes.
    pub lag: Duration,
    pub totals: Totals,
    /// The last version or id of an intent that was given.
    pub highest: i64,
}

#[derive(Clone, Copy)]
pub struct Start {
    pub first_number: i64,
    pub kind: StartKind,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StartKind {
    /// After a restart or a failover.
    Plain,
    /// This process's addresses become the home, and all nodes are scrubbed.
    Takeover,
    /// The same, and all nodes are suspect until then.
    TakeoverWithLoss,
}

/// Which entries of the outbox a read has taken.
pub struct Taken {
    pub at: Revision,
    pub entries: Vec<i64>,
    /// No entry with a lower number can appear any more.
    pub floor: i64,
}

/// What a seal does to the stored sums of the buckets.
#[derive(Default)]
pub struct BucketUpdate {
    pub added: BucketTotals,
    pub recount: Option<Recount>,
}

/// A step of a count of all chunks. Its sums are kept apart until they are whole, because quotas
/// go by the stored sums meanwhile.
#[derive(Default)]
pub struct Recount {
    /// The sums of an earlier count are dropped first.
    pub is_first: bool,
    pub added: BucketTotals,
    /// The count's sums then take the place of the stored ones.
    pub is_last: bool,
}

pub struct Changes {
    pub taken: Taken,
    pub rows: Rows,
    pub counts: Vec<Count>,
    /// In the order of each table.
    pub slice: Rows,
    /// The slice reaches the end of all tables.
    pub is_last_slice: bool,
    pub identity: Identity,
    pub nodes: Vec<NodeRecord>,
    pub clock: Option<SystemTime>,
    pub highest: i64,
}

/// One transaction that fills an empty database. Dropping it leaves the database empty.
#[async_trait]
pub trait Restoring: Send {
    /// Takes the rows of one record, the newest first. Only the first value of a row counts.
    async fn load(&mut self, rows: &Rows) -> Result<()>;
    /// Makes the tables of what was loaded, and counts the uses of blobs and the buckets. Chunks that
    /// lack a blob are left out. So are garbage and unused blobs,
    /// unless the chunks have the `expected` totals.
    async fn assemble(&mut self, setup: &Setup, expected: Option<Totals>) -> Result<Totals>;
    /// Without a `start`, the catalog is a copy that only a read-only gateway serves.
    async fn commit(self: Box<Self>, state: &LogState, start: Option<Start>) -> Result<()>;
}

pub struct Setup {
    pub identity: Identity,
    pub nodes: Vec<NodeRecord>,
    pub clock: Option<SystemTime>,
}
