//! Verifying and rebuilding shards, block by block.

use std::ops::Range;

use bytes::Bytes;
use chunkserver_ec::{Codec, crc32c};

use super::verified::Verified;
use crate::device::AlignedBuf;
use crate::format::{CRC_BLOCK_BYTES, Header};

/// A set of a shard's CRC blocks, one bit each.
pub type Blocks = u32;

pub fn blocks_of(bytes: &Range<usize>) -> Blocks {
    (1 << bytes.end.div_ceil(CRC_BLOCK_BYTES)) - (1 << (bytes.start / CRC_BLOCK_BYTES))
}

pub fn each(blocks: Blocks) -> impl Iterator<Item = usize> + Clone {
    (0..Blocks::BITS as usize).filter(move |block| blocks >> block & 1 == 1)
}

/// From the start of the first of the blocks to the end of the last.
pub fn span(blocks: Blocks, shard_bytes: usize) -> Range<usize> {
    let end = (Blocks::BITS - blocks.leading_zeros()) as usize * CRC_BLOCK_BYTES;
    blocks.trailing_zeros() as usize * CRC_BLOCK_BYTES..end.min(shard_bytes)
}

/// The data shards that hold a range of the payload, and the range within each.
pub fn shard_ranges(payload: &Range<usize>, shard_bytes: usize) -> Vec<(usize, Range<usize>)> {
    let shards = payload.start / shard_bytes..payload.end.div_ceil(shard_bytes);
    let within = |shard: usize, at: usize| {
        at.clamp(shard * shard_bytes, (shard + 1) * shard_bytes) - shard * shard_bytes
    };
    shards
        .map(|shard| {
            (
                shard,
                within(shard, payload.start)..within(shard, payload.end),
            )
        })
        .filter(|(_, range)| !range.is_empty())
        .collect()
}

/// Part of a shard, and which of its blocks match their CRCs.
#[derive(Clone, Default)]
pub struct Shard {
    /// Where in the shard `data` begins.
    pub start: usize,
    pub data: Bytes,
    pub good: Blocks,
}

fn block_range(header: &Header, block: usize) -> Range<usize> {
    block * CRC_BLOCK_BYTES..header.shard_bytes.min((block + 1) * CRC_BLOCK_BYTES)
}

/// A range of a shard, counted from `start`.
fn from(start: usize, range: &Range<usize>) -> Range<usize> {
    range.start - start..range.end - start
}

impl Shard {
    /// `data` is the shard `index` from `start` on, which is not past the first of the `blocks`.
    pub fn verify(
        header: &Header,
        index: usize,
        start: usize,
        data: Bytes,
        blocks: Blocks,
    ) -> Self {
        let matches = |&block: &usize| {
            data.get(from(start, &block_range(header, block)))
                .is_some_and(|bytes| crc32c(bytes) == header.crc(index, block))
        };
        let good = each(blocks)
            .filter(matches)
            .fold(0, |good, block| good | 1 << block);
        Self { start, data, good }
    }

    pub fn has(&self, blocks: Blocks) -> bool {
        self.good & blocks == blocks
    }
}

/// Whether each of the wanted blocks is good, or has enough good ones beside it.
pub fn is_decodable(shards: &[Shard], data_shards: usize, wanted: &[(usize, Blocks)]) -> bool {
    let missing = wanted.iter().fold(0, |missing, &(index, blocks)| {
        missing | (blocks & !shards[index].good)
    });
    each(missing)
        .all(|block| shards.iter().filter(|shard| shard.has(1 << block)).count() >= data_shards)
}

/// Rebuilds the wanted blocks that are not good, and verifies them. One that cannot be rebuilt
/// is left as zeros, and not good.
pub fn rebuild(codec: &Codec, header: &Header, shards: &mut [Shard], wanted: &[(usize, Blocks)]) {
    let lacking = wanted
        .iter()
        .filter(|&&(index, blocks)| !shards[index].has(blocks));
    let new = |&(index, blocks): &(usize, Blocks)| {
        let span = span(blocks, header.shard_bytes);
        (index, blocks, span.start, AlignedBuf::new(span.len()))
    };
    let mut rebuilt: Vec<_> = lacking.map(new).collect();
    for block in each(rebuilt.iter().fold(0, |all, &(_, blocks, ..)| all | blocks)) {
        let range = block_range(header, block);
        let good = shards
            .iter()
            .enumerate()
            .filter(|(_, shard)| shard.has(1 << block));
        let present: Vec<(usize, &[u8])> = good
            .map(|(index, shard)| (index, &shard.data[from(shard.start, &range)]))
            .collect();
        let mut outputs = Vec::new();
        for (index, _, start, buffer) in rebuilt
            .iter_mut()
            .filter(|(_, blocks, ..)| blocks >> block & 1 == 1)
        {
            let output = &mut buffer[from(*start, &range)];
            match present.iter().find(|(other, _)| other == index) {
                Some((_, bytes)) => output.copy_from_slice(bytes),
                None => outputs.push((*index, output)),
            }
        }
        if !outputs.is_empty() && codec.reconstruct(&present, &mut outputs).is_err() {
            outputs.into_iter().for_each(|(_, bytes)| bytes.fill(0));
        }
    }
    for (index, blocks, start, buffer) in rebuilt {
        shards[index] = Shard::verify(header, index, start, buffer.freeze(), blocks);
    }
}

/// A range of the payload, in one piece per shard, or `None` if too few blocks are good.
pub fn payload(
    codec: &Codec,
    header: &Header,
    shards: &mut [Shard],
    range: &Range<usize>,
) -> Option<Vec<Verified>> {
    let ranges = shard_ranges(range, header.shard_bytes);
    let wanted: Vec<_> = ranges
        .iter()
        .map(|(index, range)| (*index, blocks_of(range)))
        .collect();
    rebuild(codec, header, shards, &wanted);
    let piece = |(index, range): (usize, Range<usize>)| {
        let shard = &shards[index];
        shard.has(blocks_of(&range)).then(|| {
            let bytes = shard.data.slice(from(shard.start, &range));
            Verified::new(header, index, &range, bytes)
        })
    };
    ranges.into_iter().map(piece).collect()
}
