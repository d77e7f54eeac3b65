//! The generator, against a target that can be told to lie.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use chunkserver::device::sim::{SimRack, SimSpec};
use chunkserver::{
    Batch, ChunkDownload, ChunkInfo, ChunkUpload, Chunks, DeleteOptions, Deletion, FlushToken,
    FormatOptions, GetOptions, ListOptions, Page, PoolInfo, PutOptions, Result, Status, Store,
    StoreOptions,
};
use clap::Parser;
use futures::Stream;
use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::cli::bench::chunks::OwnChunks;
use crate::cli::bench::generator::Generator;
use crate::cli::bench::load::{Load, Work};
use crate::cli::bench::payload::Payload;
use crate::cli::bench::row::Row;
use crate::cli::bench::target::Target;

const FLUSH_TIME: Duration = Duration::from_secs(100);

/// A store whose reads pass through `tamper`, and whose flushes are slow.
struct Tampered {
    store: Store,
    tamper: fn(&mut Vec<u8>),
    reads: Mutex<Vec<String>>,
}

struct TamperedDownload(ChunkInfo, Option<Bytes>);

impl Stream for TamperedDownload {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        Poll::Ready(self.1.take().map(Ok))
    }
}

impl ChunkDownload for TamperedDownload {
    fn chunk(&self) -> &ChunkInfo {
        &self.0
    }
}

#[async_trait]
impl Chunks for Tampered {
    async fn put_stream(&self, key: &str, options: PutOptions) -> Result<Box<dyn ChunkUpload>> {
        Chunks::put_stream(&self.store, key, options).await
    }

    async fn append_stream(
        &self,
        key: &str,
        at: u64,
        options: PutOptions,
    ) -> Result<Box<dyn ChunkUpload>> {
        Chunks::append_stream(&self.store, key, at, options).await
    }

    async fn write_stream(
        &self,
        key: &str,
        at: u64,
        options: PutOptions,
    ) -> Result<Box<dyn ChunkUpload>> {
        Chunks::write_stream(&self.store, key, at, options).await
    }

    async fn stat(&self, key: &str) -> Result<ChunkInfo> {
        Chunks::stat(&self.store, key).await
    }

    async fn list(&self, options: ListOptions) -> Result<Page> {
        Chunks::list(&self.store, options).await
    }

    async fn delete(&self, key: &str, options: DeleteOptions) -> Result<()> {
        Chunks::delete(&self.store, key, options).await
    }

    async fn delete_some(&self, prefix: &str, after: Option<&str>) -> Result<Deletion> {
        Chunks::delete_some(&self.store, prefix, after).await
    }

    async fn batch(&self, batch: Batch) -> Result<Vec<ChunkInfo>> {
        Chunks::batch(&self.store, batch).await
    }

    async fn info(&self) -> Result<PoolInfo> {
        Chunks::info(&self.store).await
    }

    async fn get_stream(&self, key: &str, options: GetOptions) -> Result<Box<dyn ChunkDownload>> {
        self.reads.lock().push(key.into());
        let mut data = self.store.get(key, options).await?.to_vec();
        (self.tamper)(&mut data);
        Ok(Box::new(TamperedDownload(
            self.store.stat(key).await?,
            Some(data.into()),
        )))
    }

    async fn flush(&self, token: Option<FlushToken>) -> Result<()> {
        tokio::time::sleep(FLUSH_TIME).await;
        self.store.flush(token).await
    }
}

impl Target for Tampered {
    async fn status(&self) -> Result<Status> {
        self.store.status().await
    }
}

async fn small_store() -> Store {
    let rack = SimRack::new(1);
    for number in 0..8 {
        rack.add(number.to_string(), SimSpec::new(64, 4 << 20));
    }
    Store::format(rack.clone(), FormatOptions::new())
        .await
        .unwrap();
    Store::open(rack, StoreOptions::new()).await.unwrap()
}

async fn sweep(
    store: &Store,
    flags: &str,
    tamper: fn(&mut Vec<u8>),
) -> (Vec<Row>, Arc<Generator<Tampered>>) {
    #[derive(Parser)]
    struct Flags {
        #[command(flatten)]
        load: Load,
    }
    let line = format!("bench --chunk-size 20000 --chunks 12 {flags}");
    let load = Flags::parse_from(line.split(' ')).load;
    let target = Tampered {
        store: store.clone(),
        tamper,
        reads: Mutex::default(),
    };
    let chunks = OwnChunks::new(target, "bench/a/", Payload::repeating());
    let generator = Generator::new(chunks, &load, CancellationToken::new());
    generator.adopt().await.unwrap();
    let mut rows = Vec::new();
    for step in load.steps().unwrap() {
        generator.prepare(step).await.unwrap();
        rows.push(generator.measure(step).await.unwrap());
    }
    (rows, generator)
}

