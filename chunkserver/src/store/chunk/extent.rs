//! Extents, and arithmetic on a chunk's list of them, which is in order and has no overlaps.

use std::ops::Range;

use crate::device::BLOCK_BYTES;
use crate::format::{ExtentRecord, HEADER_BYTES, Header};
use crate::limits::SHARDS_MAX;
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
    /// How many data shards fewer than the pool's first k its segment has. It may have more.
    pub narrowed_by: i16,
    /// If this is not 0, the stripes form *blocks* of one row more. The bytes of a block fill the
    /// first shard of all its stripes, then the second, and so on.
    pub extra_rows: u8,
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
            narrowed_by: i16::from(record.narrowed_by as u8) - i16::from(record.widened_by as u8),
            extra_rows: record.extra_rows as u8,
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
            narrowed_by: extent.narrowed_by.max(0) as u32,
            widened_by: (-extent.narrowed_by).max(0) as u32,
            extra_rows: extent.extra_rows.into(),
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

    /// Completes a gathered extent, which has come to lie in the stripe `first` or in a block of so
    /// many `rows` from there on.
    pub fn sealed_as(self, first: &Header, rows: usize) -> Self {
        Self {
            shard_blocks: (first.shard_bytes / BLOCK_BYTES) as u32,
            extra_rows: rows.saturating_sub(1) as u8,
            ..self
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

    fn shard_bytes(&self) -> u64 {
        u64::from(self.shard_blocks) * BLOCK_BYTES as u64
    }

    fn data_shards(&self, k: usize) -> u64 {
        (k as i16 - self.narrowed_by).clamp(1, SHARDS_MAX as i16) as u64
    }

    fn rows(&self) -> u64 {
        1 + u64::from(self.extra_rows)
    }

    /// The column that holds the chunk's byte `at`, counted through all of the extent's blocks.
    fn column(&self, at: u64) -> u64 {
        (self.skip + (at - self.at)) / (self.rows() * self.shard_bytes())
    }

    /// Where the extent's stripe with this index starts.
    fn stripe_offset(&self, index: u64) -> u64 {
        u64::from(self.stripe_block) * BLOCK_BYTES as u64
            + index * (HEADER_BYTES as u64 + self.shard_bytes())
    }

    /// Where the chunk's byte `at` lies, and those that follow it in the same stripe. `k` is the
    /// pool's first.
    pub fn locate(&self, at: u64, k: usize) -> StripeRange {
        let shard_bytes = self.shard_bytes();
        let data_shards = self.data_shards(k);
        let position = self.skip + (at - self.at);
        let column = self.column(at);
        let shard = column % data_shards;
        let row = position / shard_bytes % self.rows();
        let start = shard * shard_bytes + position % shard_bytes;
        let shards_end = if self.extra_rows == 0 {
            data_shards
        } else {
            shard + 1
        };
        let end = (shards_end * shard_bytes).min(start + (self.range().end - at));
        StripeRange {
            offset: self.stripe_offset(column / data_shards * self.rows() + row),
            shard_bytes: shard_bytes as usize,
            rotation: self.rotation as usize,
            payload: start as usize..end as usize,
        }
    }

    /// The part of the member zones that holds the extent.
    pub fn zone_range(&self, k: usize) -> Range<u64> {
        let last = self.range().end - 1;
        if self.column(self.at) == self.column(last) {
            return self.locate(self.at, k).offset..self.locate(last, k).end();
        }
        let block = |at| self.column(at) / self.data_shards(k);
        let start_of = |block| self.stripe_offset(block * self.rows());
        start_of(block(self.at))..start_of(block(last) + 1)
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
                extent.extra_rows,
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
    fn the_bytes_of_a_block_run_down_its_columns() {
        let of_block = |skip, length| Extent {
            skip,
            extra_rows: 2,
            ..extent(0, length, 0)
        };
        let whole = of_block(0, 12 * 4096);
        let place = |cell: u64| {
            let stripe = whole.locate(cell * 4096, 2);
            (stripe.offset / 8192, stripe.payload)
        };
        assert_eq!(place(1), (1, 0..4096));
        assert_eq!(place(3), (0, 4096..8192));
        assert_eq!(place(8), (5, 0..4096));
        assert_eq!(of_block(4096, 4097).zone_range(2), 8192..3 * 8192);
        assert_eq!(of_block(3 * 4096 - 1, 2).zone_range(2), 0..3 * 8192);
    }

    #[test]
    fn an_extent_that_is_wider_than_the_first_code_keeps_its_width_in_a_record() {
        let wide = Extent {
            narrowed_by: -14,
            ..extent(0, 100_000, 0)
        };
        assert_eq!(Extent::from(&ExtentRecord::from(&wide)), wide);
        assert_eq!(wide.locate(0, 6).payload, 0..20 * 4096);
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
            extra_rows: 3,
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
