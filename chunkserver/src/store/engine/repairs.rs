//! Where repair stands, as far as others need to know.

use zone_alloc::ZoneAddress;

use super::reports::RescueActivity;
use super::state::Engine;
use crate::store::ids::SegmentId;
use crate::store::pool::{Drive, RepairRoom, Segment, Space};

impl Engine {
    /// Points a member at its rebuilt copy, which is durable.
    pub fn replace_member(&mut self, id: SegmentId, member: usize, place: ZoneAddress) {
        tracing::trace!(segment = id.0, member, ?place, "a member has moved");
        self.pool
            .replace_member(id, member, place, self.checkpoints.upcoming());
        self.events.count("member_rebuilt");
        self.release_held_replies();
    }

    pub fn repair_room(&self) -> RepairRoom {
        let space = self.space();
        RepairRoom {
            drives: self.pool.repair_destinations(&space),
            may_crowd: self.pool.drives().has_domain_limit() && !self.room_is_coming(&space),
        }
    }

    /// Whether free segments are short, and the cleaner is going to make more.
    fn room_is_coming(&self, space: &Space) -> bool {
        let can_gain = || {
            let emptiest = self.catalog.emptiest().next();
            self.moves.has_victims()
                || self.freeing_segments(&self.held_segments()) > 0
                || emptiest.is_some_and(|(_, live_bytes)| live_bytes < space.worth_cleaning_bytes())
        };
        !space.has_room_for_clients()
            && self.used_bytes() <= self.pool.capacity_bytes()
            && !self.reports.cleaner.is_stuck()
            && self.can_copy()
            && can_gain()
    }

    /// Whether repair has a segment to look at.
    pub fn has_repairs_queued(&self) -> bool {
        let needs = self.pool.needs();
        needs.has_queue() || (needs.has_parked() && needs.may_unpark(&self.repair_room()))
    }

    /// Whether something that was mended or freed is so only in memory.
    pub fn has_unsaved_repairs(&self) -> bool {
        self.pool.has_unsaved_repairs()
            || self
                .pool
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
        if !self.pool.leftovers().is_empty() && self.leftovers_are_in_the_way() {
            self.pool.release_leftovers();
        }
    }

    /// The segments that a checkpoint may free now: nothing refers to them or holds them, and they
    /// are not kept as leftovers.
    pub fn dead_segments(&self) -> impl Iterator<Item = SegmentId> {
        let held = self.held_segments();
        let leftovers = self.pool.leftovers();
        let unreferenced = self.catalog.unreferenced();
        unreferenced.filter(move |id| !held.contains(id) && !leftovers.contains(id))
    }

    /// A drive that can leave the table now. One does at a time, and k+m always stay.
    pub fn emptied_drive(&self) -> Option<&Drive> {
        let drives = self.pool.drives();
        let emptied = drives
            .iter()
            .filter(|drive| drive.is_given_up() && drive.members().count() == 0);
        let can_shrink = || {
            drives.count() > self.config.width() && drives.has_table(&self.checkpoints.drive_table)
        };
        emptied
            .min_by_key(|drive| drive.is_present())
            .filter(|_| can_shrink())
    }

    /// Whether only reads of old copies keep the emptied drive from leaving.
    pub fn drive_awaits_readers(&self) -> bool {
        self.emptied_drive()
            .is_some_and(|drive| drive.is_present() && self.pool.retired().is_pinned_on(drive.id()))
    }

    /// Whether repair is at work, or will be without anyone's help.
    pub fn repair_is_active(&self) -> bool {
        let (pool, reports) = (&self.pool, &self.reports);
        let closing = pool.open_segments().filter(|open| !open.is_accepting());
        let is_working = reports.repairs > 0
            || self.held.is_some()
            || pool.is_sweeping()
            || self.has_repairs_queued()
            || !pool.holes().suspects().is_empty()
            || pool.unreviewed_drive().is_some()
            || reports.rescue == RescueActivity::Running
            || self.segment_to_rescue(SegmentId::default()).is_some()
            || self.checkpoints.is_pending()
            || self.checkpoint_is_degraded()
            || self.has_unsaved_repairs()
            || pool.drives().any_is_recovering()
            || self.emptied_drive().is_some()
            || (reports.cleaner.may_gain() && !pool.needs().is_empty())
            || closing
                .filter_map(|open| pool.segment(open.id()))
                .any(|segment| Segment::needy_margin(segment).is_some());
        is_working && pool.drives().has_quorum() && self.checkpoints.stuck.is_none()
    }
}
