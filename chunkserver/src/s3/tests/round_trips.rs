//! How many calls a request makes on its back end, each of which is a round trip in a cluster.

use std::ops::Range;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use futures::{FutureExt, Stream};
use parking_lot::Mutex;

use super::damage::EXPIRE;
use super::policies::statement;
use super::request::iso_time;
use super::rig::{Rig, resources};
use crate::api::Basis;
use crate::meta::{BucketReport, BucketSizes};
use crate::private::{Found, Hold, Location, Lookup, PrivateChunks, PrivateUpload, Purpose};
use crate::runtime::random::Random;
use crate::runtime::worker::Workers;
use crate::s3::Front;
use crate::s3::model::names::{Kind, ObjectName};
use crate::s3::model::record::{DAY, now};
use crate::{
    Batch, ChunkDownload, ChunkInfo, ChunkUpload, Chunks, Clocks, DeleteOptions, Deletion, Error,
    ErrorKind, FlushToken, GetOptions, ListOptions, Page, PoolInfo, PutOptions, Receipt, Result,
};

const PUT: [&str; 3] = ["Prepare", "start_put", "try_finish on a basis"];
/// Of a lookup that a failover has undone.
const OLD_BASIS: Basis = Basis(7);

/// Notes each call, and passes it on. Like a cluster, it says where the bytes of a chunk are.
#[derive(Clone)]
struct Counting {
    inner: Arc<dyn PrivateChunks>,
    calls: Arc<Mutex<Vec<String>>>,
    /// The calls on the records of keys, which all requests share. They are not in `calls`.
    key_calls: Arc<Mutex<usize>>,
    /// What the next unconfirmed lookup finds, in place of the truth.
    undone: Arc<Mutex<Option<Vec<Option<Found>>>>>,
}

