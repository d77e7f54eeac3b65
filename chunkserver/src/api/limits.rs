//! The stated limits. Past one comes an [`InvalidArgument`](crate::ErrorKind::InvalidArgument)
//! error that names it.

use super::{Error, ErrorKind, Result};

/// The longest key.
pub const KEY_BYTES_MAX: usize = 1024;
/// The most that one chunk's attribute names and values add up to.
pub const ATTRIBUTE_BYTES_MAX: usize = 2048;
/// The longest chunk.
pub const CHUNK_BYTES_MAX: u64 = 16 << 30;
/// The longest shard, on the wire and on a drive.
pub const SHARD_BYTES_MAX: usize = 1 << 20;
/// The most data and parity shards in a stripe.
pub const SHARDS_MAX: usize = 32;
/// The most drives in a pool.
pub const DRIVES_MAX: usize = 1024;
/// The most zones on a drive.
pub const ZONES_MAX: usize = 1 << 20;
/// The most chunks and common prefixes in one page of a listing.
pub const PAGE_CHUNKS_MAX: usize = 1000;
/// The most operations in a batch.
pub const BATCH_OPERATIONS_MAX: usize = 1000;
/// The most sources and runs of zeros in all the composes of a batch.
pub const BATCH_PARTS_MAX: usize = 10_000;
/// The most that the keys and attributes of a batch, and the extents of the chunks that it makes,
/// add up to. A pool whose stripes hold less has a lower limit.
pub const BATCH_BYTES_MAX: usize = 2 << 20;

pub(super) fn invalid(message: String) -> Result<()> {
    Err(Error::new(ErrorKind::InvalidArgument, message))
}

pub(crate) fn check_length(length: u64) -> Result<()> {
    if length > CHUNK_BYTES_MAX {
        return invalid(format!(
            "the chunk would have {length} bytes; the limit is 16 GiB"
        ));
    }
    Ok(())
}
