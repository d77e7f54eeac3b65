//! Which chunks lie in each segment, and how much of it they keep alive.

use std::collections::{BTreeMap, BTreeSet};

use prost::Message;
use smallvec::SmallVec;

use super::page::ChunkId;
use crate::format::ChunkRecord;
use crate::store::chunk::entry_allowance_bytes;
use crate::store::ids::SegmentId;

/// One chunk's claim on one segment.
#[derive(Clone, Copy)]
pub struct Reference {
    pub segment: SegmentId,
    /// What cleaning the segment would write for the chunk: its bytes there, and its record.
    pub bytes: u64,
    pub chunk: ChunkId,
    pub is_lost: bool,
}

/// A reference to every segment that holds bytes of the chunk or states it, once each.
pub fn references(
    id: ChunkId,
    chunk: &ChunkRecord,
    encoded_bytes: usize,
) -> SmallVec<[Reference; 2]> {
    let notes = chunk.extents.iter().map(|extent| extent.noted_in);
    let notes = notes
        .chain([chunk.noted_in])
        .filter(|&segment| segment != 0);
    let data = chunk
        .extents
        .iter()
        .map(|extent| (extent.segment, Some(extent.length)));
    let mut parts: SmallVec<[_; 4]> = data.chain(notes.map(|segment| (segment, None))).collect();
    parts.sort_unstable();
    // A note lists only the extents that lie in its victim, or that the victim states.
    let listed_bytes: usize = chunk
        .extents
        .iter()
        .skip(1)
        .map(|extent| 2 + extent.encoded_len())
        .sum();
    let by_segment = parts.chunk_by(|a, b| a.0 == b.0).map(|parts| {
        let lengths = parts.iter().filter_map(|&(_, length)| length);
        let record_bytes = encoded_bytes - listed_bytes + entry_allowance_bytes(parts.len());
        Reference {
            segment: SegmentId(parts[0].0),
            bytes: lengths.sum::<u64>() + record_bytes as u64,
            chunk: id,
            is_lost: chunk.lost,
        }
    });
    by_segment.collect()
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct SegmentUsage {
    pub live_bytes: u64,
    pub lost_chunks: u32,
    pub chunks: BTreeSet<ChunkId>,
}

/// Orders segments by how cheaply they are freed. Those with a lost chunk cannot be, and come last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Rank {
    has_lost_chunks: bool,
    live_bytes: u64,
    segment: SegmentId,
}

impl SegmentUsage {
    fn rank(&self, segment: SegmentId) -> Rank {
        Rank {
            has_lost_chunks: self.lost_chunks > 0,
            live_bytes: self.live_bytes,
            segment,
        }
    }
}

/// The usage of every segment that may hold chunks. References to other segments are ignored.
#[derive(Default)]
pub struct Usage {
    segments: BTreeMap<SegmentId, SegmentUsage>,
    ranks: BTreeSet<Rank>,
    unreferenced: u64,
    /// The segments whose live bytes have changed since `take_resized` last gave them.
    resized: BTreeSet<SegmentId>,
}

impl Usage {
    pub fn new(segments: BTreeMap<SegmentId, SegmentUsage>) -> Self {
        Self {
            ranks: segments.iter().map(|(&id, usage)| usage.rank(id)).collect(),
            unreferenced: segments
                .values()
                .filter(|usage| usage.live_bytes == 0)
                .count() as u64,
            resized: segments.keys().copied().collect(),
            segments,
        }
    }

    pub fn get(&self, id: SegmentId) -> Option<&SegmentUsage> {
        self.segments.get(&id)
    }

    pub fn segments(&self) -> impl Iterator<Item = SegmentId> {
        self.segments.keys().copied()
    }

    pub fn add_segment(&mut self, id: SegmentId) {
        let usage = SegmentUsage::default();
        self.ranks.insert(usage.rank(id));
        self.unreferenced += 1;
        assert!(
            self.segments.insert(id, usage).is_none(),
            "{id:?} is added twice"
        );
    }

    pub fn remove_segment(&mut self, id: SegmentId) {
        if let Some(usage) = self.segments.remove(&id) {
            assert!(
                usage.chunks.is_empty(),
                "{id:?} is freed while chunks refer to it"
            );
            self.ranks.remove(&usage.rank(id));
            self.resized.remove(&id);
            self.unreferenced -= 1;
        }
    }

    pub fn add(&mut self, reference: Reference) {
        self.edit(reference.segment, |usage| {
            usage.chunks.insert(reference.chunk);
            usage.live_bytes += reference.bytes;
            usage.lost_chunks += u32::from(reference.is_lost);
        });
    }

    pub fn remove(&mut self, reference: Reference) {
        self.edit(reference.segment, |usage| {
            // The segment may have been unknown when the reference was added.
            if usage.chunks.remove(&reference.chunk) {
                usage.live_bytes -= reference.bytes;
                usage.lost_chunks -= u32::from(reference.is_lost);
            }
        });
    }

    fn edit(&mut self, id: SegmentId, edit: impl FnOnce(&mut SegmentUsage)) {
        let Some(usage) = self.segments.get_mut(&id) else {
            return;
        };
        self.ranks.remove(&usage.rank(id));
        self.unreferenced -= u64::from(usage.live_bytes == 0);
        edit(usage);
        self.unreferenced += u64::from(usage.live_bytes == 0);
        self.ranks.insert(usage.rank(id));
        self.resized.insert(id);
    }

    pub fn unreferenced_count(&self) -> u64 {
        self.unreferenced
    }

    /// The segments without a lost chunk that have at least `live_bytes`, emptiest first.
    pub fn emptiest(&self, live_bytes: u64) -> impl Iterator<Item = (SegmentId, u64)> {
        let ranks = self.ranks.range(
            Rank {
                live_bytes,
                ..Rank::default()
            }..,
        );
        let ranks = ranks.take_while(|rank| !rank.has_lost_chunks);
        ranks.map(|rank| (rank.segment, rank.live_bytes))
    }

    pub fn take_resized(&mut self) -> Option<(SegmentId, u64)> {
        let id = self.resized.pop_first()?;
        Some((id, self.segments[&id].live_bytes))
    }

    pub fn assert_equal(&self, recounted: &Self) {
        assert_eq!(
            self.segments, recounted.segments,
            "the segments' usage has drifted"
        );
        assert_eq!(self.ranks, recounted.ranks);
        assert_eq!(self.unreferenced, recounted.unreferenced);
    }
}
