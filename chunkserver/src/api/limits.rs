//! The stated limits. Past one comes an [`InvalidArgument`](crate::ErrorKind::InvalidArgument)
//! error that names it.

use super::{Attributes, Error, ErrorKind, Result};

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
/// The most chunks in one page of a listing.
pub const PAGE_CHUNKS_MAX: usize = 1000;

fn invalid(message: String) -> Result<()> {
    Err(Error::new(ErrorKind::InvalidArgument, message))
}

pub(crate) fn check_key(key: &str) -> Result<()> {
    if key.is_empty() || key.len() > KEY_BYTES_MAX {
        let length = key.len();
        return invalid(format!(
            "the key has {length} bytes; the limit is 1 to {KEY_BYTES_MAX} bytes"
        ));
    }
    match key.chars().find(|c| c.is_control()) {
        Some(c) => invalid(format!(
            "the key holds the control character {c:?}; keys may hold none"
        )),
        None => Ok(()),
    }
}

pub(crate) fn check_attributes(attributes: &Attributes) -> Result<()> {
    let bytes: usize = attributes
        .iter()
        .map(|(name, value)| name.len() + value.len())
        .sum();
    if bytes > ATTRIBUTE_BYTES_MAX {
        return invalid(format!(
            "the attributes have {bytes} bytes; the limit is {ATTRIBUTE_BYTES_MAX} bytes a chunk"
        ));
    }
    if attributes.contains_key("") {
        return invalid("an attribute has an empty name".into());
    }
    Ok(())
}

pub(crate) fn check_length(length: u64) -> Result<()> {
    if length > CHUNK_BYTES_MAX {
        return invalid(format!(
            "the chunk would have {length} bytes; the limit is 16 GiB"
        ));
    }
    Ok(())
}
