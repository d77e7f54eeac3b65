//! The handle through which an open store is used.

use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use futures::FutureExt;

use super::chunk::Chunk;
use super::engine::{ClusterKeys, Engine};
use super::errors::{closed, no_such_key};
use super::holds::Holds;
use super::index::BlockKind;
use super::journal::View;
use super::listing::list;
use super::open::{self, Running};
use super::options::{FormatOptions, StoreOptions};
use super::pages::pin_keys;
use super::read::{Download, Purpose};
use super::shared::Shared;
use super::tasks::{admin, convert, scrub};
use super::write::{self, Upload};
use crate::api::{Basis, Namespace, Operation, Position};
use crate::device::DriveSource;
use crate::meta::{BucketReport, BucketSizes, KeyRange};
use crate::private;
use crate::private::{Hold, Lookup, PrivateChunks, PrivateUpload};
use crate::runtime::random::Random;
use crate::runtime::worker::Workers;
use crate::{
    Batch, ChunkDownload, ChunkInfo, ChunkUpload, Chunks, Clocks, DeleteOptions, Deletion,
    DriveChange, DriveId, FlushToken, GetOptions, ListOptions, NewPool, OnLoss, Page, PoolId,
    PoolInfo, PutOptions, Receipt, Result, ScrubReport, Status, Version, ZoneUse,
};

/// An open pool: a cheap handle that can be cloned and shared between tasks. Edits and batches
/// are calls of the [`Chunks`] trait.
///
/// It runs on the tokio runtime that opened it, which needs its timer enabled. Dropping the last
/// handle without [`close`](Self::close) is like a crash: buffered writes may be lost.
///
/// A panic within the store, in an allocator for example, stops it as a crash would. Every call is
/// then `Unavailable`, with the panic's message.
#[derive(Clone)]
pub struct Store {
    running: Arc<Running>,
    namespace: Namespace,
    cluster_keys: ClusterKeys,
    holds: Holds,
}

impl std::fmt::Debug for Store {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Store")
            .field(&PoolId(self.shared().config.pool))
            .finish()
    }
}

impl Store {
    /// Makes a pool of all the drives. It checks them all before it writes to any, and refuses
    /// one that is in use, too small, or, unless forced, holds a pool or other data.
    pub async fn format(drives: impl DriveSource, options: FormatOptions) -> Result<PoolId> {
        Ok(Self::create(drives, options).await?.pool_id)
    }

    /// Like [`format`](Self::format), and says what code and capacity the pool has got.
    pub async fn create(drives: impl DriveSource, options: FormatOptions) -> Result<NewPool> {
        open::format(&drives, options).await
    }

    /// Labels each drive as a spare, for [`add_drive`](Self::add_drive) and
    /// [`replace_drive`](Self::replace_drive). The checks are those of [`format`](Self::format).
    pub async fn format_spare(drives: impl DriveSource, options: FormatOptions) -> Result<()> {
        open::format_spare(&drives, options).await
    }

    /// Opens a pool, and recovers it if it was not closed. The drives may come in any order.
    /// Any m may be absent, and more as long as a majority is there and holds the checkpoint.
    pub async fn open(drives: impl DriveSource, options: StoreOptions) -> Result<Store> {
        let running = Arc::new(open::open(Box::new(drives), options).await?);
        Ok(Self {
            running,
            namespace: Namespace::Public,
            cluster_keys: ClusterKeys::Open,
            holds: Holds::default(),
        })
    }

    /// Makes all writes durable, writes a checkpoint and releases the drives. Later calls on any
    /// clone are `Unavailable`. An error means that buffered writes may have been lost.
    /// It waits for as long as the drives make progress.
    pub async fn close(&self) -> Result<()> {
        super::close::close(self.shared()).await
    }

    /// Whether the pool's last run ended without a flush.
    #[cfg(feature = "grpc")]
    pub(crate) fn follows_crash(&self) -> bool {
        self.shared().look(|engine| engine.reports().follows_crash)
    }

