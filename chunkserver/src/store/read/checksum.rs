//! The CRC of a range of a chunk, with as little reading as the stripes allow.
//!
//! A stripe's header has the CRC of each 64 KiB block. So only the blocks at the edges of an
//! extent are read, and only on the shorter side of a cut: the chunk's own CRC gives the other.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use chunkserver_ec::{crc32c_append, crc32c_combine};
use futures::{StreamExt, TryStreamExt, stream};

use super::download::Download;
use super::fetch::{Fetch, FetchOptions, memory_bytes};
use super::reader::Purpose;
use super::sources::Sources;
use crate::format::{CRC_BLOCK_BYTES, HEADER_BYTES};
use crate::queue::Class;
use crate::runtime::memory::Use;
use crate::store::chunk::{Chunk, StripeRange, crc_between, crc_of_zeros};
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::journal::View;
use crate::store::segments::Layout;
use crate::store::shared::Shared;
use crate::store::stripe::decode::shard_ranges;
use crate::store::times::Times;
use crate::{Error, ErrorKind, Result};

const SPANS_AT_ONCE: usize = 32;

/// Finds CRCs in one version of a chunk, whose segments it pins.
pub struct Checksums {
    shared: Arc<Shared>,
    chunk: Arc<Chunk>,
    pins: BTreeMap<SegmentId, Arc<Layout>>,
}

/// A range of the chunk whose CRC is found in one way.
enum Span {
    Zeros,
    /// Whole blocks of one stripe.
    Blocks(SegmentId, StripeRange),
    /// Part of one block.
    Edge(SegmentId, StripeRange),
    /// The chunk has no extent here.
    Gap,
}

/// Cuts part of a stripe at its first and its last block boundary.
fn whole_blocks(stripe: &StripeRange) -> Range<usize> {
    let Range { start, end } = stripe.payload.clone();
    let shard_bytes = stripe.shard_bytes;
    let before = |at: usize| at - at % shard_bytes % CRC_BLOCK_BYTES;
    let next_shard = (start / shard_bytes + 1) * shard_bytes;
    let first = match before(start) {
        boundary if boundary == start => start,
        boundary => (boundary + CRC_BLOCK_BYTES).min(next_shard).min(end),
    };
    first..before(end).max(first)
}

impl Checksums {
    pub fn new(shared: &Arc<Shared>, engine: &Engine, chunk: Arc<Chunk>) -> Self {
        let segments = chunk
            .extents
            .iter()
            .filter_map(|extent| engine.segments().get(extent.segment));
        Self {
            shared: shared.clone(),
            pins: segments
                .map(|segment| (segment.id(), segment.layout().clone()))
                .collect(),
            chunk,
        }
    }

    /// `None` if the chunk has changed, and the old version could not be read.
    pub async fn of(&self, range: Range<u64>) -> Result<Option<u32>> {
        let length = range.end - range.start;
        let tail_bytes = self.chunk.length - range.end;
        // The rest of a chunk that is beyond repair may be the part that cannot be read.
        if length <= self.chunk.length / 2 || self.chunk.lost {
            return self.read(range).await;
        }
        let sides = (
            self.read(0..range.start),
            self.read(range.end..self.chunk.length),
        );
        let (head, tail) = futures::future::try_join(sides.0, sides.1).await?;
        let between = |(head, tail)| crc_between(self.chunk.crc32c, head, length, tail, tail_bytes);
        Ok(head.zip(tail).map(between))
    }

    fn spans(&self, range: Range<u64>) -> Vec<(Range<u64>, Span)> {
        let mut spans = Vec::new();
        let mut at = range.start;
        let mut add = |at: &mut u64, length: u64, span| {
            spans.extend((length > 0).then_some((*at..*at + length, span)));
            *at += length;
        };
        for extent in self.chunk.extents_in(range.clone()) {
            let gap = extent.at - at;
            add(&mut at, gap, Span::Gap);
            if extent.is_zeros() {
                add(&mut at, extent.length, Span::Zeros);
            }
            while at < extent.range().end {
                let stripe = extent.locate(at, self.shared.config.first_k);
                let blocks = whole_blocks(&stripe);
                let head = stripe.payload.start..blocks.start;
                let tail = blocks.end..stripe.payload.end;
                for (payload, is_edge) in [(head, true), (blocks, false), (tail, true)] {
                    let length = payload.len() as u64;
                    let part = StripeRange {
                        payload,
                        ..stripe.clone()
                    };
                    let span = if is_edge { Span::Edge } else { Span::Blocks };
                    add(&mut at, length, span(extent.segment, part));
                }
            }
        }
        let gap = range.end - at;
        add(&mut at, gap, Span::Gap);
        spans
    }

