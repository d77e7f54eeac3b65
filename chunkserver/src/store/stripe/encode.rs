//! Adding padding, parity, CRCs and headers to a payload.

use bytes::Bytes;
use chunkserver_ec::{Codec, crc32c};

use crate::device::AlignedBuf;
use crate::format::{CRC_BLOCK_BYTES, HEADER_BYTES, Header};

/// The nonce, repeated. Zeros would let a block that never reached the medium pass its CRC, on a
/// drive that reads zeros there.
pub(super) fn padding(header: &Header, length: usize) -> Bytes {
    let mut padding = header.nonce.to_le_bytes().repeat(length.div_ceil(8));
    padding.truncate(length);
    padding.into()
}

/// Fills the data shards up.
fn padded(mut parts: Vec<Bytes>, header: &Header) -> Vec<Bytes> {
    let length = header.data_shards * header.shard_bytes - header.payload_bytes;
    parts.extend((length > 0).then(|| padding(header, length)));
    parts
}

/// Makes the header and shard of each member from the parts of a payload. `known_crcs` are those
/// of the whole CRC blocks at the payload's start, as far as they are known.
pub fn encode(
    codec: &Codec,
    mut header: Header,
    parts: Vec<Bytes>,
    known_crcs: &[u32],
) -> Vec<Vec<Bytes>> {
    let k = header.data_shards;
    let width = header.members.len();
    let shard_bytes = header.shard_bytes;
    let data = AlignedBuf::join(padded(parts, &header), k * shard_bytes);
    let mut parity = AlignedBuf::new((width - k) * shard_bytes);
    let blocks = header.blocks_per_shard();
    header.crcs = vec![0; width * blocks];
    // The payload's blocks are the shards' only if a shard is a whole number of them.
    let known_crcs = Some(known_crcs).filter(|_| shard_bytes.is_multiple_of(CRC_BLOCK_BYTES));
    // Block by block, so that the CRCs find the bytes in the cache where parity left them.
    for block in 0..blocks {
        let range = block * CRC_BLOCK_BYTES..shard_bytes.min((block + 1) * CRC_BLOCK_BYTES);
        let inputs: Vec<&[u8]> = data
            .chunks(shard_bytes)
            .map(|shard| &shard[range.clone()])
            .collect();
        let mut outputs: Vec<&mut [u8]> = parity
            .chunks_mut(shard_bytes)
            .map(|shard| &mut shard[range.clone()])
            .collect();
        codec
            .encode(&inputs, &mut outputs)
            .expect("the shards match the codec");
        for (shard, bytes) in inputs
            .iter()
            .copied()
            .chain(outputs.iter().map(|bytes| &**bytes))
            .enumerate()
        {
            let index = shard * blocks + block;
            let known = known_crcs.and_then(|crcs| crcs.get(index).copied());
            header.crcs[index] = known.unwrap_or_else(|| crc32c(bytes));
        }
    }
    let mut headers = AlignedBuf::new(width * HEADER_BYTES);
    headers
        .chunks_mut(HEADER_BYTES)
        .enumerate()
        .for_each(|(member, block)| header.encode(member, block));

    let parity = parity.freeze();
    let headers = headers.freeze();
    let nth =
        |bytes: &Bytes, index: usize, size: usize| bytes.slice(index * size..(index + 1) * size);
    let members = (0..width).map(|member| {
        let shard = header.shard_on(member);
        let shard = if shard < k {
            nth(&data, shard, shard_bytes)
        } else {
            nth(&parity, shard - k, shard_bytes)
        };
        vec![nth(&headers, member, HEADER_BYTES), shard]
    });
    members.collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Lifetime;
    use crate::format::Kind;

    #[test]
    fn no_shard_of_a_short_stripe_looks_like_an_unwritten_block() {
        let header = Header {
            pool: 1,
            segment: 2,
            nonce: 0x0123_4567_89ab_cdef,
            offset: 0,
            watermark: 0,
            shard_bytes: 4096,
            payload_bytes: 5,
            log_bytes: 0,
            kind: Kind::Log,
            lifetime: Lifetime::Short,
            data_shards: 6,
            rotation: 0,
            members: vec![None; 8],
            crcs: Vec::new(),
        };
        let codec = Codec::new(6, 2).unwrap();
        for member in encode(&codec, header, vec![Bytes::from_static(b"hello")], &[]) {
            assert!(member[1] != [0; 4096][..] && member[1] != [0xff; 4096][..]);
        }
    }
}
