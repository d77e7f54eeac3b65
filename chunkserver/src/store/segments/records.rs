//! What a checkpoint records of the segments.

use std::collections::BTreeSet;

use super::layout::Segment;
use super::state::Segments;

use crate::format::SegmentRecord;
use crate::store::ids::SegmentId;

impl Segments {
    /// A segment as far as it is durable. `first_entry` is the offset of its first stripe that
    /// holds an entry which is not durable yet.
    pub fn record_of(&self, segment: &Segment, first_entry: Option<u64>) -> SegmentRecord {
        let open = self.open.get(&segment.id());
        let length = open.map_or(segment.length, |open| open.durable);
        let log = open.filter(|open| open.lane.is_log());
        SegmentRecord {
            length,
            scan_from: log.map(|_| first_entry.map_or(length, |first| first.min(length))),
            holes: self.holes.span(segment.id()),
            ..segment.to_record()
        }
    }

    /// Has the next checkpoint record a segment again.
    pub fn record_again(&mut self, id: SegmentId) {
        self.edit_segment(id);
    }

    pub fn changed_count(&self) -> usize {
        self.changed.len()
    }

    /// Takes up to `count` of the segments that were added, changed or retired.
    pub fn take_changed(&mut self, count: usize) -> Vec<SegmentId> {
        std::iter::from_fn(|| self.changed.pop_first())
            .take(count)
            .collect()
    }

    pub fn take_all_changed(&mut self) -> BTreeSet<SegmentId> {
        std::mem::take(&mut self.changed)
    }
}
