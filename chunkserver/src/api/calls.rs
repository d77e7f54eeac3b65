//! The calls on chunks, as a trait.

use async_trait::async_trait;
use bytes::Bytes;
use futures::{Stream, TryStreamExt};

use super::{
    Batch, ChunkInfo, Compose, Condition, DeleteOptions, Deletion, Error, ErrorKind, FlushToken,
    GetOptions, ListOptions, Page, PoolInfo, PutOptions, Receipt, Result, Source,
};

/// The calls on chunks. [`Store`](crate::Store), `Client` and `Cluster` have them, with the same
/// results and errors, so code that takes a `&dyn Chunks` works with each.
///
/// To implement it, use the `async-trait` crate.
#[async_trait]
pub trait Chunks: Send + Sync + 'static {
    /// Starts to store a chunk, in place of any that has the key.
    async fn put_stream(&self, key: &str, options: PutOptions) -> Result<Box<dyn ChunkUpload>>;

    /// Starts to add bytes to a chunk, whose length must be `at`. At 0, an absent key is created.
    async fn append_stream(
        &self,
        key: &str,
        at: u64,
        options: PutOptions,
    ) -> Result<Box<dyn ChunkUpload>>;

    /// Starts to overwrite a chunk from the offset `at` on. The chunk grows if it has to, and a
    /// gap before `at` reads as zeros. An absent key is created.
    async fn write_stream(
        &self,
        key: &str,
        at: u64,
        options: PutOptions,
    ) -> Result<Box<dyn ChunkUpload>>;

    /// Starts to read a chunk, or a range of it. All the bytes are of one version.
    async fn get_stream(&self, key: &str, options: GetOptions) -> Result<Box<dyn ChunkDownload>>;

    /// Describes a chunk.
    async fn stat(&self, key: &str) -> Result<ChunkInfo>;

    /// Lists one page. It may end before its limit, so go on while [`Page::next`] gives a key.
    async fn list(&self, options: ListOptions) -> Result<Page>;

    /// Deletes a chunk, durably. `NotFound` if there is none.
    async fn delete(&self, key: &str, options: DeleteOptions) -> Result<()>;

    /// Deletes, durably, the first few thousand chunks whose keys start with `prefix` and come
    /// after the key `after`. It is one step of [`delete_prefix`](Self::delete_prefix).
    async fn delete_some(&self, prefix: &str, after: Option<&str>) -> Result<Deletion>;

    /// Carries out a batch, durably. Returns the chunks that its composes made, in their order.
    /// If an operation fails, [`Error::operation`] names it and nothing has changed.
    async fn batch(&self, batch: Batch) -> Result<Vec<ChunkInfo>>;

    /// Makes a buffered write durable, or says that it was lost. Without a token it does so for
    /// all writes since the store opened.
    async fn flush(&self, token: Option<FlushToken>) -> Result<()>;

    /// Describes the pool for writers.
    async fn info(&self) -> Result<PoolInfo>;

    /// [`put_stream`](Self::put_stream), with all the bytes at hand.
    async fn put(&self, key: &str, data: Bytes, options: PutOptions) -> Result<Receipt> {
        let options = options.length_hint(data.len() as u64);
        send(self.put_stream(key, options).await?, data).await
    }

    /// [`append_stream`](Self::append_stream), with all the bytes at hand.
    async fn append(
        &self,
        key: &str,
        at: u64,
        data: Bytes,
        options: PutOptions,
    ) -> Result<Receipt> {
        let options = options.length_hint(data.len() as u64);
        send(self.append_stream(key, at, options).await?, data).await
    }

    /// [`write_stream`](Self::write_stream), with all the bytes at hand.
    async fn write(&self, key: &str, at: u64, data: Bytes, options: PutOptions) -> Result<Receipt> {
        let options = options.length_hint(data.len() as u64);
        send(self.write_stream(key, at, options).await?, data).await
    }

    /// Reads a chunk, or a range of it, into memory.
    async fn get(&self, key: &str, options: GetOptions) -> Result<Bytes> {
        let (mut download, mut bytes) = (self.get_stream(key, options).await?, Vec::new());
        while let Some(piece) = download.try_next().await? {
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes.into())
    }

    /// A batch of one compose. It copies, joins or cuts chunks, or changes their attributes.
    async fn compose(&self, key: &str, compose: Compose) -> Result<ChunkInfo> {
        only_chunk(self.batch(Batch::new().compose(key, compose)).await)
    }

    /// Gives a chunk another key, if `condition` holds of that key.
    async fn rename(&self, source: Source, key: &str, condition: Condition) -> Result<ChunkInfo> {
        if source.key == key {
            let message = format!("{key:?} cannot be renamed to itself");
            return Err(Error::new(ErrorKind::InvalidArgument, message));
        }
        only_chunk(
            self.batch(Batch::new().rename(source, key, condition))
                .await,
        )
    }

    /// Cuts a chunk to `length`, or adds zeros up to it. `NotFound` if there is none.
    async fn truncate(&self, key: &str, length: u64, condition: Condition) -> Result<ChunkInfo> {
        let compose = Compose::new().source(key).length(length);
        self.compose(key, compose.condition(condition)).await
    }

    /// Deletes every chunk whose key starts with `prefix`, and says how many. That is not atomic:
    /// it goes in key order, and may miss keys that are added meanwhile.
    async fn delete_prefix(&self, prefix: &str) -> Result<u64> {
        let (mut deleted, mut after) = (0, None);
        loop {
            let step = self.delete_some(prefix, after.as_deref()).await?;
            (deleted, after) = (deleted + step.deleted, step.next);
            if after.is_none() {
                return Ok(deleted);
            }
        }
    }
}

