//! Going around a slow drive without waiting for the writes that it has been given.
//!
//! Its members are ended, which leaves their last stripes a shard short. Delay must not cost
//! protection, so nothing is acknowledged until those members have been rebuilt on other drives
//! and a checkpoint says so.

use tokio::time::Instant;

use super::held_replies::HeldReplies;
use super::state::Engine;
use crate::store::drives::{Drive, Fit};
use crate::store::ids::SegmentId;
use crate::store::journal::Waiter;
use crate::store::segments::OpenSegment;
use crate::{DriveId, Error};

/// If no drive has failed, a held write fails after at most this many times `io_timeout`.
const TIMEOUTS_MAX: u32 = 4;

impl Engine {
    /// Whether a drive has stripes of open segments to write or flush.
    pub fn waits_for_drive(&self, id: DriveId) -> bool {
        let mut open = self.segments.open();
        open.any(|open| open.unflushed_member_on(id).is_some())
    }

    /// Has new segments go around a drive that is far behind its peers.
    pub fn mark_slow(&mut self, id: DriveId) {
        self.drives.set_slow(id, true);
        self.events.count("drive_slow");
        let name = self.drives.get(id).expect("a watched drive").describe();
        tracing::warn!("{name} is far behind its peers; going around it");
        self.go_around(id);
    }

    /// Lets new segments use a drive again that was slow.
    pub fn end_probation(&mut self, id: DriveId) {
        self.drives.set_slow(id, false);
        self.close_unfit_segments();
    }

    /// Ends the writes at a slow drive, if other drives can take what it has not flushed.
    pub fn go_around(&mut self, id: DriveId) {
        self.progress();
        self.close_unfit_segments();
        let drives = &self.drives;
        // A drive that is being prepared has no writes to end, and would have to start that again.
        let drive = drives.get(id).filter(|drive| drive.is_writable());
        let Some(queue) = drive.and_then(Drive::queue).cloned() else {
            return;
        };
        let is_needed = drives.eligible().iter().any(|drive| drive.id() == id)
            || drives.quorum_margin_of(|drive| drive.votes() && drive.is_writable()) < 1;
        if is_needed || self.closing {
            return;
        }
        self.close_where(|open| open.is_accepting() && open.has_member_on(id));
        let unflushed = self.segments.open();
        let unflushed: Vec<_> = unflushed
            .filter_map(|open| Some((open, open.unflushed_member_on(id)?)))
            .collect();
        let room = self.repair_room().drives;
        let can_end = |&(open, member): &(&OpenSegment, usize)| {
            open.can_spare_member()
                && (!open.lane().is_log() || self.can_rebuild(open, member, &room))
        };
        if !unflushed.iter().all(can_end) {
            return;
        }
        for (open, member) in unflushed {
            if open.lane().is_log() {
                let held = self.held.get_or_insert_with(HeldReplies::new);
                held.members.insert((open.id(), member));
                held.saved_by = None;
            } else {
                // The cleaner's victims still hold the same bytes, with all their parity.
                self.moves.fail_writers_of(open.id());
            }
        }
        queue.end_writes();
        self.want_all_durable();
        self.progress();
    }

    /// Whether one of the drives with `room` can take a member at once.
    fn can_rebuild(&self, open: &OpenSegment, member: usize, room: &[DriveId]) -> bool {
        let segment = self.segments.get(open.id()).expect("an open segment");
        let places = segment.layout().drives();
        let fit = segment.fit_for(&self.drives, &places, member);
        let mut drives = room.iter().filter_map(|&id| self.drives.get(id));
        drives.any(|drive| !drive.is_slow() && fit(drive) < Fit::Crowded)
    }

    /// The members that acknowledgements wait for.
    pub fn awaited_members(&self) -> impl Iterator<Item = (SegmentId, usize)> {
        self.held
            .iter()
            .flat_map(|held| held.members.iter().copied())
    }

    /// Tells a waiter that its entry is durable, as soon as that may be said.
    pub(super) fn acknowledge(&mut self, waiter: Waiter) {
        match &mut self.held {
            Some(held) => held.waiters.push(waiter),
            None => self.effects.replies.push((waiter, Ok(()))),
        }
    }

    pub(super) fn release_held_replies(&mut self) {
        let Some(mut held) = self.held.take() else {
            return;
        };
        held.members.retain(|&(id, member)| {
            let segment = self.segments.get(id);
            segment.is_some_and(|segment| segment.layout().members[member].valid < segment.length())
        });
        if held.members.is_empty() && held.saved_by.is_none() {
            held.saved_by = Some(self.hurry_checkpoint());
        }
        if self.drives.may_be_spinning_up() {
            held.waiting_since = Instant::now();
        }
        if self.ends_hold(&held) {
            let waiters = held.waiters.into_iter();
            return waiters.for_each(|waiter| self.acknowledge(waiter));
        }
        // The hold outlasts its waiters, because later writes depend on the same stripes.
        if let Some(error) = self.cause_to_give_up(&held) {
            held.waiting_since = Instant::now();
            self.leave_in_doubt(std::mem::take(&mut held.waiters), &error);
        }
        self.held = Some(held);
    }

    fn ends_hold(&self, held: &HeldReplies) -> bool {
        let is_saved = (held.saved_by).is_some_and(|number| number <= self.checkpoints.durable);
        if is_saved {
            self.events.count("slow_member_replaced");
            return true;
        }
        // After a failure it is no longer a matter of delay, and the stripes stand as after any failed write.
        let waited = held.since.elapsed();
        let has_failed =
            |drive: &Drive| drive.errors_within(waited) > 0 || drive.left_within(waited);
        self.checkpoints.stuck.is_none()
            && waited >= self.config.settings.io_timeout
            && self.drives.iter().any(has_failed)
    }

    /// Why those who wait now get an error, if they do.
    fn cause_to_give_up(&self, held: &HeldReplies) -> Option<Error> {
        let what = "the shards that a slow drive has missed could not be written elsewhere";
        let is_late =
            held.waiting_since.elapsed() >= TIMEOUTS_MAX * self.config.settings.io_timeout;
        (self.checkpoints.stuck.clone()).or_else(|| is_late.then(|| self.drives.unavailable(what)))
    }
}
