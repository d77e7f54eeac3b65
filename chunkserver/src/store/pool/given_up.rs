//! What the operator has given up is kept for as long as it is not in the way.
//!
//! A failed drive is read as a *last resort*, while the other drives cannot give some data. A
//! segment that cannot be rebuilt without an absent failed drive is *set aside*: it keeps its
//! members, and what can be read of it is copied out. A segment that no chunk refers to, after a
//! recovery that could not read some logs, is a *leftover*: `salvage` can use it if drives return.

use std::collections::BTreeSet;
use std::time::Duration;

use super::layout::Segment;
use super::state::Pool;
use crate::DriveId;
use crate::format::epoch_of;
use crate::queue::{Condition, Queue};
use crate::store::ids::SegmentId;

#[derive(Default)]
pub struct GivenUp {
    /// Drives that can be read again, and whose lost chunks are yet to be checked anew.
    unreviewed: BTreeSet<DriveId>,
    leftovers: BTreeSet<SegmentId>,
    /// The newest segment that has joined the table without enough members to be decoded.
    pub(super) last_incomplete: Option<SegmentId>,
}

impl Pool {
    /// Gives a failed drive a queue that is only read.
    pub fn attach_last_resort(&mut self, id: DriveId, queue: Queue) {
        let drive = self.drives.by_id.get_mut(&id).expect("the caller found it");
        drive.name = queue.name().into();
        drive.last_resort = Some(queue);
        self.want_review(id);
        self.unswept.insert(id);
    }

    /// Lets go of the last resorts that do not answer, or of all unless they `are_needed`.
    pub fn release_last_resorts(&mut self, are_needed: bool, io_timeout: Duration) {
        let is_useless = |queue: &mut Queue| {
            !are_needed
                || queue.condition() != Condition::Readable
                || queue.silence().is_some_and(|silence| silence >= io_timeout)
        };
        for drive in self.drives.by_id.values_mut() {
            let released = drive.last_resort.take_if(is_useless);
            released.inspect(Queue::release);
        }
    }

    /// Has all lost chunks checked anew, now that a drive is back.
    pub fn want_review(&mut self, id: DriveId) {
        self.given_up.unreviewed.insert(id);
    }

    /// A drive that is back, and may hold bytes of chunks which count as lost.
    pub fn unreviewed_drive(&self) -> Option<DriveId> {
        self.given_up.unreviewed.first().copied()
    }

    pub fn mark_reviewed(&mut self, id: DriveId) {
        self.given_up.unreviewed.remove(&id);
    }

    /// Stops rebuilding a segment, and has its chunks read, and copied out if they can be.
    pub fn set_aside(&mut self, id: SegmentId) {
        self.expose_segment(id);
        self.stop_rebuilding(id);
        self.events.count("segment_set_aside");
    }

    /// Treats all of a segment as a hole, so that each of its chunks is found lost or is copied.
    pub fn expose_segment(&mut self, id: SegmentId) {
        if let Some(length) = self.segment(id).map(Segment::length) {
            self.note_hole(id, 0..length);
        }
    }

    fn stop_rebuilding(&mut self, id: SegmentId) {
        if let Some(segment) = self.segments.get_mut(&id) {
            segment.is_set_aside = true;
            self.assess(id);
        }
    }

    pub fn leftovers(&self) -> &BTreeSet<SegmentId> {
        &self.given_up.leftovers
    }

    /// Keeps those of the `dead` segments whose chunks an unreadable log may state. A log states
    /// only bytes of its own epoch and of earlier ones.
    pub fn keep_leftovers(&mut self, dead: impl Iterator<Item = SegmentId>) {
        let Some(last) = self.given_up.last_incomplete else {
            return;
        };
        for id in dead.filter(|id| epoch_of(id.0) <= epoch_of(last.0)) {
            self.given_up.leftovers.insert(id);
            self.stop_rebuilding(id);
            self.events.count("leftover_kept");
        }
    }

    /// Lets the next checkpoint free a segment, if it is a leftover.
    pub fn release_leftover(&mut self, id: SegmentId) {
        self.given_up.leftovers.remove(&id);
    }

    /// Lets the next checkpoint free the leftovers.
    pub fn release_leftovers(&mut self) {
        self.given_up.leftovers.clear();
    }
}
