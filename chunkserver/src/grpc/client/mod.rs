//! The client of a [server](crate::server), with the methods and options of [`Store`](crate::Store).
//!
//! ```no_run
//! use chunkserver::{Client, ClientOptions, GetOptions, PutOptions};
//!
//! # async fn example() -> chunkserver::Result<()> {
//! let client = Client::connect("127.0.0.1:7420", ClientOptions::new()).await?;
//! client.put("greeting", "hello", PutOptions::new()).await?;
//! assert_eq!(client.get("greeting", GetOptions::new()).await?, "hello");
//! # Ok(())
//! # }
//! ```

mod admin;
mod buckets;
mod buffered;
mod calls;
mod download;
mod flush;
#[cfg(feature = "s3")]
mod keys;
mod link;
mod options;
mod parts;
#[cfg(feature = "s3")]
mod remotes;
mod replies;
mod requests;
mod tls;
mod upload;
mod url;

use std::error::Error as _;
use std::fmt;
use std::sync::Arc;

use buffered::Buffered;
use bytes::Bytes;
use chunkserver_ec::Codec;
use chunkserver_proto::v1 as pb;
pub use download::Download;
use link::Link;
pub use options::ClientOptions;

pub use upload::Upload;

use crate::api::{Namespace, Position};
use crate::grpc::messages::{chunk, invalid, stripe};
use crate::{
    ChunkInfo, DeleteOptions, Error, ErrorKind, GetOptions, ListOptions, Page, PoolInfo,
    PutOptions, Receipt, Result,
};

/// Where a server listens unless told otherwise.
pub const DEFAULT_URL: &str = "http://127.0.0.1:7420";

/// A cheap `Clone + Send + Sync` handle to a remote pool. Edits and batches are calls of the
/// [`Chunks`](crate::Chunks) trait.
///
/// Every frame carries a CRC in both directions. Broken connections are made again by the next
/// call, but no call is retried: after [`ErrorKind::Unavailable`] a write may or may not have
/// happened.
#[derive(Clone)]
pub struct Client {
    link: Arc<Link>,
    /// Present if writes are sent as stripes.
    codec: Option<Arc<Codec>>,
    buffered: Arc<Buffered>,
}

impl Client {
    /// Connects, and makes one call to see that the server is there and takes the credentials.
    ///
    /// `url` may lack the port, which is then 7420, and the scheme, which is then `https` if
    /// `options` name certificates and `http` if not.
    pub async fn connect(url: &str, options: ClientOptions) -> Result<Self> {
        let mut client = Self::unconnected(url, &options)?;
        let pool = match tokio::time::timeout(options.connect_timeout, client.info()).await {
            Ok(Ok(pool)) => pool,
            // An error without a source is the server's own.
            Ok(Err(error))
                if error.kind() != ErrorKind::Unavailable || error.source().is_none() =>
            {
                return Err(error);
            }
            Ok(Err(error)) => {
                let url = &client.link.url;
                let Some(cause) = Box::pin(tls::diagnose(url, &options)).await else {
                    return Err(unreachable(&error).caused_by(error));
                };
                let message = format!("cannot connect to {url}: {cause}");
                return Err(Error::new(error.kind(), message).caused_by(error));
            }
            Err(_) => {
                let url = &client.link.url;
                let timeout = options.connect_timeout;
                return Err(unreachable(format!("no answer from {url} in {timeout:?}")));
            }
        };
        if options.stripes {
            client.codec = Some(Arc::new(stripe::codec(&pool)?));
        }
        Ok(client)
    }

    /// A client that connects with its first call.
    pub(crate) fn unconnected(url: &str, options: &ClientOptions) -> Result<Self> {
        Ok(Self {
            link: Arc::new(Link::new(url, options)?),
            codec: None,
            buffered: Arc::default(),
        })
    }

    /// With its scheme and its port.
    #[cfg(feature = "cluster")]
    pub(crate) fn url(&self) -> &str {
        &self.link.url
    }

    /// Creates or replaces a chunk.
    pub async fn put(
        &self,
        key: &str,
        data: impl Into<Bytes>,
        options: PutOptions,
    ) -> Result<Receipt> {
        upload::whole(self, key, Position::Replace, data.into(), options).await
    }

    /// Starts a put whose bytes come in pieces.
    pub async fn put_stream(&self, key: &str, options: PutOptions) -> Result<Upload> {
        Upload::start(self, key, Position::Replace, options)
    }

    /// Adds bytes to a chunk. `at` must be its length; at 0 an absent key is created.
    pub async fn append(
        &self,
        key: &str,
        at: u64,
        data: impl Into<Bytes>,
        options: PutOptions,
    ) -> Result<Receipt> {
        upload::whole(self, key, Position::Append(at), data.into(), options).await
    }

    /// Starts an append whose bytes come in pieces.
    pub async fn append_stream(&self, key: &str, at: u64, options: PutOptions) -> Result<Upload> {
        Upload::start(self, key, Position::Append(at), options)
    }

    /// Reads a chunk, or a range of it, into memory.
    pub async fn get(&self, key: &str, options: GetOptions) -> Result<Bytes> {
        self.get_stream(key, options).await?.into_bytes().await
    }

    /// Reads a chunk, or a range of it, in pieces.
    pub async fn get_stream(&self, key: &str, options: GetOptions) -> Result<Download> {
        Namespace::Public.check_key(key)?;
        Download::start(self.link.clone(), key, &options).await
    }

    /// Describes a chunk.
    pub async fn stat(&self, key: &str) -> Result<ChunkInfo> {
        Namespace::Public.check_key(key)?;
        let request = pb::StatRequest { key: key.into() };
        let reply = self.link.chunks().stat(request).await;
        self.message(reply).map(chunk::decode_chunk)
    }

    /// Describes a page of chunks. A page of long keys and attributes may end before the limit,
    /// so go by [`Page::truncated`].
    pub async fn list(&self, options: ListOptions) -> Result<Page> {
        let delimiter = options.delimiter.clone();
        let reply = self.link.chunks().list(chunk::encode_list(options)).await;
        let page = self.message(reply)?;
        if page.delimiter != delimiter {
            let url = &self.link.url;
            return Err(invalid(format!(
                "{url} has ignored the listing's delimiter; upgrade the server"
            )));
        }
        Ok(chunk::decode_page(page))
    }

    /// Removes a chunk, durably. [`ErrorKind::NotFound`] if there is no such key.
    pub async fn delete(&self, key: &str, options: DeleteOptions) -> Result<()> {
        Namespace::Public.check_key(key)?;
        let request = pb::DeleteRequest {
            key: key.into(),
            if_version: options.if_version.map(u64::from),
        };
        let reply = self.link.chunks().delete(request).await;
        self.message(reply).map(drop)
    }

    /// What a writer needs to know about the pool.
    pub async fn info(&self) -> Result<PoolInfo> {
        let reply = self.link.chunks().info(pb::InfoRequest {}).await;
        chunk::decode_info(self.message(reply)?)
    }

    fn message<T>(&self, reply: tonic::Result<tonic::Response<T>>) -> Result<T> {
        reply
            .map(tonic::Response::into_inner)
            .map_err(|status| self.link.error(status))
    }
}

impl fmt::Debug for Client {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Client")
            .field("url", &self.link.url)
            .finish_non_exhaustive()
    }
}

fn unreachable(cause: impl fmt::Display) -> Error {
    let message = format!("{cause}; check that the server runs there, and its TLS settings");
    Error::new(ErrorKind::Unavailable, message)
}