    /// The name under which the store's source lists the drive at `path`, if it does.
    #[cfg(feature = "grpc")]
    pub(crate) fn listed_name(&self, path: &str) -> Option<String> {
        let resolve = |name: &str| std::fs::canonicalize(name).unwrap_or_else(|_| name.into());
        let wanted = resolve(path);
        let mut names = self.shared().source.names().into_iter();
        names.find(|name| resolve(name) == wanted)
    }

    /// The same calls on the crate's own keys.
    pub(crate) fn private(&self) -> Arc<dyn PrivateChunks> {
        Arc::new(Self {
            namespace: Namespace::Private,
            ..self.clone()
        })
    }

    /// The same calls, for callers who are to keep off the keys that belong to a cluster.
    #[cfg(feature = "grpc")]
    pub(crate) fn guarded(&self) -> Arc<dyn Chunks> {
        Arc::new(Self {
            cluster_keys: ClusterKeys::Guarded,
            ..self.clone()
        })
    }

    /// Fails if the key belongs to a cluster, and this handle guards those.
    fn check_guard(&self, key: &str) -> Result<()> {
        if self.cluster_keys.may_refuse(key) {
            self.step(|engine| engine.check_not_of_cluster(key))?;
        }
        Ok(())
    }

    fn check_batch_guard(&self, batch: &Batch) -> Result<()> {
        let check = |operation: &Operation| {
            let mut keys = operation.named_keys();
            keys.try_for_each(|key| self.check_guard(key))?;
            let composed = operation.composed_key();
            composed.map_or(Ok(()), |key| self.cluster_keys.check_not_marker(key))
        };
        for (index, operation) in batch.operations.iter().enumerate() {
            check(operation).map_err(|error| error.in_operation(Some(index)))?;
        }
        Ok(())
    }

    /// Fails unless this handle may name the key in a call.
    fn check_key(&self, key: &str) -> Result<()> {
        self.namespace.check_key(key)?;
        self.check_guard(key)
    }

    pub(super) fn shared(&self) -> &Arc<Shared> {
        self.running.shared()
    }

    /// Takes a quiet step, unless the store is closing.
    fn step<T>(&self, step: impl FnOnce(&mut Engine) -> Result<T>) -> Result<T> {
        self.shared().try_step(|engine| {
            if engine.is_closing() {
                Err(closed())
            } else {
                step(engine)
            }
        })
    }

    /// The same for a step that needs the chunks of some keys.
    async fn step_on<T>(
        &self,
        keys: &[&str],
        step: impl FnOnce(&mut Engine) -> Result<T>,
    ) -> Result<T> {
        let _pins = self.call(pin_keys(self.shared(), keys)).await?;
        self.step(step)
    }

