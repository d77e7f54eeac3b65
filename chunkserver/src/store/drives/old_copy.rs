//! Recognising a copy of a drive that is too recent for its roots to give it away.

use std::time::Duration;

use tokio::time::timeout;

use super::probe::Found;
use crate::device::BLOCK_BYTES;
use crate::format::{HEADER_BYTES, Header, LastStripe, Root};
use crate::limits::SHARD_BYTES_MAX;

/// Notes in a drive's label if it lacks one of the stripes that it is known to have flushed.
pub async fn check_last_writes(found: &mut Found, stripes: &[LastStripe], io_timeout: Duration) {
    for stripe in stripes {
        if timeout(io_timeout, lacks(found, stripe)).await == Ok(true) {
            found.label.lacks_last_writes = true;
            return;
        }
    }
}

/// A read error or a damaged header is no sign of a copy, and is left to reads and the scrub.
async fn lacks(found: &Found, stripe: &LastStripe) -> bool {
    let Some(pool) = found.root().and_then(Root::pool) else {
        return false;
    };
    if found.geometry.written_bytes(stripe.zone) < stripe.end {
        return true;
    }
    let start = (stripe.end).saturating_sub((HEADER_BYTES + SHARD_BYTES_MAX) as u64);
    let length = (stripe.end - start) as usize;
    let Ok(bytes) = found.device.read(stripe.zone, start, length).await else {
        return false;
    };
    let is_last = |header: &Header| {
        (header.pool, header.segment) == (pool, stripe.segment) && header.end() >= stripe.end
    };
    !bytes
        .chunks(BLOCK_BYTES)
        .any(|block| match Header::decode(block) {
            Some((header, _)) => is_last(&header),
            None => Header::is_damaged(block, pool),
        })
}
