//! Stripes that cannot be decoded, and the chunks that survive in them.
//!
//! A chunk whose own blocks of such a stripe are good can still be read, but no parity protects
//! it, and no rebuild can change that. It is *exposed* until it has been copied elsewhere.

use std::collections::BTreeMap;
use std::ops::Range;

use super::State;
use crate::format::{Chunk, Span};

/// By segment, the holes that may hold an exposed chunk: ranges of its zones, in order.
#[derive(Clone, Default)]
pub(in crate::store) struct Holes(BTreeMap<u64, Vec<Range<u64>>>);

impl Holes {
    fn add(&mut self, segment: u64, hole: Range<u64>) {
        let holes = self.0.entry(segment).or_default();
        let first = holes.partition_point(|other| other.end < hole.start);
        let last = holes.partition_point(|other| other.start <= hole.end);
        let merged = holes.drain(first..last).fold(hole, |hole, other| {
            hole.start.min(other.start)..hole.end.max(other.end)
        });
        holes.insert(first, merged);
    }

    pub(in crate::store) fn forget(&mut self, segment: u64) {
        self.0.remove(&segment);
    }

    pub(in crate::store) fn of(&self, segment: u64) -> &[Range<u64>] {
        self.0.get(&segment).map_or(&[], Vec::as_slice)
    }

    /// The segments that have any.
    pub(in crate::store) fn segments(&self) -> impl ExactSizeIterator<Item = u64> {
        self.0.keys().copied()
    }

    pub(in crate::store) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// What a checkpoint keeps, so that its size stays bounded: one span over all of them.
    pub(super) fn span(&self, segment: u64) -> Option<Span> {
        let holes = self.of(segment);
        Some(Span {
            start: holes.first()?.start,
            end: holes.last()?.end,
        })
    }

    /// The segments in whose holes a chunk that is not lost has bytes.
    pub(in crate::store) fn exposing<'a>(
        &'a self,
        chunk: &'a Chunk,
        data_shards: usize,
    ) -> impl Iterator<Item = u64> + 'a {
        let extents = chunk.extents.iter().filter(move |extent| {
            let holes = self.of(extent.segment);
            !holes.is_empty() && !chunk.lost && {
                let range = extent.zone_range(data_shards);
                let next = holes.partition_point(|hole| hole.end <= range.start);
                holes.get(next).is_some_and(|hole| hole.start < range.end)
            }
        });
        extents.map(|extent| extent.segment)
    }
}

impl State {
    /// Notes a stripe that cannot be decoded, and has its segment scrubbed and its chunks judged.
    pub(in crate::store) fn note_hole(&mut self, segment: u64, hole: Range<u64>) {
        if self.segments.get(segment).is_some() {
            self.segments.holes.add(segment, hole);
            self.segments.unscrubbed.insert(segment);
            self.note_suspect(segment);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn holes_that_touch_are_merged_in_any_order() {
        let mut holes = Holes::default();
        for hole in [40..50, 10..20, 70..80, 10..20, 20..30, 45..70, 0..5] {
            holes.add(1, hole);
        }
        assert_eq!(holes.of(1), [0..5, 10..30, 40..80]);
        assert_eq!(holes.span(1), Some(Span { start: 0, end: 80 }));
        assert_eq!(holes.span(2), None);
    }
}
