//! The steps of repair, and where it stands as far as others need to know.

use std::collections::BTreeSet;

use zone_alloc::ZoneAddress;

use super::reports::RescueActivity;
use super::state::Engine;
use crate::DriveId;
use crate::store::drives::Drive;
use crate::store::ids::SegmentId;
use crate::store::segments::{RepairRoom, Segment, Urgency};
use crate::store::space::Space;

impl Engine {
    /// Takes the least protected segment off repair's queue.
    pub fn next_needy(&mut self, room: &RepairRoom) -> Option<Urgency> {
        self.segments.needs_mut().take_next(room)
    }

    pub fn put_back_needy(&mut self, urgency: Urgency) {
        self.segments.needs_mut().put_back(urgency);
    }

    /// Keeps a segment off the queue until a drive has room that is not among the `useless`, or,
    /// if it is parked `for_limit`, until repair may exceed the domain limit.
    pub fn park_needy(&mut self, urgency: Urgency, useless: BTreeSet<DriveId>, for_limit: bool) {
        self.segments.needs_mut().park(urgency, useless, for_limit);
    }

    /// Works out again what a segment needs, and queues it for repair if it needs anything.
    pub fn assess(&mut self, id: SegmentId) {
        self.segments.assess(&self.drives, id);
    }

    /// Stops rebuilding a segment, and has its chunks read, and copied out if they can be.
    pub fn set_aside(&mut self, id: SegmentId) {
        self.segments.set_aside(&self.drives, id);
    }

    /// Has a checkpoint free a segment that no chunk refers to, even if it is a leftover.
    pub fn free_unreferenced(&mut self, id: SegmentId) {
        self.segments.release_leftover(id);
        self.want_checkpoint();
    }

    /// Takes a free zone for a member that is being rebuilt.
    pub fn claim_zone(&mut self, drive: DriveId) -> Option<ZoneAddress> {
        self.drives.claim_zone(drive)
    }

    /// Gives back a claimed zone that no member has come to use.
    pub fn free_zone(&mut self, place: ZoneAddress) {
        self.drives.free_zone(place);
    }

    /// Points a member at its rebuilt copy, which is durable.
    pub fn replace_member(&mut self, id: SegmentId, member: usize, place: ZoneAddress) {
        tracing::trace!(segment = id.0, member, ?place, "a member has moved");
        self.segments.replace_member(
            &mut self.drives,
            id,
            member,
            place,
            self.checkpoints.upcoming(),
        );
        self.events.count("member_rebuilt");
        self.release_held_replies();
    }

    pub fn repair_room(&self) -> RepairRoom {
        let space = self.space();
        RepairRoom {
            drives: self.capacity().repair_destinations(&space),
            may_crowd: self.drives.has_domain_limit() && !self.room_is_coming(&space),
        }
    }

    /// Whether free segments are short, and the cleaner is going to make more.
    pub fn room_is_coming(&self, space: &Space) -> bool {
        !space.has_room_for_clients() && self.can_gain_space(space)
    }

    /// Whether the cleaner can free more segments.
    pub fn can_gain_space(&self, space: &Space) -> bool {
        let can_gain = || {
            let emptiest = self.index.emptiest().next();
            self.moves.has_victims()
                || self.freeing_segments(&self.held_segments()) > 0
                || emptiest.is_some_and(|(_, live_bytes)| {
                    live_bytes * space.width < space.worth_cleaning_bytes()
                })
        };
        self.used_bytes() <= self.capacity().bytes_of(space.total)
            && !self.reports.cleaner.is_stuck()
            && self.can_copy()
            && can_gain()
    }

    /// Whether repair has a segment to look at.
    pub fn has_repairs_queued(&self) -> bool {
        let needs = self.segments.needs();
        needs.has_queue() || (needs.has_parked() && needs.may_unpark(&self.repair_room()))
    }

    /// Whether something that was mended or freed is so only in memory.
    pub fn has_unsaved_repairs(&self) -> bool {
        self.segments.has_unsaved_repairs()
            || self
                .segments
                .retired()
                .awaiting_checkpoint(self.checkpoints.durable)
                > 0
    }

    /// Whether puts or checkpoints need the space of the leftovers of a recovery.
    fn leftovers_are_in_the_way(&self) -> bool {
        let space = self.space();
        space.free < space.checkpoint_reserve
            || (!space.has_room_for_clients() && self.check_takes_puts().is_ok())
    }

    pub fn release_leftovers_if_in_the_way(&mut self) {
        if !self.segments.leftovers().is_empty() && self.leftovers_are_in_the_way() {
            self.segments.release_leftovers();
        }
    }

    /// The segments that a checkpoint may free now: nothing refers to them or holds them, and they
    /// are not kept as leftovers.
    pub fn dead_segments(&self) -> impl Iterator<Item = SegmentId> {
        let held = self.held_segments();
        let leftovers = self.segments.leftovers();
        let unreferenced = self.index.unreferenced();
        unreferenced.filter(move |id| !held.contains(id) && !leftovers.contains(id))
    }

    /// A drive that can leave the table now. One does at a time, and k+m and a quorum always stay.
    pub fn emptied_drive(&self) -> Option<&Drive> {
        let drives = &self.drives;
        let emptied = drives
            .iter()
            .filter(|drive| drive.is_given_up() && drive.is_empty());
        let can_shrink = || {
            drives.count() > self.config.width() && drives.has_table(&self.checkpoints.drive_table)
        };
        emptied
            .min_by_key(|drive| drive.is_present())
            .filter(|drive| can_shrink() && drives.has_quorum_without(drive.id()))
    }

    /// Whether only reads of old copies keep the emptied drive from leaving.
    pub fn drive_awaits_readers(&self) -> bool {
        self.emptied_drive().is_some_and(|drive| {
            drive.is_present() && self.segments.retired().is_pinned_on(drive.id())
        })
    }

    /// Whether repair is at work, or will be without anyone's help.
    pub fn repair_is_active(&self) -> bool {
        let reports = &self.reports;
        let closing = self.segments.open().filter(|open| !open.is_accepting());
        let is_working = reports.repairs > 0
            || self.held.is_some()
            || self.is_sweeping()
            || self.has_repairs_queued()
            || !self.segments.holes().suspects().is_empty()
            || self.drives.unreviewed_drive().is_some()
            || reports.rescue == RescueActivity::Running
            || self.segment_to_rescue(SegmentId::default()).is_some()
            || self.checkpoints.is_pending()
            || self.checkpoint_is_degraded()
            || self.is_mending_runs()
            || self.has_unsaved_repairs()
            || self.drives.any_is_recovering()
            || self.emptied_drive().is_some()
            || (reports.cleaner.may_gain() && !self.segments.needs().is_empty())
            || closing
                .filter_map(|open| self.segments.get(open.id()))
                .any(|segment| Segment::needy_margin(segment).is_some());
        is_working && self.drives.has_quorum() && self.checkpoints.stuck.is_none()
    }
}
