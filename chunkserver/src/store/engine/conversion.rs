//! Changing the pool's code, and following the conversion of the outdated segments.
//!
//! The cleaner empties those that hold chunks, the index writes its parts again, and the checkpoint
//! gets a new base. Nothing records how far that has come but the segment table itself.

use tokio::time::Instant;

use super::reports::{CleanerActivity, Effort};
use super::state::Engine;
use crate::format::{Code, DriveRole};
use crate::store::errors::ruled_out;
use crate::store::ids::SegmentId;
use crate::store::index::Charges;
use crate::store::target::Target;
use crate::store::units::size;
use crate::{OnLoss, Progress, Result};

/// One step looks at this many outdated segments.
const SEARCHED_MAX: usize = 4096;

impl Engine {
    /// Refuses a code that the drives or the data do not fit. Returns how many of the present
    /// segments have yet to become free, so that the reserves hold under the new code.
    pub fn check_target(&self, target: Target, on_loss: OnLoss) -> Result<u64> {
        self.check_can_commit()?;
        let Target { k, m, .. } = target;
        let width = target.width();
        let drives = &self.drives;
        let serving = drives
            .iter()
            .filter(|drive| drive.is_present() && drive.role() == DriveRole::Active)
            .count();
        if serving < width {
            return Err(ruled_out(format!(
                "{k}+{m} stripes take {width} drives, and {serving} are in service; add drives, or choose a narrower code"
            )));
        }
        let sizing = drives.sizing_under(target, |_| {});
        let trouble = sizing.describe_domain_trouble();
        let is_limited = drives.has_domain_limit() && trouble.is_none();
        let total = sizing.segments(is_limited);
        let capacity = self.capacity().under(target);
        let room = capacity.bytes_of(total);
        let in_flight = self.journal.reserved_bytes() + self.uploads.reserved_bytes();
        let used = self.index.used_bytes_under(Charges::new(k, m))
            + self.index_charge_in(capacity, total)
            + in_flight;
        if used > room {
            return Err(ruled_out(format!(
                "{k}+{m} would leave room for {}, and the pool would hold {}: {} short; add a drive or delete chunks first",
                size(room),
                size(used),
                size(used - room)
            )));
        }
        if let Some(trouble) = trouble.filter(|_| drives.has_domain_limit()) {
            let cost = format!(
                "{k}+{m} would rule out the limit on a stripe's shards in one failure domain, so {trouble}"
            );
            on_loss.permit(cost, "choose fewer data shards, or more parity")?;
        }
        let free = drives.free_segments_under_limit(width, if is_limited { m } else { width });
        let space = capacity.space_of(self.base_bytes(), total, free);
        let floor = self.with_index_reserve(capacity, space).client_floor();
        let lacking_zones = floor.saturating_sub(free) * width as u64;
        Ok(lacking_zones.div_ceil(self.config.width() as u64))
    }

    /// Has the cleaner free `lacking` more segments, or stop that if there are none.
    pub fn await_segments(&mut self, lacking: u64) {
        self.conversion.awaited_segments = if lacking == 0 {
            0
        } else {
            self.space().free + lacking
        };
    }

    /// Gives new segments another code, which `check_target` has allowed.
    pub fn set_target(&mut self, target: Target) {
        self.close_where(|_| true);
        self.drives.set_target(target);
        self.index.set_charges(Charges::new(target.k, target.m));
        self.segments.convert_before(self.segments.last_id().next());
        self.note_run_codes();
        self.conversion.began = None;
        self.note_conversion();
        self.hurry_checkpoint();
        self.events.count("code_changed");
    }

    /// Takes in where a root says that the outdated segments end.
    pub fn resume_conversion(&mut self, first_current: SegmentId) {
        self.segments.convert_before(first_current);
    }

    /// Starts to time the conversion, unless that has begun.
    pub(super) fn note_conversion(&mut self) {
        self.conversion.began = self
            .conversion
            .began
            .or_else(|| Some((Instant::now(), self.outdated_bytes())));
    }

