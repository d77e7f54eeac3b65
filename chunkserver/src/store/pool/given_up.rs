//! What the operator has given up is kept for as long as it is not in the way.
//!
//! A failed drive is read as a *last resort*, while the other drives cannot give some data. A
//! segment that cannot be rebuilt without an absent failed drive is *set aside*: it keeps its
//! members, and what can be read of it is copied out. A segment that no chunk refers to, because a
//! recovery could not read its log, is a *leftover*: `salvage` can read it if its drives return.

use std::collections::BTreeSet;
use std::time::Duration;

use super::drive::Drive;
use super::layout::Segment;
use super::state::Pool;
use crate::DriveId;
use crate::queue::{Condition, Queue};
use crate::store::ids::SegmentId;

#[derive(Default)]
pub struct GivenUp {
    /// Failed drives that have just become last resorts, and whose segments are yet to be read again.
    unreviewed: BTreeSet<DriveId>,
    leftovers: BTreeSet<SegmentId>,
    /// A segment has joined the table without enough members to be decoded.
    pub(super) has_seen_incomplete: bool,
}

impl Pool {
    /// Gives a failed drive a queue that is only read.
    pub fn attach_last_resort(&mut self, id: DriveId, queue: Queue) {
        let drive = self.drives.by_id.get_mut(&id).expect("the caller found it");
        drive.name = queue.name().into();
        drive.last_resort = Some(queue);
        self.given_up.unreviewed.insert(id);
        self.unswept.insert(id);
        self.events.count("failed_drive_read");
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

    /// A last resort that may hold bytes of chunks which count as lost.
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

    /// Keeps those of the `dead` segments that a recovery found too few members of, unless they
    /// would hold up a drive that is to leave.
    pub fn keep_leftovers(&mut self, dead: impl Iterator<Item = SegmentId>) {
        if !self.given_up.has_seen_incomplete {
            return;
        }
        let is_kept = |id: &SegmentId| {
            let layout = self.segments[id].layout();
            let members = layout.members.iter();
            let mut drives = members.filter_map(|member| self.drives.of(member));
            layout.is_incomplete() && !drives.any(Drive::is_given_up)
        };
        let kept: BTreeSet<_> = dead.filter(is_kept).collect();
        for id in &kept - self.leftovers() {
            self.stop_rebuilding(id);
            self.events.count("leftover_kept");
        }
        self.given_up.leftovers = kept;
    }

    /// Lets the next checkpoint free the leftovers.
    pub fn release_leftovers(&mut self) {
        self.given_up.leftovers.clear();
    }
}
