//! Noting damaged members and holes, and which segments are yet to be checked for lost chunks.

use std::ops::Range;

use super::state::Engine;
use crate::DriveId;
use crate::store::ids::SegmentId;
use crate::store::segments::Layout;

impl Engine {
    /// Notes that a member, read through `layout`, is bad at `offset`.
    pub fn note_damage(&mut self, layout: &Layout, member: usize, offset: u64) {
        if self
            .segments
            .note_damage(&mut self.drives, layout, member, offset)
        {
            self.close_and_flush(layout.id);
        }
    }

    /// Notes a stripe that cannot be decoded, and has its segment scrubbed and its chunks checked.
    pub fn note_hole(&mut self, id: SegmentId, hole: Range<u64>) {
        self.segments.note_hole(id, hole);
    }

    /// Treats all of a segment as a hole, so that each of its chunks is found lost or is copied.
    pub fn expose_segment(&mut self, id: SegmentId) {
        self.segments.expose_segment(id);
    }

    /// Drops the holes of a segment, which expose no chunk.
    pub fn forget_holes(&mut self, id: SegmentId) {
        self.segments.forget_holes(id);
    }

    /// Has the chunks in a segment read, to find which are lost.
    pub fn note_suspect(&mut self, id: SegmentId) {
        self.segments.holes_mut().add_suspect(id);
    }

    pub fn clear_suspect(&mut self, id: SegmentId) {
        self.segments.holes_mut().remove_suspect(id);
    }

    /// Returns whether the segment has a hole that no scrub has followed up yet.
    pub fn take_unscrubbed(&mut self, id: SegmentId) -> bool {
        self.segments.holes_mut().take_unscrubbed(id)
    }

    /// Has a segment scrubbed again once a drive is back.
    pub fn note_unjudged(&mut self, id: SegmentId) {
        self.segments.holes_mut().add_unjudged(id);
    }

    /// Notes that the lost chunks have been queued for a check, now that a drive is back.
    pub fn mark_reviewed(&mut self, id: DriveId) {
        self.drives.mark_reviewed(id);
        self.segments.holes_mut().retry_unjudged();
    }
}
