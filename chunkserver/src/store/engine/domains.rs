//! When the domain limit comes on, and whether the data and the limit fit a changed drive table.

use super::state::Engine;
use crate::format::{DriveRecord, DriveRole};
use crate::store::errors::ruled_out;
use crate::store::units::size;
use crate::{DriveId, OnLoss, Result};

impl Engine {
    /// Moves a drive to a failure domain. From then on the operator wants the limit.
    pub fn set_domain(&mut self, id: DriveId, domain: String) {
        self.drives.set_domain(id, domain);
    }

    /// Turns the limit on if that costs no capacity, or if it is wanted and the data fits under it.
    pub(super) fn review_domain_limit(&mut self) {
        let drives = &self.drives;
        if drives.has_domain_limit()
            || drives
                .iter()
                .any(|drive| drive.record().domain.is_empty() && drive.role() == DriveRole::Active)
        {
            return;
        }
        let sizing = drives.sizing(|_| {});
        let space = self.space();
        let segments = sizing.segments(true);
        let has_room = |width| {
            self.drives
                .free_segments_under_limit(width, self.config.m())
                >= space.free.min(space.client_floor() + 1)
        };
        let is_free = segments == space.total && has_room(self.config.width());
        // A domain may have no free zone yet. The cleaner wins some, with segments that go around it.
        let fits =
            self.used_bytes() <= self.capacity().bytes_of(segments) && has_room(self.config.k());
        let is_settled = drives
            .iter()
            .all(|drive| drive.is_writable() || drive.role() != DriveRole::Active);
        if (is_free || (fits && drives.wants_domain_limit()))
            && sizing.domain_trouble().is_none()
            && is_settled
        {
            tracing::info!(
                "from now on no segment gets more than {} members in one domain",
                self.config.m()
            );
            self.drives.turn_on_domain_limit();
        }
    }

    /// Refuses a `change` of the drive table, called `what`, that ends the domain limit, or that
    /// leaves a drive without a domain where all have one.
    pub fn check_keeps_domains(
        &self,
        what: &str,
        on_loss: OnLoss,
        change: impl FnOnce(&mut Vec<DriveRecord>),
    ) -> Result<()> {
        let drives = &self.drives;
        let before = drives.sizing(|_| {});
        let after = drives.sizing(change);
        let loses_label = before.is_fully_labelled() && !after.is_fully_labelled();
        let Some(trouble) = after.describe_domain_trouble() else {
            return Ok(());
        };
        if !loses_label && !drives.has_domain_limit() {
            return Ok(());
        }
        let instead = if loses_label {
            "give every drive a domain, and a spare with format --spare --domain LABEL=PATH"
        } else {
            "add drives to the smaller domains first"
        };
        let m = self.config.m();
        let cost = format!(
            "{what} would rule out the limit of {m} shards of a stripe in one failure domain, so \
             {trouble}"
        );
        on_loss.permit(cost, instead)
    }

    /// Refuses a `change` of the drive table, called `what`, that takes away space which is in use.
    pub fn check_data_fits(
        &self,
        what: &str,
        change: impl FnOnce(&mut Vec<DriveRecord>),
    ) -> Result<()> {
        let drives = &self.drives;
        let used = self.used_bytes();
        let segments = drives.sizing(change).segments(drives.has_domain_limit());
        let capacity = self.capacity().bytes_of(segments);
        if used <= capacity || capacity >= self.capacity().bytes_of(drives.total_segments()) {
            return Ok(());
        }
        Err(ruled_out(format!(
            "{what} would leave room for {}, and the pool holds {}: {} short; add a drive or delete chunks first",
            size(capacity),
            size(used),
            size(used - capacity)
        )))
    }
}