    /// Runs a call that waits for the store's tasks. It ends when they do.
    async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.shared().while_open(call).await
    }

    /// Stores a chunk, in place of any that has the key.
    pub async fn put(
        &self,
        key: &str,
        data: impl Into<Bytes>,
        options: PutOptions,
    ) -> Result<Receipt> {
        Chunks::put(self, key, data.into(), options).await
    }

    /// Starts a put whose bytes come piece by piece.
    pub async fn put_stream(&self, key: &str, options: PutOptions) -> Result<Upload> {
        self.upload(key, Position::Replace, options).await
    }

    /// Adds bytes to a chunk, whose length must be `at`. At 0, an absent key is created.
    pub async fn append(
        &self,
        key: &str,
        at: u64,
        data: impl Into<Bytes>,
        options: PutOptions,
    ) -> Result<Receipt> {
        Chunks::append(self, key, at, data.into(), options).await
    }

    /// Starts an append whose bytes come piece by piece.
    pub async fn append_stream(&self, key: &str, at: u64, options: PutOptions) -> Result<Upload> {
        self.upload(key, Position::Append(at), options).await
    }

    async fn upload(&self, key: &str, position: Position, options: PutOptions) -> Result<Upload> {
        self.check_key(key)?;
        self.cluster_keys.check_not_marker(key)?;
        self.check_batch_guard(&options.batch)?;
        Upload::start(self.shared(), self.namespace, key, position, options).await
    }

    /// Reads a chunk, or a range of it, into memory.
    pub async fn get(&self, key: &str, options: GetOptions) -> Result<Bytes> {
        self.get_stream(key, options).await?.into_bytes().await
    }

    /// Starts to read a chunk, or a range of it. All the bytes are of one version, whatever
    /// happens to the key meanwhile.
    pub async fn get_stream(&self, key: &str, options: GetOptions) -> Result<Download> {
        self.check_key(key)?;
        self.step_on(&[key], |engine| {
            let chunk = engine
                .resolve(key, View::Readers)
                .ok_or_else(|| no_such_key(key))?;
            let range = options.range_in(key, Version(chunk.version.0), chunk.length)?;
            Ok(Download::start(
                self.shared(),
                engine,
                chunk,
                range,
                Purpose::Client,
            ))
        })
        .await
    }

    /// Describes a chunk.
    pub async fn stat(&self, key: &str) -> Result<ChunkInfo> {
        self.check_key(key)?;
        let chunk = self.step_on(&[key], |engine| Ok(engine.stat(key))).await?;
        chunk.map(Chunk::into_info).ok_or_else(|| no_such_key(key))
    }

    /// Lists one page of chunks.
    pub async fn list(&self, options: ListOptions) -> Result<Page> {
        Ok(self.list_together(&[options]).await?.remove(0))
    }

    /// Deletes a chunk, durably. `NotFound` if there is none.
    pub async fn delete(&self, key: &str, options: DeleteOptions) -> Result<()> {
        self.check_key(key)?;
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
        self.step(|engine| Ok(engine.info()))
    }

    /// Describes the pool for operators.
    pub async fn status(&self) -> Result<Status> {
        let shared = self.shared();
        let status = self.step(|engine| {
            engine.progress();
            engine.assert_invariants_if_cheap();
            Ok(engine.status())
        })?;
        let cached = [BlockKind::Page, BlockKind::Directory].map(|kind| shared.cache.bytes(kind));
        let reads = *shared.read_times.lock();
        let writes = *shared.write_times.lock();
        Ok(Status {
            reads,
            writes,
            index_bytes: status.index_bytes + cached.into_iter().sum::<u64>(),
            memory_used_bytes: shared.memory.used_in_all(),
            workers: shared.workers.statuses(),
            ..status
        })
    }

    /// How long the store's lock has been held since it opened. It is for `chunkserver bench`.
    #[doc(hidden)]
    pub fn lock_time(&self) -> std::time::Duration {
        self.shared().lock_time()
    }

    /// What each zone of a drive is used for. Empty if the drive has not been seen.
    pub async fn zone_map(&self, drive: DriveId) -> Result<Vec<ZoneUse>> {
        let refreshed = self.shared().in_steps(Engine::refresh_zone_maps);
        self.call(refreshed.map(Ok)).await?;
        Ok(self.step(|engine| engine.zone_map(drive))?.into_zones())
    }

    /// Starts to scrub everything at full speed, unless that is under way.
    pub async fn start_scrub(&self) -> Result<()> {
        self.step(|engine| Ok(engine.reports_mut().demand_scrub()))?;
        self.shared().wake_waiters();
        Ok(())
    }

    /// Starts or joins a scrub at full speed, and waits for it and its repairs. Dropping the future
    /// does not stop the scrub.
    pub async fn scrub(&self) -> Result<ScrubReport> {
        self.call(scrub::scrub(self.shared())).await
    }

    /// Changes the pool's drives. It returns once the change is durable; data moves in the
    /// background. Returns the id of the new drive, or else of the changed one.
    ///
    /// `on_loss` decides if the change would give up chunks, or the limit of m shards of a stripe
    /// in one failure domain. The six methods below are this one with [`OnLoss::Refuse`].
    pub async fn change_drive(&self, change: DriveChange, on_loss: OnLoss) -> Result<DriveId> {
        self.call(admin::change_drive(self.shared(), change, on_loss))
            .await
    }

    async fn change_safely(&self, change: DriveChange) -> Result<DriveId> {
        self.change_drive(change, OnLoss::Refuse).await
    }

    /// Adds a spare to the pool.
    pub async fn add_drive(&self, path: &str) -> Result<DriveId> {
        self.change_safely(DriveChange::Add(path.into())).await
    }

    /// Adds a spare, and drains the old drive, or fails it if it is missing. Returns the new id.
    /// A spare without a failure domain takes the old drive's.
    pub async fn replace_drive(&self, drive: DriveId, path: &str) -> Result<DriveId> {
        self.change_safely(DriveChange::Replace(drive, path.into()))
            .await
    }

    /// Moves a drive's data to the others, after which it leaves the pool.
    /// `ConditionFailed` if the data would not fit them.
    pub async fn drain_drive(&self, drive: DriveId) -> Result<()> {
        self.change_safely(DriveChange::Drain(drive))
            .await
            .map(drop)
    }

    /// Keeps a drive that is being drained or replaced. What has moved stays where it is, and a
    /// replacement stays in the pool.
    pub async fn cancel_drain(&self, drive: DriveId) -> Result<()> {
        self.change_safely(DriveChange::Cancel(drive))
            .await
            .map(drop)
    }

    /// Moves a drive to a failure domain, or to none if `domain` is empty. This also asks for the
    /// limit of m shards of a stripe in one domain, even if that costs capacity.
    pub async fn label_drive(&self, drive: DriveId, domain: &str) -> Result<()> {
        let change = DriveChange::Label(drive, domain.into());
        self.change_safely(change).await.map(drop)
    }

    /// Stops using a drive at once, and rebuilds its data from parity.
    pub async fn fail_drive(&self, drive: DriveId) -> Result<()> {
        self.change_safely(DriveChange::Fail(drive)).await.map(drop)
    }

    /// Waits until nothing is left to rebuild or drain, and emptied drives have left the pool.
    /// `ConditionFailed` if the rest must wait for something else, such as a drive or free space.
    pub async fn wait_for_rebuild(&self) -> Result<()> {
        admin::wait_for_rebuild(self.shared()).await
    }

    /// Gives the pool the code `data` + `parity`. New data gets it at once, and the rest is converted
    /// in the background, also after a restart. `ConditionFailed` if the drives or the data do not
    /// fit the code. `on_loss` decides if it would end the limit on shards in one failure domain.
    pub async fn set_code(&self, data: usize, parity: usize, on_loss: OnLoss) -> Result<()> {
        let change = convert::set_code(self.shared(), data, parity, on_loss);
        self.shared().while_open(change).await
    }

    /// Waits until all data has the pool's code. `ConditionFailed` if the rest must wait for
    /// something else, such as a drive or free space.
    pub async fn wait_for_conversion(&self) -> Result<()> {
        convert::wait_for_conversion(self.shared()).await
    }

    /// Writes a checkpoint now, which shortens the next open.
    pub async fn checkpoint(&self) -> Result<()> {
        self.shared().checkpoint().await
    }
}

