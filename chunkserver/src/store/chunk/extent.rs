//! Extents, and arithmetic on a chunk's list of them, which is in order and has no overlaps.

use std::ops::Range;

use crate::device::BLOCK_BYTES;
use crate::format::{ExtentRecord, HEADER_BYTES};
use crate::store::ids::{SegmentId, SegmentOffset};

/// The most that an extent adds to an entry.
pub const EXTENT_ENCODED_BYTES_MAX: usize = 56;

/// A run of a chunk's bytes in consecutive stripes of one shard size and rotation, or of zeros.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Extent {
    /// Where in the chunk the run starts.
    pub at: u64,
    pub length: u64,
    pub segment: SegmentId,
    /// Where the first stripe starts in the member zones, in blocks.
    pub stripe_block: u32,
    pub shard_blocks: u32,
    pub rotation: u32,
    /// How many bytes of those stripes' data shards come before the run.
    pub skip: u64,
    /// The segment whose log states the extent, if that is not the extent's own.
    pub noted_in: Option<SegmentId>,
    /// How many data shards fewer than the pool's k its segment has.
    pub narrowed_by: u32,
}

impl From<&ExtentRecord> for Extent {
    fn from(record: &ExtentRecord) -> Self {
        Self {
            at: record.at,
            length: record.length,
            segment: SegmentId(record.segment),
            stripe_block: record.stripe_block,
            shard_blocks: record.shard_blocks,
            rotation: record.rotation,
            skip: record.skip,
            noted_in: (record.noted_in != 0).then_some(SegmentId(record.noted_in)),
            narrowed_by: record.narrowed_by,
        }
    }
}

impl From<&Extent> for ExtentRecord {
    fn from(extent: &Extent) -> Self {
        Self {
            at: extent.at,
            length: extent.length,
            segment: extent.segment.0,
            stripe_block: extent.stripe_block,
            shard_blocks: extent.shard_blocks,
            rotation: extent.rotation,
            skip: extent.skip,
            noted_in: extent.noted_in.map_or(0, |segment| segment.0),
            narrowed_by: extent.narrowed_by,
        }
    }
}

/// The part of one stripe that holds some of an extent.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct StripeRange {
    pub offset: u64,
    pub shard_bytes: usize,
    pub rotation: usize,
    pub payload: Range<usize>,
}

impl StripeRange {
    pub fn end(&self) -> u64 {
        self.offset + (HEADER_BYTES + self.shard_bytes) as u64
    }
}

impl Extent {
    /// A run of zeros. It has the one segment id that no segment gets.
    pub fn zeros(range: Range<u64>) -> Self {
        Self {
            at: range.start,
            length: range.end - range.start,
            shard_blocks: 1,
            ..Self::default()
        }
    }

    pub fn is_zeros(&self) -> bool {
        self.segment == SegmentId::default()
    }

    pub fn range(&self) -> Range<u64> {
        self.at..self.at + self.length
    }

    /// The part of the extent within a range of the chunk.
    pub fn clip(&self, range: &Range<u64>) -> Option<Self> {
        let at = self.at.max(range.start);
        let end = self.range().end.min(range.end);
        (at < end).then(|| Self {
            at,
            length: end - at,
            skip: if self.is_zeros() {
                0
            } else {
                self.skip + (at - self.at)
            },
            ..*self
        })
    }

    /// Where the chunk's byte `at` lies, and those after it in the same stripe. `k` is the pool's.
    pub fn locate(&self, at: u64, k: usize) -> StripeRange {
        let shard_bytes = self.shard_blocks as usize * BLOCK_BYTES;
        let data_shards = k.saturating_sub(self.narrowed_by as usize).max(1);
        let stripe_bytes = (shard_bytes * data_shards) as u64;
        let position = self.skip + (at - self.at);
        let start = position % stripe_bytes;
        let end = stripe_bytes.min(start + (self.range().end - at));
        StripeRange {
            offset: self.first_offset()
                + position / stripe_bytes * (HEADER_BYTES + shard_bytes) as u64,
            shard_bytes,
            rotation: self.rotation as usize,
            payload: start as usize..end as usize,
        }
    }

