//! A pool's index before the pool is served, and the repairs that make its S3 records agree.

use async_trait::async_trait;
use bytes::Bytes;

use super::{Attributes, ChunkInfo, Result};

/// Chunks that nothing else is using.
#[async_trait]
pub(crate) trait Pages: Sync {
    /// A few chunks in key order, from `key` on. Empty at the end.
    async fn chunks_from(&self, key: &str) -> Result<Vec<Indexed>>;
}

/// Those of a pool that is being recovered.
#[async_trait]
pub(crate) trait Index: Pages {
    async fn read(&self, key: &str) -> Result<Bytes>;

    /// All sources are the chunks as they were before the first of these repairs.
    async fn apply(&self, repairs: Vec<Repair>) -> Result<()>;
}

pub(crate) struct Indexed {
    pub chunk: ChunkInfo,
    pub is_lost: bool,
}

/// One change to the index.
pub(crate) enum Repair {
    Remove(String),
    Put {
        key: String,
        attributes: Attributes,
        /// The chunk whose version and date the new one gets.
        source: ChunkInfo,
        content: Content,
    },
}

/// The bytes of a chunk that a repair makes.
#[derive(Clone, Copy)]
pub(crate) enum Content {
    OfSource,
    Empty,
    /// It should have this many, and is reported as lost.
    Lost(u64),
}

/// Whether acknowledged writes may be missing from an index.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Writes {
    AllKnown,
    SomeUnknown,
}

impl Writes {
    pub fn known_if(is_exact: bool) -> Self {
        if is_exact {
            Self::AllKnown
        } else {
            Self::SomeUnknown
        }
    }
}

/// The settings that a repair has turned off, because they may be out of date.
#[derive(Default)]
pub(crate) struct TurnedOff {
    /// The buckets whose lifecycle rules are disabled.
    pub disabled_rules: Vec<String>,
    /// The buckets with a policy or with public access, which is blocked again.
    pub blocked_buckets: Vec<String>,
}
