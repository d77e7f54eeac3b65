//! The embedded store.

mod extents;
mod memory;
pub mod offline;
mod open;
mod options;
mod read;
mod roots;
mod shape;
mod shared;
mod state;
mod upkeep;
mod write;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use open::Running;
pub use options::{FormatOptions, StoreOptions};
pub use read::Download;
use read::Purpose;
use shared::{Shared, closed};
use state::State;
pub use write::Upload;

use crate::device::DriveSource;
use crate::format::Chunk;
use crate::{
    ChunkInfo, DeleteOptions, DriveId, Error, ErrorKind, FlushToken, GetOptions, ListOptions, Page,
    PoolId, PoolInfo, PutOptions, Receipt, Result, ScrubReport, Status, Version, ZoneUse, limits,
};

/// The longest that closing waits for the drives, at each of its steps.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// An open pool: a cheap handle that can be cloned and shared between tasks.
///
/// It runs on the tokio runtime that opened it, which needs its timer enabled. Dropping the last
/// handle without [`close`](Self::close) is like a crash: buffered writes may be lost.
#[derive(Clone)]
pub struct Store(Arc<Running>);

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Store")
            .field(&PoolId(self.shared().shape.pool))
            .finish()
    }
}

fn no_such_key(key: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no chunk {key:?}"))
}

fn no_such_drive(id: DriveId) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("the pool has no drive {id}; status lists the ids"),
    )
}

impl Chunk {
    fn into_info(self) -> ChunkInfo {
        ChunkInfo {
            key: self.key,
            length: self.length,
            version: Version(self.version),
            crc32c: self.crc32c,
            modified: SystemTime::UNIX_EPOCH + Duration::from_micros(self.modified_micros),
            attributes: self.attributes,
        }
    }
}

impl Store {
    /// Makes a pool of all the drives. It checks them all before it writes to any, and refuses
    /// one that is in use, too small, or, unless forced, holds a pool or other data.
    pub async fn format(drives: impl DriveSource, options: FormatOptions) -> Result<PoolId> {
        open::format(&drives, options).await
    }

    /// Labels each drive as a spare, for [`add_drive`](Self::add_drive) and
    /// [`replace_drive`](Self::replace_drive). The checks are those of [`format`](Self::format).
    pub async fn format_spare(drives: impl DriveSource, options: FormatOptions) -> Result<()> {
        open::format_spare(&drives, options).await
    }

    /// Opens a pool, and recovers it if it was not closed. The drives may come in any order,
    /// and up to m may be absent.
    pub async fn open(drives: impl DriveSource, options: StoreOptions) -> Result<Store> {
        Ok(Self(Arc::new(open::open(Box::new(drives), options).await?)))
    }

    /// Makes all writes durable, writes a checkpoint and releases the drives. Later calls on any
    /// clone are `Unavailable`. An error means that buffered writes may have been lost.
    pub async fn close(&self) -> Result<()> {
        let shared = self.shared();
        let was_closing = shared.step(|state| std::mem::replace(&mut state.closing, true));
        if was_closing {
            shared.tasks.stop.cancelled().await;
            shared.tasks.end().await;
            return Ok(());
        }
        let _stop = shared.tasks.stop.clone().drop_guard();
        let late = |_| {
            shared.state().drive_error(
                ErrorKind::Unavailable,
                "the drives did not take the last writes in time",
            )
        };
        let flushed = tokio::time::timeout(CLOSE_TIMEOUT, write::flush(shared, None))
            .await
            .map_err(late)
            .flatten();
        // The checkpoint only shortens the next open, so its failure loses nothing.
        let _ = tokio::time::timeout(CLOSE_TIMEOUT, async {
            shared.step(|state| {
                state
                    .tails_where(|_| true)
                    .into_iter()
                    .for_each(|id| state.close_and_flush(id))
            });
            upkeep::checkpoint(shared).await?;
            roots::settle(shared).await;
            Ok::<_, Error>(())
        })
        .await;
        shared.tasks.end().await;
        flushed
    }

    fn shared(&self) -> &Arc<Shared> {
        &self.0.0
    }

    fn step<T>(&self, step: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.shared().step(|state| {
            if state.closing {
                Err(closed())
            } else {
                step(state)
            }
        })
    }

    /// Stores a chunk, in place of any that has the key.
    pub async fn put(
        &self,
        key: &str,
        data: impl Into<Bytes>,
        options: PutOptions,
    ) -> Result<Receipt> {
        self.write(key, None, data.into(), options).await
    }

    /// Starts a put whose bytes come piece by piece.
    pub async fn put_stream(&self, key: &str, options: PutOptions) -> Result<Upload> {
        Upload::start(self.shared(), key, None, options).await
    }

    /// Adds bytes to a chunk, whose length must be `at`. At 0, an absent key is created.
    pub async fn append(
        &self,
        key: &str,
        at: u64,
        data: impl Into<Bytes>,
        options: PutOptions,
    ) -> Result<Receipt> {
        self.write(key, Some(at), data.into(), options).await
    }

    /// Starts an append whose bytes come piece by piece.
    pub async fn append_stream(&self, key: &str, at: u64, options: PutOptions) -> Result<Upload> {
        Upload::start(self.shared(), key, Some(at), options).await
    }

