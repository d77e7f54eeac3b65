//! Dealing the bytes of a block out to its stripes.

use bytes::Bytes;

use super::encode::padding;
use crate::device::AlignedBuf;
use crate::format::Header;

/// The payload of each of a block's `rows`. The parts fill the first shard of all of them, then
/// the second, and so on. Each part is dropped as soon as it has been copied.
pub fn block_payloads(rows: &[Header], parts: Vec<Bytes>) -> Vec<Bytes> {
    let Some(first) = rows.first() else {
        return Vec::new();
    };
    let Header {
        shard_bytes,
        payload_bytes,
        ..
    } = *first;
    let data_bytes: usize = parts.iter().map(Bytes::len).sum();
    let padding = padding(first, rows.len() * payload_bytes - data_bytes);
    let mut payloads = Vec::from_iter(rows.iter().map(|_| AlignedBuf::new(payload_bytes)));
    let mut position = 0;
    for part in parts.into_iter().chain([padding]) {
        let mut rest = &part[..];
        while !rest.is_empty() {
            let shard = position / shard_bytes;
            let within = position % shard_bytes;
            let (bytes, after) = rest.split_at(rest.len().min(shard_bytes - within));
            let start = shard / rows.len() * shard_bytes + within;
            payloads[shard % rows.len()][start..][..bytes.len()].copy_from_slice(bytes);
            position += bytes.len();
            rest = after;
        }
    }
    payloads.into_iter().map(AlignedBuf::freeze).collect()
}
