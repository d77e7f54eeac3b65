//! What is left of a pool or a cluster that cannot be opened.

use bytes::Bytes;
use futures::stream::BoxStream;

use super::{ChunkInfo, Result};

/// The chunks that a search of drives or of nodes has found.
pub trait Salvageable: Sync {
    /// In byte order of their keys. If a key has several versions, the newest comes first.
    fn chunks(&self) -> Vec<ChunkInfo>;

    /// Reads one of them.
    fn read(&self, chunk: &ChunkInfo) -> BoxStream<'_, Result<Bytes>>;

    /// False if chunks may be missing, or deleted chunks and older versions may be among them.
    fn is_exact(&self) -> bool;
}