#[async_trait]
impl Chunks for Store {
    async fn put_stream(&self, key: &str, options: PutOptions) -> Result<Box<dyn ChunkUpload>> {
        Ok(Box::new(
            self.upload(key, Position::Replace, options).await?,
        ))
    }

    async fn append_stream(
        &self,
        key: &str,
        at: u64,
        options: PutOptions,
    ) -> Result<Box<dyn ChunkUpload>> {
        Ok(Box::new(
            self.upload(key, Position::Append(at), options).await?,
        ))
    }

    async fn write_stream(
        &self,
        key: &str,
        at: u64,
        options: PutOptions,
    ) -> Result<Box<dyn ChunkUpload>> {
        Ok(Box::new(
            self.upload(key, Position::Overwrite(at), options).await?,
        ))
    }

    async fn get_stream(&self, key: &str, options: GetOptions) -> Result<Box<dyn ChunkDownload>> {
        Ok(Box::new(Self::get_stream(self, key, options).await?))
    }

    async fn get(&self, key: &str, options: GetOptions) -> Result<Bytes> {
        Self::get(self, key, options).await
    }

    async fn stat(&self, key: &str) -> Result<ChunkInfo> {
        Self::stat(self, key).await
    }

    async fn list(&self, options: ListOptions) -> Result<Page> {
        Self::list(self, options).await
    }

