//! Bringing the segments up to date with changes of their drives, a few at a time.

use std::sync::Arc;

use super::layout::Layout;
use super::state::Segments;
use crate::store::drives::Drives;
use crate::store::ids::SegmentId;

/// Adding this many of a drive's segments to the sweep costs about as much as assessing one.
const SEGMENTS_LISTED_PER_ASSESSMENT: u64 = 256;

impl Segments {
    /// Whether a change of some drive has not reached all of its segments yet.
    pub fn is_sweeping(&self, drives: &Drives) -> bool {
        !self.unassessed.is_empty() || drives.has_unswept()
    }

    /// Brings about `segments_max` segments up to date with their drives. Returns the members that
    /// a zone report shows to be missing or short, for the caller to note as damaged.
    pub fn sweep(&mut self, drives: &mut Drives, segments_max: u64) -> Vec<(Arc<Layout>, usize)> {
        let mut work = 0;
        let mut short = Vec::new();
        let mut outdated = Vec::new();
        for drive in drives.iter_mut() {
            while work < segments_max
                && drive.members().has_unchecked()
                && let Some(id) = drive.members_mut().next_to_check()
            {
                work += 1;
                let segment = &self.by_id[&id];
                for (index, member) in segment.layout().members.iter().enumerate() {
                    if let Some(place) = member.place
                        && place.drive == drive.id()
                        && drive.members_mut().mark_checked(place.zone)
                    {
                        let geometry = drive.geometry().expect("it was reported");
                        if drive.is_newly_stale() && !self.open.contains_key(&id) {
                            outdated.push((id, index));
                        } else if drive.is_newly_stale()
                            || geometry.offline.contains(place.zone)
                            || geometry.written_bytes(place.zone) < segment.length.min(member.valid)
                        {
                            short.push((segment.layout().clone(), index));
                        }
                    }
                }
            }
        }
        // The members of a stale drive are not its errors, and there may be too many to log.
        for (id, index) in outdated {
            self.end_member(drives, id, index, 0);
        }
        while work < segments_max
            && let Some(id) = drives.take_unswept()
        {
            if let Some(drive) = drives.get(id) {
                self.unassessed |= drive.members().segments();
                work += drive.members().count() / SEGMENTS_LISTED_PER_ASSESSMENT;
            }
        }
        while work < segments_max
            && let Some(id) = self.unassessed.max()
        {
            self.unassessed.remove(id);
            self.assess(drives, SegmentId(id));
            work += 1;
        }
        if self.swept_generation != drives.domain_generation() && !self.is_sweeping(drives) {
            self.swept_generation = drives.domain_generation();
        }
        short
    }
}