    fn first_offset(&self) -> u64 {
        u64::from(self.stripe_block) * BLOCK_BYTES as u64
    }

    /// The part of the member zones that holds the extent.
    pub fn zone_range(&self, k: usize) -> Range<u64> {
        self.locate(self.at, k).offset..self.locate(self.range().end - 1, k).end()
    }

    /// How far its segment must be written to hold all of the extent.
    pub fn zone_end(&self, k: usize) -> SegmentOffset {
        self.segment.at(self.zone_range(k).end)
    }

    /// The segment whose log states the extent.
    pub fn note_segment(&self) -> SegmentId {
        self.noted_in.unwrap_or(self.segment)
    }

    pub fn set_note_segment(&mut self, segment: SegmentId) {
        self.noted_in = (segment != self.segment).then_some(segment);
    }

    fn is_continued_by(&self, next: &Self, k: usize) -> bool {
        let same = |extent: &Self| {
            (
                extent.segment,
                extent.shard_blocks,
                extent.rotation,
                extent.noted_in,
            )
        };
        let longer = Self {
            length: self.length + next.length,
            ..*self
        };
        same(self) == same(next)
            && self.range().end == next.at
            && (self.is_zeros() || longer.locate(next.at, k) == next.locate(next.at, k))
    }
}

/// Lays `new` over whatever held its range. Returns its index.
pub fn overlay(extents: &mut Vec<Extent>, new: Extent) -> usize {
    let first = extents.partition_point(|extent| extent.range().end <= new.at);
    let after = extents.partition_point(|extent| extent.at < new.range().end);
    let covered = &extents[first..after];
    let head = covered.first().and_then(|extent| extent.clip(&(0..new.at)));
    let tail = covered
        .last()
        .and_then(|extent| extent.clip(&(new.range().end..u64::MAX)));
    extents.splice(first..after, [head, Some(new), tail].into_iter().flatten());
    first + usize::from(head.is_some())
}

/// Like [`overlay`], but lengthens the extent before if `new` continues it on the drives.
pub fn extend(extents: &mut Vec<Extent>, new: Extent, k: usize) {
    let index = overlay(extents, new);
    if index > 0 && extents[index - 1].is_continued_by(&new, k) {
        extents[index - 1].length += extents.remove(index).length;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn extent(at: u64, length: u64, stripe_block: u32) -> Extent {
        Extent {
            at,
            length,
            segment: SegmentId(1),
            stripe_block,
            shard_blocks: 1,
            ..Extent::default()
        }
    }

    #[test]
    fn consecutive_full_stripes_become_one_extent_and_others_do_not() {
        let mut extents = Vec::new();
        extend(&mut extents, extent(0, 8192, 0), 2);
        extend(&mut extents, extent(8192, 100, 2), 2);
        assert_eq!(extents, [extent(0, 8292, 0)]);
        extend(&mut extents, extent(8292, 100, 4), 2);
        assert_eq!(extents.len(), 2);
        assert_eq!(extents[0].zone_range(2), 0..16384);
    }

    #[test]
    fn the_largest_extent_fits_its_allowance() {
        let bytes = crate::limits::CHUNK_BYTES_MAX;
        let largest = Extent {
            at: bytes,
            length: bytes,
            segment: SegmentId(u64::MAX),
            stripe_block: 1 << 24,
            shard_blocks: 256,
            rotation: 31,
            skip: bytes + (32 << 20),
            noted_in: Some(SegmentId(u64::MAX)),
            narrowed_by: 30,
        };
        let record = ExtentRecord::from(&largest);
        assert!(2 + prost::Message::encoded_len(&record) <= EXTENT_ENCODED_BYTES_MAX);
    }

    #[test]
    fn an_overlay_keeps_the_ends_of_what_it_cuts() {
        let mut extents = vec![extent(0, 100, 0), extent(100, 100, 2), extent(200, 100, 4)];
        assert_eq!(overlay(&mut extents, extent(50, 170, 8)), 1);
        let tail = Extent {
            skip: 20,
            ..extent(220, 80, 4)
        };
        assert_eq!(extents, [extent(0, 50, 0), extent(50, 170, 8), tail]);
    }
}
