//! The steps that change drives, and what they mean for the open segments and the checkpoint.

use super::state::Engine;
use crate::format::{DriveRecord, DriveRole};
use crate::queue::Queue;
use crate::store::drives::Drive;
use crate::store::drives::root_zones::Label;
use crate::{DriveId, Result};

/// A drive with this many recent errors is failed, if its peers have few.
pub const ERRORS_MAX: usize = 10;

impl Engine {
    /// Notices queues that have broken.
    pub(super) fn observe_drives(&mut self) {
        self.drives.observe(self.stop.is_cancelled());
    }

    pub fn mark_missing(&mut self, id: DriveId) {
        self.drives.mark_missing(id, self.stop.is_cancelled());
    }

    /// Puts a drive to work whose queue has been prepared.
    pub fn mark_writable(&mut self, id: DriveId) {
        // Members that the break ended must be seen as ended first.
        self.observe_open_segments();
        let was_missing = self.drives.get(id).is_some_and(Drive::may_return);
        if self
            .drives
            .mark_writable(id, self.segments.retired().places())
        {
            self.sweep();
            self.close_unfit_segments();
            if was_missing {
                // It has no listed zones, and an old root.
                self.want_checkpoint();
            }
        }
    }

    /// Notes that a returning drive has been prepared, or will not be soon.
    pub fn end_return(&mut self, id: DriveId) {
        self.drives.end_return(id);
    }

    /// Gives up the drives that have been missing for longer than `rebuild_grace`.
    pub fn note_overdue_drives(&mut self) {
        self.drives.note_overdue_drives();
    }

    /// Gives a drive the queue under which it was found again. A failed drive is only read.
    pub fn take_back(&mut self, id: DriveId, queue: Queue, label: Label) {
        let drive = self.drives.get(id).expect("the caller found it");
        let name = drive.describe();
        let path = queue.name();
        if drive.is_failed() {
            tracing::info!(
                ?path,
                "{name} has failed, and is read for what the others lack"
            );
            self.drives.attach_last_resort(id, queue);
            self.events.count("failed_drive_read");
        } else {
            tracing::info!(?path, "{name} has returned");
            self.drives.take_back(id, queue, label);
        }
    }

    /// Adds a spare to the table under the next id.
    pub fn add_drive(&mut self, spare: DriveRecord, queue: Queue, label: Label) -> DriveId {
        self.drives.add(spare, queue, label)
    }

    /// Has the next root leave out a drive that holds no member.
    pub fn start_leaving(&mut self, id: DriveId) {
        self.drives.start_leaving(id);
        self.want_checkpoint();
    }

    /// Records whether a drive that has left was erased.
    pub fn note_erasure(&mut self, id: DriveId, outcome: Result<(), String>) {
        self.drives.departures.note_erasure(id, outcome);
    }

    pub fn set_role(&mut self, id: DriveId, role: DriveRole) -> Result<()> {
        let drive = self.drives.find(id)?;
        if drive.is_failed() {
            return Ok(());
        }
        self.drives.set_role(id, role);
        self.close_where(|open| open.is_accepting() && open.has_member_on(id));
        self.close_unfit_segments();
        self.progress();
        self.want_checkpoint();
        Ok(())
    }

    fn can_spare(&self, id: DriveId) -> bool {
        self.failures_tolerated() > 0 || !self.drives.get(id).is_some_and(Drive::is_present)
    }

    /// Whether some data cannot be decoded from the drives in use, so that failed ones may help.
    pub fn needs_failed_drives(&self) -> bool {
        let worst = self.segments.needs().iter().next();
        worst.is_some_and(|worst| worst.margin < 0)
            || !self.segments.holes().is_empty()
            || self.index.lost_count() > 0
    }

    /// Whether some data cannot be decoded from the drives in use, or may turn out so once all
    /// segments have been assessed.
    pub(super) fn may_lack_shards(&self) -> bool {
        self.needs_failed_drives() || self.segments.margin(&self.drives) < 0
    }

    pub(super) fn failed_drives_must_stay(&self) -> bool {
        self.may_lack_shards() && self.drives.iter().any(Drive::is_failed)
    }

    /// Lets go of the failed drives that are not needed any more, or do not answer.
    pub fn release_last_resorts(&mut self) {
        let are_needed = self.needs_failed_drives();
        let io_timeout = self.config.settings.io_timeout;
        self.drives.release_last_resorts(are_needed, io_timeout);
    }

    /// Fails a drive that keeps failing, or drains one that has lost a root zone, if the pool can
    /// spare it.
    pub fn give_up_hopeless_drive(&mut self) {
        let drives = &self.drives;
        let is_alone = drives
            .iter()
            .filter(|drive| drive.recent_errors() >= ERRORS_MAX / 3)
            .count()
            <= 1;
        let new_role = |drive: &Drive| {
            if drive.recent_errors() >= ERRORS_MAX && is_alone && !drive.is_failed() {
                Some(DriveRole::Failed)
            } else {
                // Its shards are sound, so they keep protecting their stripes until they have moved.
                (drive.has_bad_root_zone() && drive.role() == DriveRole::Active)
                    .then_some(DriveRole::Draining)
            }
        };
        let hopeless = drives
            .iter()
            .find_map(|drive| Some((drive.id(), new_role(drive)?, drive.describe())));
        if let Some((id, role, name)) = hopeless
            && drives
                .iter()
                .all(|drive| drive.is_present() || drive.id() == id)
            && self.failures_tolerated() + 1 >= self.segments.parity(&self.drives)
            && (role != DriveRole::Failed || self.can_spare(id))
            && self.set_role(id, role).is_ok()
        {
            tracing::error!(?role, "{name} keeps failing, and has been given up");
            self.events.count("drive_given_up");
        }
    }
}