    async fn write(
        &self,
        key: &str,
        at: Option<u64>,
        data: Bytes,
        options: PutOptions,
    ) -> Result<Receipt> {
        let mut upload = Upload::start(
            self.shared(),
            key,
            at,
            options.length_hint(data.len() as u64),
        )
        .await?;
        upload.write(data).await?;
        upload.finish().await
    }

    /// Reads a chunk, or a range of it, into memory.
    pub async fn get(&self, key: &str, options: GetOptions) -> Result<Bytes> {
        self.get_stream(key, options).await?.into_bytes().await
    }

    /// Starts to read a chunk, or a range of it. All the bytes are of one version, whatever
    /// happens to the key meanwhile.
    pub async fn get_stream(&self, key: &str, options: GetOptions) -> Result<Download> {
        limits::check_key(key)?;
        self.step(|state| {
            let chunk = state.resolve(key).ok_or_else(|| no_such_key(key))?;
            write::check_condition(
                key,
                Some(&chunk),
                options
                    .if_version
                    .map_or_else(Default::default, crate::Condition::IfVersion),
            )?;
            let (start, length) = (options.offset, chunk.length);
            if start > length {
                return Err(Error::new(
                    ErrorKind::OutOfRange,
                    format!(
                        "offset {start} lies past the end of {key:?}, which has {length} bytes"
                    ),
                ));
            }
            let end = start
                .saturating_add(options.length.unwrap_or(length))
                .min(length);
            Ok(Download::start(
                self.shared(),
                state,
                chunk,
                start..end,
                Purpose::Client,
            ))
        })
    }

    /// Describes a chunk.
    pub async fn stat(&self, key: &str) -> Result<ChunkInfo> {
        limits::check_key(key)?;
        self.step(|state| {
            state
                .stat(key)
                .map(Chunk::into_info)
                .ok_or_else(|| no_such_key(key))
        })
    }

    /// Lists one page of chunks.
    pub async fn list(&self, options: ListOptions) -> Result<Page> {
        let chunks = self.step(|state| Ok(state.list(&options)))?;
        let truncated = chunks.len() > options.limit;
        Ok(Page {
            chunks: chunks
                .into_iter()
                .take(options.limit)
                .map(Chunk::into_info)
                .collect(),
            truncated,
        })
    }

    /// Deletes a chunk, durably. `NotFound` if there is none.
    pub async fn delete(&self, key: &str, options: DeleteOptions) -> Result<()> {
        write::delete(self.shared(), key, options).await
    }

    /// Makes a buffered write durable, or says that it was lost. That works after a restart too.
    ///
    /// Without a token it does so for all writes since the store opened, so after a loss it
    /// keeps failing: the caller who hears of one need not be the one whose write it was.
    pub async fn flush(&self, token: Option<FlushToken>) -> Result<()> {
        self.step(|_| Ok(()))?;
        write::flush(self.shared(), token).await
    }

    /// Describes the pool for writers.
    pub async fn info(&self) -> Result<PoolInfo> {
        self.step(|state| Ok(state.info()))
    }

    /// Describes the pool for operators.
    pub async fn status(&self) -> Result<Status> {
        let shared = self.shared();
        let status = self.step(|state| {
            state.progress();
            Ok(state.status())
        })?;
        let (reads, writes) = (*shared.read_times.lock(), *shared.write_times.lock());
        Ok(Status {
            reads,
            writes,
            memory_used_bytes: shared.memory.used_in_all(),
            ..status
        })
    }

    /// What each zone of a drive is used for. Empty if the drive has not been seen.
    pub async fn zone_map(&self, drive: DriveId) -> Result<Vec<ZoneUse>> {
        self.step(|state| state.zone_map(drive).ok_or_else(|| no_such_drive(drive)))
    }

    /// Starts to scrub everything at full speed, unless that is under way.
    pub async fn start_scrub(&self) -> Result<()> {
        self.step(|state| Ok(state.demand_scrub())).map(drop)
    }

    /// Does that, and waits for the pass and its repairs. Dropping the future does not stop it.
    pub async fn scrub(&self) -> Result<ScrubReport> {
        upkeep::scrub(self.shared()).await
    }

    /// Adds a spare to the pool. Like the other changes of drives, it returns once the change
    /// is durable; data moves in the background.
    pub async fn add_drive(&self, path: &str) -> Result<DriveId> {
        upkeep::add_drive(self.shared(), path, None).await
    }

    /// Adds a spare, and drains the old drive, or fails it if it is missing. Returns the new id.
    pub async fn replace_drive(&self, drive: DriveId, path: &str) -> Result<DriveId> {
        upkeep::add_drive(self.shared(), path, Some(drive)).await
    }

    /// Moves a drive's data to the others, after which it leaves the pool.
    pub async fn drain_drive(&self, drive: DriveId) -> Result<()> {
        upkeep::drain_drive(self.shared(), drive).await
    }

    /// Stops using a drive at once, and rebuilds its data from parity.
    pub async fn fail_drive(&self, drive: DriveId) -> Result<()> {
        upkeep::fail_drive(self.shared(), drive).await
    }

    /// Waits until nothing is left to rebuild or drain, and emptied drives have left the pool.
    /// `ConditionFailed` if the rest must wait for something else, such as a drive or free space.
    pub async fn wait_for_rebuild(&self) -> Result<()> {
        upkeep::wait_for_rebuild(self.shared()).await
    }

    /// Writes a checkpoint now, which shortens the next open.
    pub async fn checkpoint(&self) -> Result<()> {
        upkeep::checkpoint(self.shared()).await
    }
}
