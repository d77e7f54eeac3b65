//! How many more drives or domains the segments can lose, also after a crash.

use super::state::{Segments, UnsavedMargin};
use crate::limits::SHARDS_MAX;
use crate::store::drives::{Drive, Drives};
use crate::store::ids::{CheckpointNumber, SegmentId};

fn voteless_count(drives: &Drives) -> usize {
    drives.iter().filter(|drive| !drive.votes()).count()
}

impl Segments {
    /// The fewest parity shards of any segment, and no more than new ones get.
    pub fn parity(&self, drives: &Drives) -> usize {
        let codes = self.codes.iter().map(|code| code.parity_shards);
        codes.fold(drives.config().m(), usize::min)
    }

    /// Whether some segments may be worse off than their last assessments say.
    fn is_in_flux(&self, drives: &Drives) -> bool {
        self.is_sweeping(drives) || drives.iter().any(Drive::is_newly_stale)
    }

    /// How many whole domains the worst-off segment can lose, also after a crash.
    pub fn domain_margin(&self, drives: &Drives) -> usize {
        let m = self.parity(drives);
        let is_relabelling = self.swept_generation != drives.domain_generation();
        let is_unknown =
            is_relabelling || (self.is_in_flux(drives) && self.margin(drives) < m as isize);
        if is_unknown || !self.holes.is_empty() {
            return 0;
        }
        let assessed = self.domain_margins.iter().position(|&count| count > 0);
        let unsaved = self.unsaved_margin(drives);
        let unsaved = unsaved.map_or(m, |unsaved| unsaved.domain_margin.into());
        assessed.unwrap_or(m).min(unsaved)
    }

    /// How many more members the worst-off segment can lose, also after a crash.
    pub fn margin(&self, drives: &Drives) -> isize {
        let m = self.parity(drives) as isize;
        let assessed = if self.is_in_flux(drives) {
            // Until the sweep ends, any segment may have a member on each of the doubtful drives.
            let holders = drives.iter().filter(|drive| drive.members().count() > 0);
            let doubtful =
                holders.filter(|drive| !drive.votes() || drive.members().has_unchecked());
            m - doubtful.count() as isize - self.needs.worst_damage() as isize
        } else {
            self.needs
                .iter()
                .next()
                .map_or(m, |worst| worst.margin.into())
        };
        let unsaved = self
            .unsaved_margin(drives)
            .map_or(m, |unsaved| unsaved.margin.into());
        let of_holes = if self.holes.is_empty() { m } else { 0 };
        assessed.min(unsaved).min(of_holes)
    }

    /// The margins that a crash would bring back, less the drives that have left since.
    fn unsaved_margin(&self, drives: &Drives) -> Option<UnsavedMargin> {
        let unsaved = self.unsaved?;
        let left = voteless_count(drives)
            .saturating_sub(unsaved.voteless_drives)
            .min(SHARDS_MAX) as u8;
        Some(UnsavedMargin {
            margin: unsaved.margin.saturating_sub_unsigned(left),
            domain_margin: unsaved.domain_margin.saturating_sub(left),
            ..unsaved
        })
    }

    pub fn has_unsaved_repairs(&self) -> bool {
        self.unsaved.is_some()
    }

    /// Keeps counting a segment's present margins until `checkpoint` is durable. A crash before
    /// then would undo what is about to be mended.
    pub fn keep_margin_until(
        &mut self,
        drives: &Drives,
        id: SegmentId,
        checkpoint: CheckpointNumber,
    ) {
        let Some(segment) = self.get(id) else {
            return;
        };
        let of_members = self.need_of(drives, segment).map(|need| need.margin);
        let of_holes = (!self.holes.of(id).is_empty()).then_some(0);
        if let Some(margin) = of_members.into_iter().chain(of_holes).min() {
            let domain_margin = segment
                .domain_margin_on(drives)
                .filter(|_| of_holes.is_none());
            let own = UnsavedMargin {
                margin,
                domain_margin: domain_margin.unwrap_or(0),
                voteless_drives: voteless_count(drives),
                saved_by: checkpoint,
            };
            let earlier = self.unsaved_margin(drives).unwrap_or(own);
            self.unsaved = Some(UnsavedMargin {
                margin: earlier.margin.min(own.margin),
                domain_margin: earlier.domain_margin.min(own.domain_margin),
                ..own
            });
        }
    }
}
