//! Changes of drives that reach the open segments or the checkpoint.

use super::state::Engine;
use crate::format::Role;
use crate::store::pool::Drive;
use crate::{DriveId, Result};

/// A drive with this many recent errors is failed, if its peers have few.
pub const ERRORS_MAX: usize = 10;

impl Engine {
    /// Notices queues that have broken.
    pub(super) fn observe_drives(&mut self) {
        self.pool.observe_drives(self.stop.is_cancelled());
    }

    pub fn mark_missing(&mut self, id: DriveId) {
        self.pool.mark_missing(id, self.stop.is_cancelled());
    }

    /// Puts a drive to work whose queue has been prepared.
    pub fn mark_writable(&mut self, id: DriveId) {
        // Members that the break ended must be seen as ended first.
        self.observe_open_segments();
        let was_missing = self.pool.drives().get(id).is_some_and(Drive::may_return);
        if self.pool.mark_writable(id) {
            self.sweep();
            self.close_unfit_segments();
            if was_missing {
                // It has no listed zones, and an old root.
                self.want_checkpoint();
            }
        }
    }

    pub fn set_role(&mut self, id: DriveId, role: Role) -> Result<()> {
        let drive = self.pool.drives().find(id)?;
        if drive.is_failed() {
            return Ok(());
        }
        self.pool.set_role(id, role);
        self.close_where(|open| open.is_accepting() && open.has_member_on(id));
        self.close_unfit_segments();
        self.progress();
        self.want_checkpoint();
        Ok(())
    }

    fn can_spare(&self, id: DriveId) -> bool {
        self.failures_tolerated() > 0 || !self.pool.drives().get(id).is_some_and(Drive::is_present)
    }

    /// Whether some data cannot be decoded from the drives in use, so that failed ones may help.
    pub fn needs_failed_drives(&self) -> bool {
        let worst = self.pool.needs().iter().next();
        worst.is_some_and(|worst| worst.margin < 0)
            || !self.pool.holes().is_empty()
            || self.catalog.lost_count() > 0
    }

    /// Whether some data cannot be decoded from the drives in use, or may turn out so once all
    /// segments have been assessed.
    pub(super) fn may_lack_shards(&self) -> bool {
        self.needs_failed_drives() || self.pool.margin() < 0
    }

    pub(super) fn failed_drives_must_stay(&self) -> bool {
        self.may_lack_shards() && self.pool.drives().iter().any(Drive::is_failed)
    }

    /// Lets go of the failed drives that are not needed any more, or do not answer.
    pub fn release_last_resorts(&mut self) {
        let are_needed = self.needs_failed_drives();
        let io_timeout = self.config.settings.io_timeout;
        self.pool.release_last_resorts(are_needed, io_timeout);
    }

    /// Fails a drive that keeps failing, or drains one that has lost a root zone, if the pool can
    /// spare it.
    pub fn give_up_hopeless_drive(&mut self) {
        let drives = self.pool.drives();
        let is_alone = drives
            .iter()
            .filter(|drive| drive.recent_errors() >= ERRORS_MAX / 3)
            .count()
            <= 1;
        let new_role = |drive: &Drive| {
            if drive.recent_errors() >= ERRORS_MAX && is_alone && !drive.is_failed() {
                Some(Role::Failed)
            } else {
                // Its shards are sound, so they keep protecting their stripes until they have moved.
                (drive.has_bad_root_zone() && drive.role() == Role::Active)
                    .then_some(Role::Draining)
            }
        };
        let hopeless = drives
            .iter()
            .find_map(|drive| Some((drive.id(), new_role(drive)?, drive.describe())));
        if let Some((id, role, name)) = hopeless
            && drives
                .iter()
                .all(|drive| drive.is_present() || drive.id() == id)
            && self.failures_tolerated() + 1 >= self.config.m
            && (role != Role::Failed || self.can_spare(id))
            && self.set_role(id, role).is_ok()
        {
            tracing::error!(?role, "{name} keeps failing, and has been given up");
            self.events.count("drive_given_up");
        }
    }
}