impl Counting {
    async fn rig() -> (Rig, Self) {
        let mut rig = Rig::new().await;
        let counting = Self {
            inner: rig.backend.clone(),
            calls: Arc::default(),
            key_calls: Arc::default(),
            undone: Arc::default(),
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

    async fn during<T>(&self, request: impl IntoFuture<Output = T>) -> (T, Vec<String>) {
        self.calls.lock().clear();
        let reply = request.await;
        (reply, self.calls.lock().clone())
    }

    /// What a put of `/box/a` would look up now.
    async fn records(&self) -> Vec<Option<Found>> {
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
        self.note("bucket_totals").bucket_totals().await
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

async fn assert_read_in_one_lookup(rig: &Rig, counting: &Counting, url: &str, body: &str) {
    let (reply, calls) = counting.during(rig.call(&format!("GET {url}"))).await;
    assert_eq!(reply.ok().body, body, "{url}");
    assert_eq!(calls, ["Download"], "{url}");
    let (reply, calls) = counting.during(rig.call(&format!("HEAD {url}"))).await;
    assert_eq!(reply.ok().header("content-length"), body.len().to_string());
    assert_eq!(calls, ["Describe"], "{url}");
}

#[tokio::test(start_paused = true)]
async fn a_get_or_a_head_makes_one_lookup_behind_any_history() {
    let (rig, counting) = Counting::rig().await;
    rig.call("PUT /box/a").body("first").await.ok();
    assert_read_in_one_lookup(&rig, &counting, "/box/a", "first").await;
    rig.set_versioning("Enabled").await;
    assert_read_in_one_lookup(&rig, &counting, "/box/a?versionId=null", "first").await;
    let mut ids = Vec::new();
    for number in 0..8 {
        rig.call("DELETE /box/a").await.ok();
        ids.push(
            rig.call("PUT /box/a")
                .body(number.to_string())
                .await
                .version(),
        );
    }
    for status in ["Enabled", "Suspended"] {
        rig.set_versioning(status).await;
        assert_read_in_one_lookup(&rig, &counting, "/box/a", "7").await;
        for (number, id) in ids.iter().enumerate() {
            let url = format!("/box/a?versionId={id}");
            assert_read_in_one_lookup(&rig, &counting, &url, &number.to_string()).await;
        }
    }
    // Only the head says under which id an older `null` version lies.
    let (reply, calls) = counting.during(rig.call("GET /box/a?versionId=null")).await;
    assert_eq!(reply.body, "first");
    assert_eq!(calls, ["Download"; 2]);

    rig.call("DELETE /box/a").await.ok();
    let url = format!("/box/a?versionId={}", ids[0]);
    assert_read_in_one_lookup(&rig, &counting, &url, "0").await;
    let (reply, calls) = counting.during(rig.call("GET /box/a")).await;
    assert_eq!(reply.header("x-amz-version-id"), "null");
    reply.refused("NoSuchKey");
    assert_eq!(calls, ["Download"]);
}

#[tokio::test(start_paused = true)]
async fn a_put_makes_one_lookup_and_one_write() {
    let (rig, counting) = Counting::rig().await;
    let put = async |case: &str, headers: &[(&str, &str)]| {
        let mut request = rig.call("PUT /box/a").body(case.to_owned());
        for (name, value) in headers {
            request = request.header(name, value);
        }
        let (reply, calls) = counting.during(request).await;
        assert_eq!(calls, PUT, "{case}");
        assert_read_in_one_lookup(&rig, &counting, "/box/a", case).await;
        reply.ok()
    };
    put("a new key", &[("if-none-match", "*")]).await;
    put("an overwrite", &[]).await;
    rig.set_versioning("Suspended").await;
    put("suspended", &[]).await;
    rig.enable_lock().await;
    put("the first named version", &[]).await;
    put("behind older versions", &[]).await;
    rig.call("DELETE /box/a").await.ok();
    let id = put("over a delete marker", &[]).await.version();
    rig.call(&format!("DELETE /box/a?versionId={id}"))
        .await
        .ok();
    put("over a marker that has come to the front again", &[]).await;
    let until = iso_time(now() + DAY);
    let lock = [
        ("x-amz-object-lock-mode", "COMPLIANCE"),
        ("x-amz-object-lock-retain-until-date", &until),
    ];
    put("locked", &lock).await;
    rig.set_rule("box", EXPIRE).await;
    rig.call("HEAD /box/a").await.ok();
    let reply = put("with cached rules", &[]).await;
    assert!(reply.headers.contains_key("x-amz-expiration"));
    rig.set_policy(&[statement("Deny", "*", "s3:*", &["/secret/*"])])
        .await;
    rig.call("HEAD /box/a").await.ok();
    put("with a cached policy", &[]).await;
}

#[tokio::test(start_paused = true)]
async fn a_quota_costs_its_own_puts_one_call_and_other_puts_none() {
    let (rig, counting) = Counting::rig().await;
    let with_sizes = ["Prepare", "bucket_sizes", PUT[1], PUT[2]];
    for (pattern, expected) in [("other*", &PUT[..]), ("box", &with_sizes)] {
        rig.set_quota(pattern, Some(1 << 20)).await;
        rig.call("PUT /box/a").await.ok();
        let (reply, calls) = counting.during(rig.call("PUT /box/a")).await;
        reply.ok();
        assert_eq!(calls, expected);
    }
}

#[tokio::test(start_paused = true)]
async fn no_put_is_refused_by_a_lookup_that_a_failover_has_undone() {
    let (rig, counting) = Counting::rig().await;
    rig.call("PUT /box/a").await.ok();
    let with_object = counting.records().await;
    for undone in [with_object, vec![None; 3]] {
        rig.call("DELETE /box/a").await.ok();
        *counting.undone.lock() = Some(undone);
        let put = rig.call("PUT /box/a").header("if-none-match", "*");
        let (reply, calls) = counting.during(put).await;
        reply.ok();
        assert_eq!(calls, ["Prepare", "Describe", "start_put", "try_finish"]);
    }
}

#[tokio::test(start_paused = true)]
async fn no_put_is_admitted_by_settings_that_a_failover_has_undone() {
    let (rig, counting) = Counting::rig().await;
    rig.enable_lock().await;
    let with_lock = counting.records().await;
    rig.call("DELETE /box").await.ok();
    rig.call("PUT /box").await.ok();
    *counting.undone.lock() = Some(with_lock);
    let put = rig
        .call("PUT /box/a")
        .header("x-amz-object-lock-legal-hold", "ON");
    put.await.refused("InvalidRequest");
    rig.call("GET /box/a").await.refused("NoSuchKey");
}

#[tokio::test(start_paused = true)]
async fn a_policy_costs_a_lookup_only_where_a_request_depends_on_its_allow() {
    let (rig, counting) = Counting::rig().await;
    rig.call("PUT /box/a").await.ok();
    rig.publish(&[statement("Allow", "*", "s3:GetObject", &["/*"])])
        .await;
    rig.call("HEAD /box/a").await.ok();
    for (line, key, expected) in [
        ("GET /box/a", None, &["Describe", "Download"][..]),
        ("DELETE /box?policy", None, &[]),
        ("GET /box", Some("read"), &["Describe", "list"]),
        ("DELETE /box/a", Some("write"), &["Describe", "batch"]),
    ] {
        let (_, calls) = counting.during(rig.call(line).send_by(key)).await;
        assert_eq!(calls, expected, "{line}");
    }
}

#[tokio::test(start_paused = true)]
async fn keys_cost_a_lookup_a_second_and_strangers_ten_and_an_idle_front_none() {
    let (rig, counting) = Counting::rig().await;
    let key = rig.create_key("team", None).await;
    rig.call("HEAD /box").await.ok();
    let take_count = || std::mem::take(&mut *counting.key_calls.lock());
    let pause = || tokio::time::sleep(Duration::from_millis(20));
    take_count();
    for _ in 0..150 {
        pause().await;
        rig.call("HEAD /box").with_key(&key).await.ok();
    }
    assert_eq!(take_count(), 3);

    for number in 0..150 {
        pause().await;
        let stranger = || rig.call("HEAD /box").by(format!("guess{number}").leak());
        // This one leaves as soon as it has to wait.
        stranger().into_future().now_or_never();
        stranger().await.key_refused("unknown");
    }
    assert_eq!(take_count(), 30);

    let idle = tokio::time::timeout(Duration::from_secs(60), rig.front.keep_up());
    idle.await.unwrap_err();
    assert_eq!(take_count(), 0);
}
