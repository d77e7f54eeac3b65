//! A gateway's links to the nodes and to the catalog, through the switchboard.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};

use async_trait::async_trait;
use bytes::Bytes;
use chunkserver::testing::{Network, NodeLink, Wire};
use chunkserver::{
    Batch, ChunkDownload, ChunkInfo, ChunkUpload, Chunks, DeleteOptions, Deletion, Error,
    ErrorKind, FlushToken, GetOptions, ListOptions, Page, PoolInfo, PutOptions, Receipt, Result,
    Status, Store,
};
use futures::stream::{self, BoxStream};
use futures::{Stream, StreamExt, TryStreamExt};

use super::hosts::Host;
use super::intake::Buffered;
use super::switchboard::{End, Switchboard};

/// The pieces of a download end elsewhere than the cells of a shard.
const PIECE_BYTES: usize = 100_000;
/// An upload runs ahead of its host by so many pieces.
const BUFFERED_PIECES: usize = 2;

/// All hosts that there have been, by number.
pub type Hosts = Arc<Mutex<Vec<Arc<Host>>>>;

#[derive(Clone)]
pub struct Links {
    pub switchboard: Switchboard,
    pub gateway: End,
    pub hosts: Hosts,
}

#[async_trait]
impl Wire for Links {
    async fn cross(&self) -> Result<()> {
        self.switchboard.cross([self.gateway, End::Catalog]).await
    }
}

#[async_trait]
impl Network for Links {
    fn link(&self, url: &str, _: bool) -> Result<Arc<dyn NodeLink>> {
        let hosts = self.hosts.lock().expect("nothing panics under this lock");
        let host = hosts.iter().find(|host| host.url == url);
        let host = host
            .ok_or_else(|| Error::new(ErrorKind::InvalidArgument, format!("there is no {url}")))?;
        Ok(Arc::new(Link {
            switchboard: self.switchboard.clone(),
            ends: [self.gateway, End::Node(host.number)],
            host: host.clone(),
        }))
    }

    async fn connect(&self, url: &str) -> Result<Arc<dyn NodeLink>> {
        let link = self.link(url, false)?;
        link.info().await.map(|_| link)
    }
}

#[derive(Clone)]
struct Link {
    switchboard: Switchboard,
    ends: [End; 2],
    host: Arc<Host>,
}

impl Link {
    async fn cross(&self) -> Result<()> {
        self.switchboard.cross(self.ends).await
    }

    async fn call<T, F>(&self, call: impl FnOnce(Store) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        self.cross().await?;
        let outcome = self.host.call(call).await;
        self.cross().await.and(outcome)
    }
}

fn not_for_gateways<T>() -> Result<T> {
    panic!("a gateway has made a call that the simulated link does not carry")
}

#[async_trait]
impl NodeLink for Link {
    fn url(&self) -> &str {
        &self.host.url
    }

    async fn status(&self) -> Result<Status> {
        self.call(|store| async move { store.status().await }).await
    }
}

#[async_trait]
impl Chunks for Link {
    async fn put_stream(&self, key: &str, options: PutOptions) -> Result<Box<dyn ChunkUpload>> {
        if key.contains("/l/") && self.switchboard.refuses_records() {
            return Err(Error::new(ErrorKind::Unavailable, "no record gets through"));
        }
        Ok(Box::new(Upload {
            link: self.clone(),
            key: key.into(),
            options,
            pieces: Vec::new(),
            buffered: Buffered::default(),
        }))
    }

    async fn get_stream(&self, key: &str, options: GetOptions) -> Result<Box<dyn ChunkDownload>> {
        let key = key.to_owned();
        let read = |store: Store| async move {
            let download = store.get_stream(&key, options).await?;
            let chunk = download.chunk().clone();
            let pieces: Vec<Bytes> = download.try_collect().await?;
            Ok((chunk, Bytes::from(pieces.concat())))
        };
        let (chunk, bytes) = self.call(read).await?;
        let link = self.clone();
        let pieces = stream::iter((0..bytes.len()).step_by(PIECE_BYTES)).then(move |start| {
            let link = link.clone();
            let piece = bytes.slice(start..bytes.len().min(start + PIECE_BYTES));
            async move { link.cross().await.map(|()| piece) }
        });
        Ok(Box::new(Download {
            chunk,
            pieces: pieces.boxed(),
        }))
    }

    async fn stat(&self, key: &str) -> Result<ChunkInfo> {
        let key = key.to_owned();
        self.call(|store| async move { store.stat(&key).await })
            .await
    }

    async fn list(&self, options: ListOptions) -> Result<Page> {
        self.call(|store| async move { store.list(options).await })
            .await
    }

    async fn batch(&self, batch: Batch) -> Result<Vec<ChunkInfo>> {
        self.call(|store| async move { store.batch(batch).await })
            .await
    }

    async fn info(&self) -> Result<PoolInfo> {
        self.call(|store| async move { store.info().await }).await
    }

    async fn append_stream(&self, _: &str, _: u64, _: PutOptions) -> Result<Box<dyn ChunkUpload>> {
        not_for_gateways()
    }

    async fn write_stream(&self, _: &str, _: u64, _: PutOptions) -> Result<Box<dyn ChunkUpload>> {
        not_for_gateways()
    }

    async fn delete(&self, _: &str, _: DeleteOptions) -> Result<()> {
        not_for_gateways()
    }

    async fn delete_some(&self, prefix: &str, after: Option<&str>) -> Result<Deletion> {
        let prefix = prefix.to_owned();
        let after = after.map(str::to_owned);
        self.call(
            |store| async move { Chunks::delete_some(&store, &prefix, after.as_deref()).await },
        )
        .await
    }

    async fn flush(&self, _: Option<FlushToken>) -> Result<()> {
        not_for_gateways()
    }
}

/// Each piece crosses the network, and the store gets them all at the end.
struct Upload {
    link: Link,
    key: String,
    options: PutOptions,
    pieces: Vec<Bytes>,
    buffered: Buffered,
}

#[async_trait]
impl ChunkUpload for Upload {
    async fn write(&mut self, data: Bytes) -> Result<()> {
        // The gateway counts its own bytes as memory until they are dropped.
        self.pieces.push(Bytes::copy_from_slice(&data));
        self.buffered.add(&self.link.host.intake, data.len());
        self.buffered.drain_to(BUFFERED_PIECES).await;
        self.link.cross().await
    }

    async fn flush_hint(&mut self) -> Result<()> {
        not_for_gateways()
    }

    fn set_attribute(&mut self, name: &str, value: &str) {
        self.options = self.options.clone().attribute(name, value);
    }

    fn crc32c(&self) -> u32 {
        chunkserver_ec::crc32c(&self.pieces.concat())
    }

    async fn finish(self: Box<Self>) -> Result<Receipt> {
        let Self {
            link,
            key,
            options,
            pieces,
            mut buffered,
        } = *self;
        buffered.drain_to(0).await;
        link.call(|store| async move { store.put(&key, pieces.concat(), options).await })
            .await
    }
}

struct Download {
    chunk: ChunkInfo,
    pieces: BoxStream<'static, Result<Bytes>>,
}

impl Stream for Download {
    type Item = Result<Bytes>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.pieces.poll_next_unpin(context)
    }
}

impl ChunkDownload for Download {
    fn chunk(&self) -> &ChunkInfo {
        &self.chunk
    }
}