    async fn read(&self, range: Range<u64>) -> Result<Option<u32>> {
        let crcs = stream::iter(self.spans(range)).map(|(range, span)| async move {
            let length = range.end - range.start;
            let quick = match span {
                Span::Zeros => Some(crc_of_zeros(length)),
                Span::Blocks(segment, stripe) => self.of_blocks(segment, &stripe).await,
                Span::Edge(segment, stripe) => self.of_edge(segment, stripe).await,
                Span::Gap => None,
            };
            let crc = match quick {
                Some(crc) => Some(crc),
                None => self.download(range).await?,
            };
            Ok(crc.map(|crc| (crc, length)))
        });
        let append = |crc: Option<u32>, next: Option<(u32, u64)>| async move {
            Ok(crc
                .zip(next)
                .map(|(crc, (next, length))| crc32c_combine(crc, next, length)))
        };
        crcs.buffered(SPANS_AT_ONCE).try_fold(Some(0), append).await
    }

    fn sources(&self, segment: SegmentId) -> Option<Sources> {
        let pin = self.pins.get(&segment)?;
        Some(self.shared.look(|engine| Sources::new(engine, pin)))
    }

    async fn of_blocks(&self, segment: SegmentId, stripe: &StripeRange) -> Option<u32> {
        let sources = self.sources(segment)?;
        let memory = &self.shared.memory;
        let _permit = memory
            .take(Use::Read, HEADER_BYTES as u64, memory.ticket())
            .await;
        // Successive stripes ask different members, so that all drives share the seeks.
        let turn = (stripe.offset / (stripe.end() - stripe.offset)) as usize;
        let members = (0..sources.width()).map(|index| (index + turn) % sources.width());
        let member = members.min_by_key(|&member| sources.reluctance(member, stripe.end()))?;
        let (queue, zone) = sources.zone(member)?;
        let (block, _) = queue
            .read(zone, stripe.offset, HEADER_BYTES, Class::Client)
            .await
            .ok()?;
        let header = sources
            .header(&block, member, stripe.offset)
            .filter(|header| {
                (header.shard_bytes, header.rotation) == (stripe.shard_bytes, stripe.rotation)
            })?;
        let mut crc = 0;
        for (shard, range) in shard_ranges(&stripe.payload, stripe.shard_bytes) {
            for start in range.clone().step_by(CRC_BLOCK_BYTES) {
                let length = CRC_BLOCK_BYTES.min(range.end - start) as u64;
                crc = crc32c_combine(crc, header.crc(shard, start / CRC_BLOCK_BYTES), length);
            }
        }
        Some(crc)
    }

    async fn of_edge(&self, segment: SegmentId, stripe: StripeRange) -> Option<u32> {
        let sources = self.sources(segment)?;
        let memory = &self.shared.memory;
        let _permit = memory
            .take(Use::Read, memory_bytes(&sources, &stripe), memory.ticket())
            .await;
        let options = FetchOptions {
            class: Class::Client,
            memory: Use::Read,
            skips_gaps: true,
        };
        let mut fetch = Fetch::start(&self.shared, Arc::new(sources), stripe, None, options);
        let pieces = fetch.finish(&mut Times::default()).await.ok()?;
        Some(
            pieces
                .iter()
                .fold(0, |crc, piece| crc32c_append(crc, &piece.bytes)),
        )
    }

    /// Reads a span as a get would, which finds damage and copies, or says why it cannot.
    async fn download(&self, range: Range<u64>) -> Result<Option<u32>> {
        let download = self.shared.quiet_step(|engine| {
            let current = engine.resolve(&self.chunk.key, View::Writers);
            let chunk = current.filter(|chunk| chunk.version == self.chunk.version)?;
            Some(Download::start(
                &self.shared,
                engine,
                chunk,
                range,
                Purpose::Internal,
            ))
        });
        let Some(download) = download else {
            return Ok(None);
        };
        let append =
            |crc, piece: bytes::Bytes| async move { Ok::<_, Error>(crc32c_append(crc, &piece)) };
        match download.try_fold(0, append).await {
            Err(error) if error.kind() == ErrorKind::Aborted => Ok(None),
            crc => crc.map(Some),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn block_boundaries_start_again_in_each_shard() {
        const KIB: usize = 1024;
        for (payload, blocks) in [
            (0..192, 0..192),
            (1..191, 64..160),
            (65..97, 96..96),
            (2..3, 3..3),
            (96..100, 96..96),
        ] {
            let stripe = StripeRange {
                offset: 0,
                shard_bytes: 96 * KIB,
                rotation: 0,
                payload: payload.start * KIB..payload.end * KIB,
            };
            assert_eq!(whole_blocks(&stripe), blocks.start * KIB..blocks.end * KIB);
        }
    }
}
