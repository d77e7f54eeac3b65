//! Reading exactly the bytes of a small chunk, which its own CRC then verifies.
//!
//! The CRCs of a shard's blocks are in its header, so a [fetch](super::fetch) reads the shard from
//! there. For a chunk that starts far into a shard, that takes about as long as the seek.

use std::ops::Range;

use bytes::Bytes;
use chunkserver_ec::crc32c_append;
use futures::future::try_join_all;
use tokio::time::{Instant, timeout};

use super::sources::Sources;
use crate::device::BLOCK_BYTES;
use crate::format::{CRC_BLOCK_BYTES, HEADER_BYTES};
use crate::queue::Class;
use crate::runtime::memory::Permit;
use crate::store::chunk::{Chunk, Extent};
use crate::store::shared::Shared;
use crate::store::stripe::decode::shard_ranges;
use crate::store::times::Times;

/// Nothing of the chunk is given out before all of it is verified.
const CHUNK_BYTES_MAX: u64 = 8 << 20;

/// One request to a member.
struct Part {
    member: usize,
    /// In the member's zone.
    asked: Range<u64>,
    /// The chunk's bytes among those.
    wanted: Range<usize>,
}

/// The one extent of a chunk that is small enough to be read whole.
pub fn whole_extent<'a>(shared: &Shared, chunk: &'a Chunk) -> Option<&'a Extent> {
    let [extent] = &chunk.extents[..] else {
        return None;
    };
    let is_small = chunk.length <= CHUNK_BYTES_MAX.min(shared.config.run_bytes());
    (is_small && !chunk.lost && extent.range() == (0..chunk.length)).then_some(extent)
}

/// `None` if a fetch would read hardly more, or if a member is not a first choice.
fn plan(shared: &Shared, sources: &Sources, extent: &Extent) -> Option<Vec<Part>> {
    let mut parts = Vec::new();
    let mut at = 0;
    while at < extent.length {
        let stripe = extent.locate(at, shared.config.first_k);
        for (shard, range) in shard_ranges(&stripe.payload, stripe.shard_bytes) {
            let member = (shard + stripe.rotation) % sources.width();
            let is_near_header = range.start < CRC_BLOCK_BYTES;
            if sources.reluctance(member, stripe.end()) > 0 || (parts.is_empty() && is_near_header)
            {
                return None;
            }
            // With its header, a shard follows the one before it on the drive without a gap.
            let bytes = HEADER_BYTES + range.start..HEADER_BYTES + range.end;
            let start = if is_near_header {
                0
            } else {
                bytes.start / BLOCK_BYTES * BLOCK_BYTES
            };
            let end = bytes.end.next_multiple_of(BLOCK_BYTES);
            parts.push(Part {
                member,
                asked: stripe.offset + start as u64..stripe.offset + end as u64,
                wanted: bytes.start - start..bytes.end - start,
            });
        }
        at += stripe.payload.len() as u64;
    }
    Some(parts)
}

/// The bytes of a chunk's [`whole_extent`], verified against its `crc32c`, and their memory. `None`
/// if that would not pay, and if anything is wrong or late. Fetches then find the cause.
pub async fn read_whole(
    shared: &Shared,
    sources: &Sources,
    extent: &Extent,
    crc32c: u32,
    times: &mut Times,
) -> Option<(Vec<Bytes>, Permit)> {
    if !sources.is_rotational() {
        return None;
    }
    let parts = plan(shared, sources, extent)?;
    let began = Instant::now();
    let bytes = parts.iter().map(|part| part.asked.end - part.asked.start);
    let permit = shared
        .memory
        .take_for_read(bytes.sum(), sources.urgency())
        .await;
    let ask = |part: &Part| {
        let (queue, zone) = sources.zone(part.member)?;
        let length = (part.asked.end - part.asked.start) as usize;
        Some(queue.read(zone, part.asked.start, length, Class::Client))
    };
    let reads = try_join_all(parts.iter().map(ask).collect::<Option<Vec<_>>>()?);
    let answers = timeout(sources.patience(parts.len()), reads)
        .await
        .ok()?
        .ok()?;
    let last = answers
        .iter()
        .map(|&(_, span)| span)
        .max_by_key(|span| span.ended)?;
    let cut = |((data, _), part): ((Bytes, _), Part)| data.slice(part.wanted);
    let pieces = Vec::from_iter(answers.into_iter().zip(parts).map(cut));
    let crc = pieces
        .iter()
        .fold(0, |crc, piece| crc32c_append(crc, piece));
    times.queue += last.started - began;
    times.device += last.ended - last.started;
    times.process += last.ended.elapsed();
    (crc == crc32c).then_some((pieces, permit))
}
