//! The handle through which a cluster is used, and its calls on chunks.

use std::fmt;
use std::sync::Arc;
use std::time::SystemTime;

use async_trait::async_trait;
use tokio::task::JoinSet;

use super::catalog::chunks::{self, KeyRange};
use super::catalog::{Catalog, schema};
use super::clock::ClusterClock;
use super::commit::commit;
use super::download::Download;
use super::leases;
use super::names::Names;
use super::options::ClusterOptions;
use super::plan::Change;
use super::shared::Shared;
use super::tasks::{self, survey::Survey};
use super::transaction::{Scope, Transaction};
use super::upload::Upload;
use crate::api::no_such_key;
use crate::api::{Hold, Namespace, Position, Private, PrivateChunks, PrivateUpload};
use crate::{
    Batch, ChunkDownload, ChunkInfo, ChunkUpload, Chunks, Clocks, Condition, DeleteOptions,
    Deletion, FlushToken, GetOptions, ListOptions, Page, PoolId, PoolInfo, PutOptions, Result,
};

/// One step of deleting a prefix takes most locks, so it is kept short.
const DELETES_AT_ONCE: usize = 1000;
const DELETED_EXTENT_BYTES: i64 = 256 << 10;
/// The keys that are left are counted up to this many.
const REMAINING_MAX: i64 = 50_000;

/// A cheap `Clone + Send + Sync` handle to a cluster. Its calls on chunks are those of [`Chunks`].
///
/// Any number of processes may use one cluster at once. Its background work stops when the last
/// clone is dropped. Every write is durable when it returns, a buffered one too. The versions of a
/// key grow, also across a delete.
#[derive(Clone)]
pub struct Cluster {
    pub(super) shared: Arc<Shared>,
    pub(super) survey: Arc<Survey>,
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
    pub async fn connect(options: ClusterOptions) -> Result<Self> {
        options.check()?;
        let catalog = Catalog::new(&options)?;
        schema::migrate(&catalog).await?;
        let names = Names(
            catalog.run("select max(id) from cluster", &[]).await?[0]
                .get::<_, Option<_>>(0)
                .unwrap_or(0),
        );
        let clock = ClusterClock::load(&catalog).await?;
        let shared = Arc::new(Shared::new(options, catalog, names, clock));
        let survey = Arc::<Survey>::default();
        survey.run(&shared).await?;
        Ok(Self {
            _tasks: Arc::new(tasks::start(&shared, survey.clone())),
            shared,
            survey,
            namespace: Namespace::Public,
        })
    }

    pub(crate) fn memory_budget(&self) -> u64 {
        self.shared.options.memory_budget
    }

    fn upload(&self, key: &str, position: Position, options: PutOptions) -> Result<Box<Upload>> {
        Upload::start(&self.shared, self.namespace, key, position, options).map(Box::new)
    }

    /// Deletes those of the keys that exist, if all meet the condition. Returns how many.
    async fn delete_keys(&self, keys: &[String], condition: Condition) -> Result<usize> {
        let mut transaction = Transaction::begin(
            &self.shared,
            &Scope::changing(keys.iter().map(String::as_str)),
        )
        .await?;
        let found = &transaction.before.chunks;
        let checked = found
            .iter()
            .try_for_each(|(key, old)| condition.check(key, Some(old.info.version)));
        let changes = Vec::from_iter(found.keys().map(|key| Change {
            key: key.clone(),
            content: None,
        }));
        if checked.is_err() || changes.is_empty() {
            return transaction.refuse().await.and(checked).map(|()| 0);
        }
        transaction.store(&changes, false).await?;
        transaction.session.commit().await.map(|()| changes.len())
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
        self.namespace.check_key(key)?;
        let stored = chunks::find(&self.shared.catalog, key).await?;
        let range = options.range_in(key, stored.info.version, stored.info.length)?;
        Ok(Box::new(Download::start(&self.shared, stored, range)))
    }

    async fn stat(&self, key: &str) -> Result<ChunkInfo> {
        self.namespace.check_key(key)?;
        chunks::stat(&self.shared.catalog, key).await
    }

    async fn list(&self, options: ListOptions) -> Result<Page> {
        chunks::list(&self.shared.catalog, self.namespace, &options).await
    }

