//! The handle through which a cluster is used, and its calls on chunks.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use tokio::task::JoinSet;

use super::catalog::{FoundChunks, Leased};
use super::commit;
use super::download::ChunkLocation;
use super::log::admission;
use super::options::ClusterOptions;
use super::shared::Shared;
use super::survey;
use super::tasks::{self, presence};
use super::upload::Upload;
use crate::api::{Namespace, Position, no_such_key};
use crate::meta::{BucketReport, BucketSizes, KeyRange, Write};
use crate::private::{Found, Hold, Location, Lookup, PrivateChunks, PrivateUpload, Purpose};
use crate::runtime::random::Random;
use crate::runtime::worker::Workers;
use crate::{
    Batch, ChunkDownload, ChunkInfo, ChunkUpload, Chunks, Clocks, Condition, DeleteOptions,
    Deletion, FlushToken, GetOptions, ListOptions, Page, PoolInfo, PutOptions, Result, Version,
};

/// A cheap `Clone + Send + Sync` handle to a cluster. Its calls on chunks are those of [`Chunks`].
///
/// Any number of processes may use one cluster at once. Its background work stops when the last
/// clone is dropped. Every write is durable when it returns, a buffered one too. The versions of a
/// key grow, also across a delete.
#[derive(Clone)]
pub struct Cluster {
    pub(super) shared: Arc<Shared>,
    namespace: Namespace,
    _tasks: Arc<JoinSet<()>>,
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").finish_non_exhaustive()
    }
}

impl Cluster {
    /// Connects to the catalog, brings its schema up to date, and looks at each node once.
    /// `NewerFormat` if a later release has changed the schema.
    ///
    /// It also connects to a catalog that is a copy, or is behind the log on the nodes. Calls on chunks
    /// then fail, and [`status`](Self::status) says why.
    pub async fn connect(options: ClusterOptions) -> Result<Self> {
        let shared = Arc::new(Shared::connect(options).await?);
        survey::run(&shared).await?;
        // The workers repeat these steps, and report their failures.
        if admission::check(&shared).await.is_ok() {
            survey::run(&shared).await?;
            if shared.options.has_upkeep() {
                let _ = presence::report(&shared).await;
            }
        }
        Ok(Self {
            _tasks: Arc::new(tasks::start(&shared)),
            shared,
            namespace: Namespace::Public,
        })
    }

    /// The same calls on the crate's own keys.
    pub(crate) fn private(&self) -> Arc<dyn PrivateChunks> {
        Arc::new(Self {
            namespace: Namespace::Private,
            ..self.clone()
        })
    }

    pub(crate) fn memory_budget(&self) -> u64 {
        self.shared.options.memory_budget
    }

    fn upload(&self, key: &str, position: Position, options: PutOptions) -> Result<Box<Upload>> {
        Upload::start(&self.shared, self.namespace, key, position, options).map(Box::new)
    }

    async fn find(&self, key: &str, purpose: Purpose) -> Result<Found> {
        let found = self.look_up(&[key], purpose).await?.chunks.pop();
        found.flatten().ok_or_else(|| no_such_key(key))
    }
}

#[async_trait]
impl Chunks for Cluster {
    async fn put_stream(&self, key: &str, options: PutOptions) -> Result<Box<dyn ChunkUpload>> {
        Ok(self.upload(key, Position::Replace, options)?)
    }

    async fn append_stream(
        &self,
        key: &str,
        at: u64,
        options: PutOptions,
    ) -> Result<Box<dyn ChunkUpload>> {
        Ok(self.upload(key, Position::Append(at), options)?)
    }

    async fn write_stream(
        &self,
        key: &str,
        at: u64,
        options: PutOptions,
    ) -> Result<Box<dyn ChunkUpload>> {
        Ok(self.upload(key, Position::Overwrite(at), options)?)
    }

    async fn get_stream(&self, key: &str, options: GetOptions) -> Result<Box<dyn ChunkDownload>> {
        let found = self.find(key, Purpose::Download).await?;
        let range = options.range_in(key, found.info.version, found.info.length)?;
        found.download(self, range).await
    }

    async fn stat(&self, key: &str) -> Result<ChunkInfo> {
        Ok(self.find(key, Purpose::Describe).await?.info)
    }

    async fn list(&self, options: ListOptions) -> Result<Page> {
        Ok(self.list_together(&[options]).await?.remove(0))
    }

