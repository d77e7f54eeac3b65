//! What the operator has given up is kept for as long as it is not in the way.
//!
//! A failed drive is read as a *last resort*, while the other drives cannot give some data. A
//! segment that cannot be rebuilt without a missing failed drive is *set aside*: it keeps its
//! members, and what can be read of it is copied out. A segment that no chunk refers to, after a
//! recovery that could not read some logs, is a *leftover*: `salvage` can use it if drives return.

use std::collections::BTreeSet;

use super::layout::Segment;
use super::state::Segments;
use crate::store::drives::Drives;

use crate::format::epoch_of;

use crate::store::ids::SegmentId;

impl Segments {
    /// Stops rebuilding a segment, and has its chunks read, and copied out if they can be.
    pub fn set_aside(&mut self, drives: &Drives, id: SegmentId) {
        self.expose_segment(id);
        self.stop_rebuilding(drives, id);
        self.events.count("segment_set_aside");
    }

    /// Treats all of a segment as a hole, so that each of its chunks is found lost or is copied.
    pub fn expose_segment(&mut self, id: SegmentId) {
        if let Some(length) = self.get(id).map(Segment::length) {
            self.note_hole(id, 0..length);
        }
    }

    fn stop_rebuilding(&mut self, drives: &Drives, id: SegmentId) {
        if let Some(segment) = self.by_id.get_mut(&id) {
            segment.is_set_aside = true;
            self.assess(drives, id);
        }
    }

    pub fn leftovers(&self) -> &BTreeSet<SegmentId> {
        &self.leftovers
    }

    /// Keeps those of the `dead` segments whose chunks an unreadable log may state. A log states
    /// only bytes of its own epoch and of earlier ones.
    pub fn keep_leftovers(&mut self, drives: &Drives, dead: impl Iterator<Item = SegmentId>) {
        let Some(last) = self.last_incomplete else {
            return;
        };
        for id in dead.filter(|id| epoch_of(id.0) <= epoch_of(last.0)) {
            self.leftovers.insert(id);
            self.codes.remove(id, self.by_id[&id].layout().code());
            self.stop_rebuilding(drives, id);
            self.events.count("leftover_kept");
        }
    }

    /// Lets the next checkpoint free a segment, if it is a leftover.
    pub fn release_leftover(&mut self, id: SegmentId) {
        self.leftovers.remove(&id);
    }

    /// Lets the next checkpoint free the leftovers.
    pub fn release_leftovers(&mut self) {
        self.leftovers.clear();
    }
}