    async fn delete(&self, key: &str, options: DeleteOptions) -> Result<()> {
        self.namespace.check_key(key)?;
        match self
            .delete_keys(&[key.into()], Condition::at(options.if_version))
            .await?
        {
            0 => Err(no_such_key(key)),
            _ => Ok(()),
        }
    }

    async fn delete_some(&self, prefix: &str, after: Option<&str>) -> Result<Deletion> {
        let KeyRange { start, end } = KeyRange::new(self.namespace, prefix, after);
        let sql = "
            select array(
                    select key from (
                        select key, sum(octet_length(extents)) over (order by key) - octet_length(extents) as before
                        from (select * from chunks where key >= $1 and key < $2 order by key limit $3) page
                    ) sized where before < $5 order by key
                ),
                (select count(*) from (select from chunks where key >= $1 and key < $2 order by key limit $4) counted)";
        let rows = self
            .shared
            .catalog
            .read(
                sql,
                &[
                    &start,
                    &end,
                    &(DELETES_AT_ONCE as i64),
                    &REMAINING_MAX,
                    &DELETED_EXTENT_BYTES,
                ],
            )
            .await?;
        let keys = Vec::from_iter(
            rows[0]
                .get::<_, Vec<&[u8]>>(0)
                .into_iter()
                .map(chunks::text),
        );
        let remaining = rows[0].get::<_, i64>(1) as u64 - keys.len() as u64;
        let deleted = self.delete_keys(&keys, Condition::Always).await? as u64;
        Ok(Deletion {
            deleted,
            remaining,
            next: keys.last().filter(|_| remaining > 0).cloned(),
        })
    }

    async fn batch(&self, batch: Batch) -> Result<Vec<ChunkInfo>> {
        batch.check_limits(self.namespace, None)?;
        commit(&self.shared, self.namespace, None, None, &batch).await
    }

    async fn flush(&self, _: Option<FlushToken>) -> Result<()> {
        Ok(())
    }

    async fn info(&self) -> Result<PoolInfo> {
        let (shared, view) = (&self.shared, self.shared.view());
        let live_bytes: i64 = shared
            .catalog
            .run("select sum(bytes)::bigint from totals", &[])
            .await?[0]
            .get(0);
        Ok(PoolInfo {
            pool_id: PoolId(u128::from(shared.names.0 as u64)),
            data_shards: view.data_shards,
            parity_shards: view.parity_shards,
            writable_bytes: view
                .capacity_bytes()
                .saturating_sub(live_bytes as u64)
                .min(view.free_bytes()),
        })
    }

    fn private(&self, _: Private) -> Option<Arc<dyn PrivateChunks>> {
        Some(Arc::new(Self {
            namespace: Namespace::Private,
            ..self.clone()
        }))
    }
}

#[async_trait]
impl PrivateChunks for Cluster {
    async fn look_up(&self, keys: &[&str], _: crate::api::Purpose) -> Result<crate::api::Lookup> {
        let bytes = Vec::from_iter(keys.iter().map(|key| key.as_bytes()));
        let sql = "select * from chunks where key = any($1)";
        let rows = self.shared.catalog.read(sql, &[&bytes]).await?;
        let found = Vec::from_iter(rows.iter().map(chunks::info));
        let find = |key: &&str| Some(found.iter().find(|info| info.key == *key)?.clone().into());
        Ok(crate::api::Lookup {
            chunks: keys.iter().map(find).collect(),
            basis: Default::default(),
        })
    }

    fn random(&self) -> &crate::runtime::random::Random {
        &self.shared.random
    }

    fn workers(&self) -> &crate::runtime::worker::Workers {
        &self.shared.workers
    }

    async fn start_put(&self, key: &str, length: u64) -> Result<Box<dyn PrivateUpload>> {
        Ok(self.upload(
            key,
            Position::Replace,
            PutOptions::new().length_hint(length),
        )?)
    }

    async fn hold(&self, name: &str) -> Result<Hold> {
        Ok(Arc::new(
            self.shared
                .leases
                .take_now(&self.shared.catalog, name.as_bytes())
                .await?,
        ))
    }

    async fn is_held(&self, name: &str) -> Result<bool> {
        leases::is_held(&self.shared.catalog, name.as_bytes()).await
    }

    fn clocks(&self) -> Clocks {
        self.shared.clock.read()
    }

    async fn set_clock(&self, time: SystemTime) -> Result<()> {
        self.shared.clock.set(&self.shared.catalog, time).await
    }
}
