//! Stripes that cannot be decoded, and the segments whose chunks may be lost.
//!
//! A chunk whose own blocks of such a stripe are good can still be read, but no parity protects
//! it, and no rebuild can change that. It is *exposed* until it has been copied elsewhere.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::format::Span;
use crate::store::chunk::Extent;
use crate::store::ids::SegmentId;

#[derive(Default)]
pub struct Holes {
    /// By segment, the holes that may hold an exposed chunk: ranges of its zones, in order.
    ranges: BTreeMap<SegmentId, Vec<Range<u64>>>,
    /// Segments whose chunks are yet to be read, to find which are lost.
    suspects: BTreeSet<SegmentId>,
    /// Segments with a hole that no scrub has been through since. They may have more.
    unscrubbed: BTreeSet<SegmentId>,
    /// Segments with damage that a scrub could not judge, because too many drives were missing.
    unjudged: BTreeSet<SegmentId>,
}

impl Holes {
    pub fn is_empty(&self) -> bool {
        self.ranges.is_empty()
    }

    pub fn of(&self, segment: SegmentId) -> &[Range<u64>] {
        self.ranges.get(&segment).map_or(&[], Vec::as_slice)
    }

    pub fn segment_count(&self) -> usize {
        self.ranges.len()
    }

    /// The segments that have holes, starting at `first` and wrapping around.
    pub fn segments_around(&self, first: SegmentId) -> impl Iterator<Item = SegmentId> {
        self.ranges
            .range(first..)
            .chain(self.ranges.range(..first))
            .map(|(&id, _)| id)
    }

    pub fn suspects(&self) -> &BTreeSet<SegmentId> {
        &self.suspects
    }

    /// Whether an extent has bytes in a hole.
    pub fn touches(&self, extent: &Extent, k: usize) -> bool {
        let holes = self.of(extent.segment);
        let range = extent.zone_range(k);
        let next = holes.partition_point(|hole| hole.end <= range.start);
        holes.get(next).is_some_and(|hole| hole.start < range.end)
    }

    /// One span over all holes of a segment. A checkpoint keeps no more, to bound its size.
    pub(super) fn span(&self, segment: SegmentId) -> Option<Span> {
        let holes = self.of(segment);
        Some(Span {
            start: holes.first()?.start,
            end: holes.last()?.end,
        })
    }

    pub(super) fn add(&mut self, segment: SegmentId, hole: Range<u64>) {
        let holes = self.ranges.entry(segment).or_default();
        let first = holes.partition_point(|other| other.end < hole.start);
        let last = holes.partition_point(|other| other.start <= hole.end);
        let merged = holes.drain(first..last).fold(hole, |hole, other| {
            hole.start.min(other.start)..hole.end.max(other.end)
        });
        holes.insert(first, merged);
        self.unscrubbed.insert(segment);
        self.suspects.insert(segment);
    }

    pub fn add_suspect(&mut self, segment: SegmentId) {
        self.suspects.insert(segment);
    }

    pub fn remove_suspect(&mut self, segment: SegmentId) {
        self.suspects.remove(&segment);
    }

    pub fn take_unscrubbed(&mut self, segment: SegmentId) -> bool {
        self.unscrubbed.remove(&segment)
    }

    pub fn add_unjudged(&mut self, segment: SegmentId) {
        self.unjudged.insert(segment);
    }

    /// Has those segments scrubbed again.
    pub fn retry_unjudged(&mut self) {
        self.suspects.extend(&self.unjudged);
        self.unscrubbed.append(&mut self.unjudged);
    }

    pub(super) fn forget(&mut self, segment: SegmentId) {
        self.ranges.remove(&segment);
    }

    pub(super) fn remove_segment(&mut self, segment: SegmentId) {
        self.forget(segment);
        self.unscrubbed.remove(&segment);
        self.unjudged.remove(&segment);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_that_touch_are_merged_in_any_order() {
        let mut holes = Holes::default();
        let id = SegmentId(1);
        for hole in [40..50, 10..20, 70..80, 10..20, 20..30, 45..70, 0..5] {
            holes.add(id, hole);
        }
        assert_eq!(holes.of(id), [0..5, 10..30, 40..80]);
        assert_eq!(holes.span(id), Some(Span { start: 0, end: 80 }));
        assert_eq!(holes.span(id.next()), None);
    }
}
