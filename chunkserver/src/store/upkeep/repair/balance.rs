//! Evening out the drives, by rebuilding members elsewhere.

use crate::store::state::{Drive, State};
use crate::store::upkeep::rebuild::Job;

/// A drive that is emptier than another by this share of its zones takes members from it.
const IMBALANCE_MAX: f64 = 0.1;

impl State {
    /// Moves one member from the fullest drive to the emptiest, if they are far apart. That is
    /// how a drive added to a full pool comes to take its share.
    pub(super) fn next_balancing_job(&mut self) -> Option<Job> {
        let is_calm = self.segments.unexamined.is_empty()
            && self.repair.running.is_empty()
            && self.repair.resting.is_empty()
            && !self.closing;
        if !is_calm || self.eligible_drives().len() <= self.shape.width() {
            return None;
        }
        // Zones that wait for a checkpoint count as free, or a drive would be emptied too far.
        let unused = |drive: &Drive| drive.zones().saturating_sub(drive.members);
        let free_share = |drive: &&Drive| unused(drive) as f64 / drive.zones().max(1) as f64;
        let mut drives = self.eligible_drives();
        drives.sort_by(|a, b| free_share(a).total_cmp(&free_share(b)));
        let (from, to) = (drives.first()?, drives.last()?);
        let is_short = self.free_segments() <= self.client_floor() + self.cleaner_reserve();
        // With no room to work in, the cleaner needs every zone that can be evened out.
        let is_stuck = self.cleaner.is_stuck();
        let is_stranded = is_stuck
            || (is_short && to.free.count() > self.free_segments() + 2 * self.cleaner_reserve());
        // Each checkpoint lands on other drives, which alone must not make a move look useful.
        let lead_min = self.segments.checkpoint_count + if is_stuck { 2 } else { 5 };
        // Repairs that are held up come before evenness, but may be waiting for the stranded space.
        let is_uneven = free_share(to) - free_share(from) > IMBALANCE_MAX
            && free_share(from) < 0.5
            && self.segments.needy.is_empty();
        if !(is_stranded || is_uneven) || to.free.count() < unused(from) + lead_min {
            return None;
        }
        let (from, to) = (from.record.id, to.record.id);
        let start = self.repair.balance_from;
        let segments = self
            .segments
            .from(start)
            .chain(self.segments.iter().take_while(|&(id, _)| id < start));
        let (id, member) = segments
            .filter(|(id, segment)| segment.live_bytes > 0 && !self.tails.contains_key(id))
            .find_map(|(id, segment)| {
                let member = segment
                    .layout
                    .members
                    .iter()
                    .position(|member| member.place.is_some_and(|place| place.drive == from))?;
                segment
                    .layout
                    .places()
                    .all(|place| place.drive != to)
                    .then_some((id, member))
            })?;
        self.repair.balance_from = id + 1;
        let drives: Vec<_> = self
            .possible_destinations()
            .into_iter()
            .filter(|&drive| drive == to)
            .collect();
        self.plan_job(id, &[member], &drives)
            .ok()
            .flatten()
            .inspect(|_| self.count("member_rebalanced"))
    }
}
