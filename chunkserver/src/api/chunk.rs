//! What is known about a chunk.

use std::collections::BTreeMap;
use std::fmt;
use std::num::ParseIntError;
use std::str::FromStr;
use std::time::SystemTime;

/// Names and values that are stored with a chunk.
pub type Attributes = BTreeMap<String, String>;

/// Identifies one committed state of a chunk. Later commits have greater versions, pool-wide.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version(pub(crate) u64);

/// Names a buffered write, so that `flush` can make it durable or say that it was lost.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct FlushToken(pub(crate) u64);

macro_rules! decimal_number {
    ($name:ident) => {
        impl From<u64> for $name {
            fn from(number: u64) -> Self {
                Self(number)
            }
        }

        impl From<$name> for u64 {
            fn from(value: $name) -> Self {
                value.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl FromStr for $name {
            type Err = ParseIntError;

            fn from_str(text: &str) -> Result<Self, ParseIntError> {
                text.trim().parse().map(Self)
            }
        }
    };
}

decimal_number!(Version);
decimal_number!(FlushToken);

/// One version of a chunk, without its bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChunkInfo {
    /// The chunk's name.
    pub key: String,
    /// Its size in bytes.
    pub length: u64,
    /// The commit that made it.
    pub version: Version,
    /// The CRC32C of all its bytes.
    pub crc32c: u32,
    /// When it was committed, to the microsecond.
    pub modified: SystemTime,
    /// What the writer stored with it.
    pub attributes: Attributes,
}

/// The acknowledgement of a put, an append or a write at an offset.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// The chunk as the write left it.
    pub chunk: ChunkInfo,
    /// Present if the write was buffered, and so may not be durable yet.
    pub token: Option<FlushToken>,
    /// The chunks that the composes of its [batch](crate::PutOptions::batch) made, in their order.
    pub composed: Vec<ChunkInfo>,
}

/// Part of a listing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Page {
    /// Chunks in byte order of their keys.
    pub chunks: Vec<ChunkInfo>,
    /// With a [delimiter](crate::ListOptions::delimiter), the common prefixes, in byte order.
    pub prefixes: Vec<String>,
    /// Whether more follow the last of `chunks` and `prefixes`.
    pub truncated: bool,
}

impl Page {
    /// What the next page starts after, or `None` if this is the last.
    pub fn next(&self) -> Option<&str> {
        let last_key = self.chunks.last().map(|chunk| &chunk.key);
        let last = last_key.max(self.prefixes.last());
        last.filter(|_| self.truncated).map(String::as_str)
    }
}

/// One step of deleting a prefix.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Deletion {
    /// How many chunks it deleted.
    pub deleted: u64,
    /// About how many are left.
    pub remaining: u64,
    /// What the next step starts after, or `None` if this was the last.
    pub next: Option<String>,
}