#[tokio::test(start_paused = true)]
async fn every_kind_of_work_moves_the_bytes_that_were_asked_for() {
    let flags =
        "--rw write,randwrite,read,append,churn,mixed,randread --jobs 1,5 --io-size 8000 --ops 30";
    let (rows, _) = sweep(&small_store().await, flags, |_| {}).await;
    assert_eq!(rows.len(), 14);
    for row in rows {
        assert_eq!(row.first_error, None);
        let (ops, bytes) = match row.rw {
            Work::Write => (12, 12 * 20_000),
            Work::Read | Work::Append => (36, 12 * 20_000),
            Work::Churn => (30, 30 * 20_000),
            Work::Randread | Work::Randwrite => (30, 30 * 8000),
            Work::Mixed => {
                let writes = row.written_bytes / 20_000;
                assert!((1..20).contains(&writes), "{writes}");
                (writes + 3 * (30 - writes), 30 * 20_000)
            }
        };
        assert_eq!((row.ops, row.bytes), (ops, bytes), "{}", row.rw);
    }
}

#[tokio::test(start_paused = true)]
async fn without_comparing_only_a_wrong_length_is_an_error() {
    let flags = "--rw read --no-compare";
    let (rows, _) = sweep(&small_store().await, flags, |data| data[0] ^= 1).await;
    assert_eq!((rows[0].ops, rows[0].errors), (12, 0));
    let (rows, _) = sweep(&small_store().await, flags, |data| data.truncate(9)).await;
    assert_eq!((rows[0].ops, rows[0].errors), (0, 12));
}

#[tokio::test(start_paused = true)]
async fn wrong_missing_and_surplus_bytes_are_errors_and_count_for_nothing() {
    let store = small_store().await;
    let tampers: [fn(&mut Vec<u8>); 3] = [
        |data| *data.last_mut().unwrap() ^= 1,
        |data| data.truncate(data.len() - 1),
        |data| data.push(0),
    ];
    for tamper in tampers {
        let flags = "--rw read,randread,mixed --ops 12 --read-percent 100";
        for row in sweep(&store, flags, tamper).await.0 {
            assert_eq!((row.errors, row.bytes), (12, 0), "{}", row.rw);
            assert!(row.first_error.unwrap().starts_with("bench/a/"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn buffered_writes_are_timed_through_the_flush() {
    let (rows, _) = sweep(&small_store().await, "--rw write --buffered", |_| {}).await;
    assert!(rows[0].seconds >= FLUSH_TIME.as_secs_f64());
}

#[tokio::test(start_paused = true)]
async fn slow_writers_keep_to_their_rate() {
    let flags = "--rw write --writer-rate 10000";
    let (rows, _) = sweep(&small_store().await, flags, |_| {}).await;
    assert!((2000.0..2600.0).contains(&rows[0].p50_ms), "{rows:?}");
}

#[tokio::test(start_paused = true)]
async fn a_read_row_takes_each_chunk_once_and_not_in_the_order_written() {
    let (_, generator) = sweep(&small_store().await, "--jobs 1", |_| {}).await;
    let mut reads = generator.chunks.target.reads.lock().clone();
    let mut written = Vec::from_iter((0..12).map(|id| format!("bench/a/{id}")));
    assert_ne!(reads, written);
    reads.sort();
    written.sort();
    assert_eq!(reads, written);
}

#[tokio::test(start_paused = true)]
async fn a_later_run_verifies_kept_chunks_without_writing_them_again() {
    let store = small_store().await;
    sweep(&store, "--rw churn", |_| {}).await;
    let written = store.status().await.unwrap().written_bytes;
    let (rows, _) = sweep(&store, "--rw read", |_| {}).await;
    assert_eq!((rows[0].errors, rows[0].ops), (0, 12));
    assert_eq!(store.status().await.unwrap().written_bytes, written);
}

#[tokio::test(start_paused = true)]
async fn tidying_up_deletes_its_own_keys_and_no_others() {
    let store = small_store().await;
    let versions = async || {
        let page = store.list(ListOptions::new()).await.unwrap();
        BTreeMap::from_iter(
            page.chunks
                .into_iter()
                .map(|chunk| (chunk.key, chunk.version)),
        )
    };
    for key in ["bench/0", "bench/a", "bench/ab/0", "other"] {
        store.put(key, "theirs", PutOptions::new()).await.unwrap();
    }
    let before = versions().await;
    let (_, generator) = sweep(&store, "--rw write,append,churn --jobs 1,3", |_| {}).await;
    generator.chunks.delete_from(0).await.unwrap();
    assert_eq!(versions().await, before);

    store
        .put("bench/a/1", "theirs", PutOptions::new())
        .await
        .unwrap();
    let refusal = generator.chunks.delete_from(0).await.unwrap_err();
    assert!(refusal.to_string().contains("not written by a benchmark"));
    store.stat("bench/a/1").await.unwrap();
}
