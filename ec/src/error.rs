//! Why a codec refuses a call.

use crate::SHARDS_MAX;

/// The result of a codec call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A refused call. Its output shards are untouched.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// k or m is zero, or their sum is too large.
    #[error("{data}+{parity} shards is no code: use at least 1+1, and at most {SHARDS_MAX} in all")]
    Geometry {
        /// The k that was asked for.
        data: usize,
        /// The m that was asked for.
        parity: usize,
    },
    /// Never returned: the codec runs on any processor.
    #[error("this processor lacks {0}")]
    UnsupportedCpu(&'static str),
    /// The call got the wrong number of shards.
    #[error("{given} shards were given where {needed} are needed")]
    ShardCount {
        /// How many there were.
        given: usize,
        /// How many the call takes.
        needed: usize,
    },
    /// The shards differ in length.
    #[error("one shard has {first} bytes and another {other}; all must be equally long")]
    ShardLength {
        /// The length of the first shard.
        first: usize,
        /// The length of one that differs.
        other: usize,
    },
    /// A shard's index is k+m or more.
    #[error("a stripe of {shards} shards has no shard {index}")]
    NoSuchShard {
        /// The index that was given.
        index: usize,
        /// k+m.
        shards: usize,
    },
    /// Two source shards have the same index.
    #[error("shard {0} was given twice")]
    RepeatedShard(usize),
}
