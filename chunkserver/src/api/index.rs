//! A pool's index before the pool is served, and the repairs that make its S3 records agree.

use async_trait::async_trait;
use bytes::Bytes;

use super::{Attributes, ChunkInfo, Result};

/// The chunks of a pool that nothing else is using.
#[async_trait]
pub(crate) trait Index: Sync {
    /// A few chunks in key order, from `key` on. Empty at the end.
    fn chunks_from(&self, key: &str) -> Vec<Indexed>;

    async fn read(&self, key: &str) -> Result<Bytes>;
}

pub(crate) struct Indexed {
    pub chunk: ChunkInfo,
    pub is_lost: bool,
}

/// One change to the index. All sources are the chunks as they were before the first repair.
pub(crate) enum Repair {
    Remove(String),
    Put {
        key: String,
        attributes: Attributes,
        /// The key of the chunk whose version and date the new one gets.
        source: String,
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

#[derive(Default)]
pub(crate) struct Repairs {
    pub changes: Vec<Repair>,
    /// The buckets whose lifecycle rules the changes disable.
    pub disabled_rules: Vec<String>,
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