/// A write whose bytes come piece by piece. Dropping it stores nothing.
#[async_trait]
pub trait ChunkUpload: Send {
    /// Adds bytes. After an error, or if the future is dropped, the upload can only be dropped.
    async fn write(&mut self, data: Bytes) -> Result<()>;

    /// Says that nothing more is coming soon. It promises nothing.
    async fn flush_hint(&mut self) -> Result<()>;

    /// Adds an attribute, such as a digest that is known only at the end.
    fn set_attribute(&mut self, name: &str, value: &str);

    /// The CRC32C of all bytes that have been added.
    fn crc32c(&self) -> u32;

    /// Commits.
    async fn finish(self: Box<Self>) -> Result<Receipt>;
}

/// The verified bytes of one version of a chunk, in pieces.
pub trait ChunkDownload: Stream<Item = Result<Bytes>> + Send + Unpin {
    /// The version that is being read.
    fn chunk(&self) -> &ChunkInfo;

    /// Asks for the next pieces to be no longer than `bytes`. A piece that has been taken is
    /// outside the memory budget, so a server takes only what it can send.
    #[doc(hidden)]
    fn limit_pieces(&mut self, _: Private, _bytes: usize) {}

    /// The CRC of the last piece, if it is known without a pass over the bytes.
    #[doc(hidden)]
    fn piece_crc(&self, _: Private) -> Option<u32> {
        None
    }
}

async fn send(mut upload: Box<dyn ChunkUpload>, data: Bytes) -> Result<Receipt> {
    upload.write(data).await?;
    upload.finish().await
}

/// The outcome of a batch that the caller has not seen as one.
fn only_chunk(outcome: Result<Vec<ChunkInfo>>) -> Result<ChunkInfo> {
    let mut chunks = outcome.map_err(|error| error.in_operation(None))?;
    let message = "the reply to a compose describes no chunk";
    (chunks.pop()).ok_or_else(|| Error::new(ErrorKind::CorruptInTransit, message))
}

/// Only this crate can name or make one, so only it can call the methods that take one.
pub struct Private(pub(crate) ());
