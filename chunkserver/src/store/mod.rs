//! The store. Only its interface stands so far: every call is unimplemented.
#![allow(unused, missing_docs)]

mod options;

use bytes::Bytes;
pub use options::{FormatOptions, StoreOptions};

use crate::api::*;
use crate::device::DriveSource;

/// A cheap `Clone + Send + Sync` handle. Dropping the last one without `close` is like a crash.
#[derive(Clone)]
pub struct Store {}

#[rustfmt::skip]
impl Store {
    /// Opens all of `drives.names()`, checks all (in use, too small, holds a pool, has used zones), then formats.
    pub async fn format(drives: impl DriveSource, options: FormatOptions) -> Result<PoolId> { unimplemented!() }
    /// Labels each drive as a spare. Only `force`, `domain` and `seed` of the options count.
    pub async fn format_spare(drives: impl DriveSource, options: FormatOptions) -> Result<()> { unimplemented!() }
    pub async fn open(drives: impl DriveSource, options: StoreOptions) -> Result<Store> { unimplemented!() }
    /// Flushes, checkpoints and releases the drives. Later calls on any clone are `Unavailable`.
    pub async fn close(&self) -> Result<()> { unimplemented!() }

    pub async fn put(&self, key: &str, data: impl Into<Bytes>, options: PutOptions) -> Result<Receipt> { unimplemented!() }
    pub async fn put_stream(&self, key: &str, options: PutOptions) -> Result<Upload> { unimplemented!() }
    /// `at` must be the chunk's length; at 0 an absent key is created.
    pub async fn append(&self, key: &str, at: u64, data: impl Into<Bytes>, options: PutOptions) -> Result<Receipt> { unimplemented!() }
    pub async fn append_stream(&self, key: &str, at: u64, options: PutOptions) -> Result<Upload> { unimplemented!() }
    pub async fn get(&self, key: &str, options: GetOptions) -> Result<Bytes> { unimplemented!() }
    pub async fn get_stream(&self, key: &str, options: GetOptions) -> Result<Download> { unimplemented!() }
    pub async fn stat(&self, key: &str) -> Result<ChunkInfo> { unimplemented!() }
    pub async fn list(&self, options: ListOptions) -> Result<Page> { unimplemented!() }
    /// Always durable. `NotFound` if there is no such key.
    pub async fn delete(&self, key: &str, options: DeleteOptions) -> Result<()> { unimplemented!() }
    /// With no token: everything acknowledged so far.
    pub async fn flush(&self, token: Option<FlushToken>) -> Result<()> { unimplemented!() }
    pub async fn info(&self) -> Result<PoolInfo> { unimplemented!() }

    pub async fn status(&self) -> Result<Status> { unimplemented!() }
    /// One entry per zone of the drive; empty if it has not been seen.
    pub async fn zone_map(&self, drive: DriveId) -> Result<Vec<ZoneUse>> { unimplemented!() }
    /// Starts a full-speed pass, unless one is running.
    pub async fn start_scrub(&self) -> Result<()> { unimplemented!() }
    /// `start_scrub`, then waits for the pass and its repairs. Dropping the future does not stop it.
    pub async fn scrub(&self) -> Result<ScrubReport> { unimplemented!() }
    /// These four return once the change is durable; data moves in the background (`Status::rebuild`).
    pub async fn add_drive(&self, path: &str) -> Result<DriveId> { unimplemented!() }
    pub async fn replace_drive(&self, drive: DriveId, path: &str) -> Result<DriveId> { unimplemented!() }
    pub async fn drain_drive(&self, drive: DriveId) -> Result<()> { unimplemented!() }
    pub async fn fail_drive(&self, drive: DriveId) -> Result<()> { unimplemented!() }
    /// Waits until nothing is left to rebuild or drain, and emptied drives have left the pool.
    /// `ConditionFailed` if the rest cannot be done until a drive is added or returns.
    pub async fn wait_for_rebuild(&self) -> Result<()> { unimplemented!() }
    /// Writes a checkpoint now, which shortens the next open.
    pub async fn checkpoint(&self) -> Result<()> { unimplemented!() }
}

/// Dropping it unfinished stores nothing.
pub struct Upload {}

#[rustfmt::skip]
impl Upload {
    pub async fn write(&mut self, data: Bytes) -> Result<()> { unimplemented!() }
    pub async fn flush_hint(&mut self) -> Result<()> { unimplemented!() }
    pub fn set_attribute(&mut self, name: impl Into<String>, value: impl Into<String>) { unimplemented!() }
    pub async fn finish(self) -> Result<Receipt> { unimplemented!() }
}

/// `Stream<Item = Result<Bytes>> + Send + Unpin`. Pieces are at most 1 MiB, and must be dropped
/// or copied soon: they are slices of the store's buffers.
pub struct Download {}

#[rustfmt::skip]
impl Download {
    pub fn chunk(&self) -> &ChunkInfo { unimplemented!() }
}

impl futures::Stream for Download {
    type Item = Result<Bytes>;
    fn poll_next(
        self: std::pin::Pin<&mut Self>,
        cx: &mut std::task::Context<'_>,
    ) -> std::task::Poll<Option<Self::Item>> {
        unimplemented!()
    }
}

#[rustfmt::skip]
pub mod offline {
    use super::*;

    /// Read-only: verifies everything.
    pub async fn check(drives: impl DriveSource) -> Result<ScrubReport> { unimplemented!() }

    /// Read-only: finds every chunk that can be found.
    pub struct Salvage {}
    impl Salvage {
        pub async fn open(drives: impl DriveSource) -> Result<Salvage> { unimplemented!() }
        /// False if no checkpoint was usable, so that deleted chunks may have come back.
        pub fn is_exact(&self) -> bool { unimplemented!() }
        pub fn chunks(&self) -> Vec<ChunkInfo> { unimplemented!() }
        pub fn read(&self, key: &str) -> Result<Download> { unimplemented!() }
    }

    #[derive(Clone, Debug, Default, serde::Serialize)]
    #[non_exhaustive]
    pub struct LossReport {
        /// Keys of chunks whose bytes cannot be read; they stay listed as lost until deleted.
        pub lost_chunks: Vec<String>,
        /// Acknowledged commits and deletes whose log entries are gone, so their keys are unknown.
        pub lost_entries: u64,
        /// Drives that were given up.
        pub lost_drives: Vec<DriveId>,
    }

    /// Lets the pool open without what is lost.
    pub async fn accept_loss(drives: impl DriveSource) -> Result<LossReport> { unimplemented!() }
}