    async fn delete(&self, key: &str, options: DeleteOptions) -> Result<()> {
        Self::delete(self, key, options).await
    }

    async fn flush(&self, token: Option<FlushToken>) -> Result<()> {
        Self::flush(self, token).await
    }

    async fn info(&self) -> Result<PoolInfo> {
        Self::info(self).await
    }

    async fn delete_some(&self, prefix: &str, after: Option<&str>) -> Result<Deletion> {
        let range = KeyRange::new(self.namespace, prefix);
        write::delete_some(self.shared(), range, self.cluster_keys, after).await
    }

    async fn batch(&self, batch: Batch) -> Result<Vec<ChunkInfo>> {
        self.check_batch_guard(&batch)?;
        write::batch(self.shared(), self.namespace, batch).await
    }
}

#[async_trait]
impl PrivateChunks for Store {
    async fn look_up(&self, keys: &[&str], _: private::Purpose) -> Result<Lookup> {
        keys.iter()
            .try_for_each(|key| self.namespace.check_key(key))?;
        self.step_on(keys, |engine| {
            let find = |key: &&str| Some(engine.stat(key)?.into_info().into());
            Ok(Lookup {
                chunks: keys.iter().map(find).collect(),
                basis: Basis::default(),
            })
        })
        .await
    }

    async fn list_together(&self, listings: &[ListOptions]) -> Result<Vec<Page>> {
        self.step(|_| Ok(()))?;
        let pages = list(self.shared(), self.namespace, self.cluster_keys, listings);
        self.call(pages).await
    }

    async fn start_put(&self, key: &str, length: u64) -> Result<Box<dyn PrivateUpload>> {
        Ok(Box::new(
            Self::put_stream(self, key, PutOptions::new().length_hint(length)).await?,
        ))
    }

    async fn hold(&self, name: &str) -> Result<Hold> {
        Ok(self.holds.hold(name))
    }

    async fn is_held(&self, name: &str) -> Result<bool> {
        Ok(self.holds.is_held(name))
    }

    async fn bucket_totals(&self) -> Result<BucketReport> {
        let totals = self.step(|engine| Ok(engine.index().totals().buckets.clone()))?;
        let is_exact = true;
        Ok(BucketReport { totals, is_exact })
    }

    async fn bucket_sizes(&self, prefix: &str) -> Result<BucketSizes> {
        self.step(|engine| Ok(engine.index().totals().buckets.sizes(prefix)))
    }

    async fn bucket_backlogs(&self) -> Result<BucketSizes> {
        self.step(|engine| Ok(engine.index().totals().buckets.backlogs()))
    }

    fn clocks(&self) -> Clocks {
        self.shared().config.clock.read()
    }

    async fn set_clock(&self, time: SystemTime) -> Result<()> {
        self.shared().config.clock.set(time);
        self.checkpoint().await
    }

    fn random(&self) -> &Random {
        &self.shared().random
    }

    fn workers(&self) -> &Workers {
        &self.shared().workers
    }
}
