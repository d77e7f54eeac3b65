//! What is left of a pool or a cluster that cannot be opened.

use async_trait::async_trait;
use bytes::Bytes;
use futures::stream::BoxStream;

use super::{ChunkInfo, Result};

/// The chunks that a search of drives or of nodes has found.
#[async_trait]
pub trait Salvageable: Sync {
    /// The next chunks from a key on, in byte order of their keys. Empty at the end. If a key has
    /// several versions, they come in one page, the newest first. Some may not be readable.
    async fn chunks_from(&self, key: &str) -> Result<Vec<ChunkInfo>>;

    /// Reads one of them.
    fn read(&self, chunk: &ChunkInfo) -> BoxStream<'_, Result<Bytes>>;

    /// False if chunks may be missing, or deleted chunks and older versions may be among them.
    fn is_exact(&self) -> bool;
}
