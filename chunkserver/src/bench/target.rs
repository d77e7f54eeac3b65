//! The calls that the load generator makes, on an embedded store or a remote one.

use bytes::Bytes;
use chunkserver::{
    Client, DeleteOptions, GetOptions, ListOptions, Page, PutOptions, Result, Status, Store,
};
use futures::{Stream, StreamExt};

/// Something that stores chunks.
pub trait Target: Send + Sync + 'static {
    /// Streams a put, or an append if there is an `at`.
    fn write(
        &self,
        key: &str,
        at: Option<u64>,
        pieces: impl Stream<Item = Bytes> + Send,
        options: PutOptions,
    ) -> impl Future<Output = Result<()>> + Send;

    fn read(
        &self,
        key: &str,
        options: GetOptions,
    ) -> impl Future<Output = Result<impl Stream<Item = Result<Bytes>> + Send + Unpin>> + Send;

    fn list(&self, options: ListOptions) -> impl Future<Output = Result<Page>> + Send;

    fn delete(&self, key: &str) -> impl Future<Output = Result<()>> + Send;

    fn flush(&self) -> impl Future<Output = Result<()>> + Send;

    fn status(&self) -> impl Future<Output = Result<Status>> + Send;
}

macro_rules! target {
    ($handle:ident) => {
        impl Target for $handle {
            async fn write(
                &self,
                key: &str,
                at: Option<u64>,
                pieces: impl Stream<Item = Bytes> + Send,
                options: PutOptions,
            ) -> Result<()> {
                let mut upload = match at {
                    Some(at) => self.append_stream(key, at, options).await?,
                    None => self.put_stream(key, options).await?,
                };
                let mut pieces = std::pin::pin!(pieces);
                while let Some(piece) = pieces.next().await {
                    upload.write(piece).await?;
                }
                upload.finish().await.map(drop)
            }

            async fn read(
                &self,
                key: &str,
                options: GetOptions,
            ) -> Result<impl Stream<Item = Result<Bytes>> + Send + Unpin> {
                self.get_stream(key, options).await
            }

            async fn list(&self, options: ListOptions) -> Result<Page> {
                $handle::list(self, options).await
            }

            async fn delete(&self, key: &str) -> Result<()> {
                $handle::delete(self, key, DeleteOptions::new()).await
            }

            async fn flush(&self) -> Result<()> {
                $handle::flush(self, None).await
            }

            async fn status(&self) -> Result<Status> {
                $handle::status(self).await
            }
        }
    };
}

target!(Store);
target!(Client);