    /// The code in use that has the most members.
    pub fn widest_code(&self) -> Code {
        let codes = self
            .segments
            .codes()
            .iter()
            .chain([self.config.target().code()]);
        codes
            .max_by_key(|code| (code.width(), code.data_shards))
            .expect("there is the target")
    }

    fn outdated_segments(&self) -> impl Iterator<Item = SegmentId> {
        self.segments.codes().outdated(self.config.target().code())
    }

    /// The first outdated segments that can be emptied. One with a lost chunk cannot.
    fn convertible_segments(&self) -> impl Iterator<Item = SegmentId> {
        let is_lost =
            |id| self.index.has_lost_chunks_in(id) || self.reports.index.unreadable.contains(&id);
        self.outdated_segments()
            .filter(move |&id| !is_lost(id))
            .take(SEARCHED_MAX)
    }

    pub fn is_converting(&self) -> bool {
        self.outdated_segments().next().is_some()
    }

    pub(super) fn is_outdated(&self, id: SegmentId) -> bool {
        let target = self.config.target().code();
        let code = self.segments.get(id).map(|segment| segment.layout().code());
        code.is_some_and(|code| self.segments.codes().is_outdated(id, code, target))
    }

    /// What the outdated segments hold if they are full.
    fn outdated_bytes(&self) -> u64 {
        let counts = self
            .segments
            .codes()
            .outdated_counts(self.config.target().code());
        let members = counts.map(|(code, count)| code.data_shards as u64 * count);
        members.sum::<u64>() * self.capacity().member_payload_bytes()
    }

    /// The outdated segments whose chunks the cleaner can move. It waits for rebuilds, and for all
    /// the drives that the new code takes.
    pub fn segments_to_convert(&self) -> impl Iterator<Item = SegmentId> {
        let may_work = self.is_converting()
            && self.reports.repairs == 0
            && self.drives.data_shards() == self.config.k();
        let ids = may_work
            .then(|| self.convertible_segments())
            .into_iter()
            .flatten();
        ids.filter(|&id| self.index.has_chunks_not_lost_in(id))
    }

    /// Whether an outdated segment is empty, and only waits for a checkpoint.
    pub fn has_converted_segment(&self) -> bool {
        let mut emptied = self
            .convertible_segments()
            .filter(|&id| self.index.is_unreferenced(id))
            .peekable();
        emptied.peek().is_some() && {
            let held = self.held_segments();
            emptied.any(|id| !held.contains(&id))
        }
    }

    /// Why the conversion does not go on by itself, and what to do about that.
    pub fn conversion_obstacle(&self) -> Option<(&'static str, &'static str)> {
        if !self.is_converting() {
            return None;
        }
        let present = self.drives.iter().filter(|drive| drive.is_present());
        let cleaner = self.reports.cleaner;

        if self.drives.width_on(present) < self.config.width() || !self.drives.has_quorum() {
            Some((
                "it waits for drives that are missing or have failed",
                "bring them back, replace them, or choose a narrower code with `chunkserver pool code`",
            ))
        } else if self.convertible_segments().next().is_none() {
            Some((
                "the rest of the old code's segments hold data that is beyond repair",
                "`chunkserver ls --lost` lists it; put it again or remove it",
            ))
        } else if cleaner == CleanerActivity::Hopeless || self.checkpoints.stuck.is_some() {
            Some((
                "data cannot be copied",
                "see the workers and the drives in `chunkserver status`",
            ))
        } else if !self.space().has_room_for_clients()
            && !self.room_is_coming(&self.space())
            && !self.index_is_at_work()
            && !self.checkpoints.is_pending()
            && self.segments.retired().is_empty()
        {
            Some(("it waits for free space", "delete chunks, or add a drive"))
        } else {
            None
        }
    }

    pub(super) fn conversion_progress(&self) -> Option<Progress> {
        let left_bytes = Some(self.outdated_bytes()).filter(|&bytes| bytes > 0)?;
        let (since, first_bytes) = self.conversion.began?;
        let effort = Effort {
            since,
            done_bytes: first_bytes.saturating_sub(left_bytes),
        };
        Some(effort.progress(left_bytes, self.conversion_obstacle().is_none()))
    }
}