    async fn delete(&self, key: &str, options: DeleteOptions) -> Result<()> {
        self.namespace.check_key(key)?;
        match commit::delete(
            &self.shared,
            &[key.into()],
            Condition::at(options.if_version),
        )
        .await?
        {
            0 => Err(no_such_key(key)),
            _ => Ok(()),
        }
    }

    async fn delete_some(&self, prefix: &str, after: Option<&str>) -> Result<Deletion> {
        let range = KeyRange::new(self.namespace, prefix).after(after);
        let (keys, remaining) = self.shared.catalog.keys_to_delete(&range).await?;
        Ok(Deletion {
            deleted: commit::delete(&self.shared, &keys, Condition::Always).await? as u64,
            remaining,
            next: keys.last().filter(|_| remaining > 0).cloned(),
        })
    }

    async fn batch(&self, batch: Batch) -> Result<Vec<ChunkInfo>> {
        batch.check_limits(self.namespace, None)?;
        let write = Write {
            namespace: self.namespace,
            draft: None,
            batch: &batch,
        };
        commit::commit(&self.shared, write, None).await
    }

    async fn flush(&self, _: Option<FlushToken>) -> Result<()> {
        Ok(())
    }

    async fn info(&self) -> Result<PoolInfo> {
        let shared = &self.shared;
        let view = shared.view();
        let live_bytes = shared.live_bytes_now().await?;
        Ok(PoolInfo {
            pool_id: shared.names.id(),
            data_shards: view.data_shards,
            parity_shards: view.parity_shards,
            writable_bytes: view.writable_bytes(live_bytes),
            has_unreadable_data: false,
        })
    }
}

#[async_trait]
impl PrivateChunks for Cluster {
    async fn look_up(&self, keys: &[&str], purpose: Purpose) -> Result<Lookup> {
        keys.iter()
            .try_for_each(|key| self.namespace.check_key(key))?;
        let FoundChunks {
            chunks,
            blobs,
            basis,
        } = self.shared.catalog.look_up(keys, purpose).await?;
        let blobs = Arc::<[_]>::from(blobs);
        let find = |key: &&str| {
            let chunk = chunks.iter().find(|chunk| chunk.info.key == *key)?;
            let locate = || -> Arc<dyn Location> {
                Arc::new(ChunkLocation {
                    shared: self.shared.clone(),
                    extents: chunk.extents.clone(),
                    blobs: blobs.clone(),
                })
            };
            Some(Found {
                info: chunk.info.clone(),
                location: (purpose == Purpose::Download).then(locate),
            })
        };
        let chunks = keys.iter().map(find).collect();
        Ok(Lookup { chunks, basis })
    }

    async fn list_together(&self, listings: &[ListOptions]) -> Result<Vec<Page>> {
        self.shared.catalog.list(self.namespace, listings).await
    }

    async fn start_put(&self, key: &str, length: u64) -> Result<Box<dyn PrivateUpload>> {
        Ok(self.upload(
            key,
            Position::Replace,
            PutOptions::new().length_hint(length),
        )?)
    }

    async fn hold(&self, name: &str) -> Result<Hold> {
        if self.is_read_only() {
            return Ok(Arc::new(()));
        }
        let lease = self.shared.leases.take_now(Leased::Name(name.into()));
        Ok(Arc::new(lease.await?))
    }

    async fn is_held(&self, name: &str) -> Result<bool> {
        self.shared
            .catalog
            .is_leased(&Leased::Name(name.into()))
            .await
    }

    async fn bucket_totals(&self) -> Result<BucketReport> {
        self.shared.catalog.bucket_totals().await
    }

    async fn bucket_sizes(&self, prefix: &str) -> Result<BucketSizes> {
        let shared = &self.shared;
        shared.bucket_sizes.read(&*shared.catalog, prefix).await
    }

    async fn bucket_backlogs(&self) -> Result<BucketSizes> {
        self.shared.catalog.bucket_backlogs().await
    }

    fn clocks(&self) -> Clocks {
        self.shared.clock.read()
    }

    async fn set_clock(&self, time: SystemTime) -> Result<()> {
        self.shared.check_writable()?;
        self.shared.clock.set(time).await
    }

    fn is_read_only(&self) -> bool {
        self.shared.gate.is_read_only
    }

    fn restored_below(&self) -> Version {
        let report = self.shared.log.last_report();
        Version(report.map_or(u64::MAX, |report| report.state.home_version as u64))
    }

    fn random(&self) -> &Random {
        &self.shared.random
    }

    fn workers(&self) -> &Workers {
        &self.shared.workers
    }
}
