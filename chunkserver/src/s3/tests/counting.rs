//! A back end that notes the calls on it, and behaves in some ways like a cluster.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::SystemTime;

use async_trait::async_trait;
use bytes::Bytes;
use futures::Stream;
use parking_lot::Mutex;

use super::rig::{Rig, resources};
use crate::api::Basis;
use crate::meta::{BucketReport, BucketSizes};
use crate::private::{Found, Hold, Location, Lookup, PrivateChunks, PrivateUpload, Purpose};
use crate::runtime::random::Random;
use crate::runtime::worker::Workers;
use crate::s3::Front;
use crate::s3::model::names::{Kind, ObjectName};
use crate::{
    Batch, ChunkDownload, ChunkInfo, ChunkUpload, Chunks, Clocks, DeleteOptions, Deletion, Error,
    ErrorKind, FlushToken, GetOptions, ListOptions, Page, PoolInfo, PutOptions, Receipt, Result,
};

/// The calls of a small put.
pub const PUT: [&str; 3] = ["Prepare", "start_put", "try_finish on a basis"];
/// Of a lookup that a failover has undone.
const OLD_BASIS: Basis = Basis(7);

/// Notes each call, and passes it on. Like a cluster, it says where the bytes of a chunk are.
#[derive(Clone)]
pub struct Counting {
    inner: Arc<dyn PrivateChunks>,
    calls: Arc<Mutex<Vec<String>>>,
    /// The calls on the records of keys, which all requests share. They are not in `calls`.
    pub key_calls: Arc<Mutex<usize>>,
    /// What the next unconfirmed lookup finds, in place of the truth.
    pub undone: Arc<Mutex<Option<Vec<Option<Found>>>>>,
    /// The sums are reported as those of a cluster that is counting its buckets.
    pub is_recounting: Arc<Mutex<bool>>,
}

impl Counting {
    pub async fn rig() -> (Rig, Self) {
        let mut rig = Rig::new().await;
        let counting = Self {
            inner: rig.backend.clone(),
            calls: Arc::default(),
            key_calls: Arc::default(),
            undone: Arc::default(),
            is_recounting: Arc::default(),
        };
        rig.front = Front::new(Arc::new(counting.clone()), resources()).unwrap();
        // A server reads the records of the store key at its start.
        rig.front.vault().tend(false).await.unwrap();
        (rig, counting)
    }

    fn note(&self, call: &str) -> &dyn PrivateChunks {
        self.calls.lock().push(call.into());
        &*self.inner
    }

    /// Like `note`, for a read of the chunk or the prefix `key`.
    fn note_read(&self, call: &str, key: &str) -> &dyn PrivateChunks {
        if ![Kind::Key, Kind::Revocation]
            .map(Kind::prefix)
            .contains(&key.into())
        {
            return self.note(call);
        }
        *self.key_calls.lock() += 1;
        &*self.inner
    }

    pub async fn during<T>(&self, request: impl IntoFuture<Output = T>) -> (T, Vec<String>) {
        self.calls.lock().clear();
        let reply = request.await;
        (reply, self.calls.lock().clone())
    }

    /// What a put of `/box/a` would look up now.
    pub async fn records(&self) -> Vec<Option<Found>> {
        let name = ObjectName::new("box", "a").unwrap();
        let bucket = crate::s3::model::bucket::chunk_key("box");
        let keys = [&*bucket, &name.current(), &name.head()];
        self.inner
            .look_up(&keys, Purpose::Describe)
            .await
            .unwrap()
            .chunks
    }
}

#[async_trait]
impl Chunks for Counting {
    async fn put_stream(&self, key: &str, options: PutOptions) -> Result<Box<dyn ChunkUpload>> {
        self.note("put").put_stream(key, options).await
    }

    async fn append_stream(
        &self,
        key: &str,
        at: u64,
        options: PutOptions,
    ) -> Result<Box<dyn ChunkUpload>> {
        self.note("append").append_stream(key, at, options).await
    }

    async fn write_stream(
        &self,
        key: &str,
        at: u64,
        options: PutOptions,
    ) -> Result<Box<dyn ChunkUpload>> {
        self.note("write").write_stream(key, at, options).await
    }

    async fn get_stream(&self, key: &str, options: GetOptions) -> Result<Box<dyn ChunkDownload>> {
        self.note("get").get_stream(key, options).await
    }

    async fn stat(&self, key: &str) -> Result<ChunkInfo> {
        self.note("stat").stat(key).await
    }

    async fn list(&self, options: ListOptions) -> Result<Page> {
        self.note_read("list", &options.prefix).list(options).await
    }

