//! Changes of drives that reach the open segments or the checkpoint.

use super::state::Engine;
use crate::format::Role;
use crate::store::errors::ruled_out;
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
        if role == Role::Failed && drive.is_present() && self.failures_tolerated() == 0 {
            let name = drive.describe();
            return Err(ruled_out(format!(
                "some data could not be read without {name}; drain or replace it instead"
            )));
        }
        self.pool.set_role(id, role);
        self.close_where(|open| open.is_accepting() && open.has_member_on(id));
        self.close_unfit_segments();
        self.progress();
        self.want_checkpoint();
        Ok(())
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
            && self.set_role(id, role).is_ok()
        {
            tracing::error!(?role, "{name} keeps failing, and has been given up");
            self.events.count("drive_given_up");
        }
    }
}