    async fn delete(&self, key: &str, options: DeleteOptions) -> Result<()> {
        self.note("delete").delete(key, options).await
    }

    async fn delete_some(&self, prefix: &str, after: Option<&str>) -> Result<Deletion> {
        self.note("delete_some").delete_some(prefix, after).await
    }

    async fn batch(&self, batch: Batch) -> Result<Vec<ChunkInfo>> {
        self.note("batch").batch(batch).await
    }

    async fn flush(&self, token: Option<FlushToken>) -> Result<()> {
        self.note("flush").flush(token).await
    }

    async fn info(&self) -> Result<PoolInfo> {
        self.note("info").info().await
    }
}

#[async_trait]
impl PrivateChunks for Counting {
    async fn look_up(&self, keys: &[&str], purpose: Purpose) -> Result<Lookup> {
        let mut lookup = self
            .note_read(&format!("{purpose:?}"), keys[0])
            .look_up(keys, purpose)
            .await?;
        if let Some(chunks) = self.undone.lock().take_if(|_| purpose == Purpose::Prepare) {
            lookup.chunks = chunks;
            lookup.basis = OLD_BASIS;
        }
        if purpose == Purpose::Download {
            for found in lookup.chunks.iter_mut().flatten() {
                let bytes = self.inner.get(&found.info.key, GetOptions::new()).await?;
                found.location = Some(Arc::new(bytes));
            }
        }
        Ok(lookup)
    }

    async fn list_together(&self, listings: &[ListOptions]) -> Result<Vec<Page>> {
        self.note("list").list_together(listings).await
    }

    async fn start_put(&self, key: &str, length: u64) -> Result<Box<dyn PrivateUpload>> {
        let upload = self.note("start_put").start_put(key, length).await?;
        Ok(Box::new(CountedUpload(upload, self.clone())))
    }

    async fn hold(&self, name: &str) -> Result<Hold> {
        self.note("hold").hold(name).await
    }

    async fn is_held(&self, name: &str) -> Result<bool> {
        self.note("is_held").is_held(name).await
    }

    async fn bucket_totals(&self) -> Result<BucketReport> {
        let mut report = self.note("bucket_totals").bucket_totals().await?;
        report.is_exact &= !*self.is_recounting.lock();
        Ok(report)
    }

    async fn bucket_sizes(&self, prefix: &str) -> Result<BucketSizes> {
        self.note("bucket_sizes").bucket_sizes(prefix).await
    }

    async fn bucket_backlogs(&self) -> Result<BucketSizes> {
        self.note("bucket_backlogs").bucket_backlogs().await
    }

    fn clocks(&self) -> Clocks {
        self.inner.clocks()
    }

    async fn set_clock(&self, time: SystemTime) -> Result<()> {
        self.note("set_clock").set_clock(time).await
    }

    fn random(&self) -> &Random {
        self.inner.random()
    }

    fn workers(&self) -> &Workers {
        self.inner.workers()
    }
}

struct CountedUpload(Box<dyn PrivateUpload>, Counting);

#[async_trait]
impl ChunkUpload for CountedUpload {
    async fn write(&mut self, data: Bytes) -> Result<()> {
        self.0.write(data).await
    }

    async fn flush_hint(&mut self) -> Result<()> {
        self.0.flush_hint().await
    }

    fn set_attribute(&mut self, name: &str, value: &str) {
        self.0.set_attribute(name, value);
    }

    fn crc32c(&self) -> u32 {
        self.0.crc32c()
    }

    async fn finish(self: Box<Self>) -> Result<Receipt> {
        self.1.note("finish");
        self.0.finish().await
    }
}

#[async_trait]
impl PrivateUpload for CountedUpload {
    async fn try_finish(&mut self, options: PutOptions) -> Result<Receipt> {
        let basis = options.batch.basis;
        self.1.note(basis.map_or("try_finish", |_| PUT[2]));
        if basis == Some(OLD_BASIS) {
            return Err(Error::new(ErrorKind::ConditionFailed, "a failover"));
        }
        self.0.try_finish(options).await
    }
}

impl Location for Bytes {
    fn download(&self, chunk: &ChunkInfo, range: Range<u64>) -> Box<dyn ChunkDownload> {
        let piece = self.slice(range.start as usize..range.end as usize);
        Box::new(OnePiece(chunk.clone(), Some(piece)))
    }
}

struct OnePiece(ChunkInfo, Option<Bytes>);

impl Stream for OnePiece {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Poll::Ready(self.1.take().map(Ok))
    }
}

impl ChunkDownload for OnePiece {
    fn chunk(&self) -> &ChunkInfo {
        &self.0
    }
}
