//! The few drives on which a lane's segments may overlap.
//!
//! Twelve segments of eight leave six of 102 drives idle. Those six and one segment's drives can
//! take turns in several segments. Overlap that reached further would soon have every drive seek
//! and wait for others, which is slower than leaving the six idle.

use std::collections::BTreeSet;

use super::open_segment::{Lane, OpenSegment};
use super::state::Pool;
use crate::DriveId;

/// On average, on a drive of the group.
const SEGMENTS_PER_DRIVE_MAX: usize = 6;
/// A group opens this many segments and then breaks up, so that its drives get other partners.
/// A drive is rebuilt from its partners.
const TURNS_MAX: u32 = 32;

pub struct Group {
    /// Those that are idle or in overlapping segments. If they are too few for a segment, also
    /// those of the newest one.
    pub(super) drives: BTreeSet<DriveId>,
    /// How many segments it has opened.
    pub(super) turns: u32,
    /// Whether it may open another.
    pub(super) has_room: bool,
}

fn drives_of(segment: &OpenSegment) -> impl Iterator<Item = DriveId> {
    let members = segment.writer.header.members.iter().flatten();
    members.map(|place| place.drive)
}

impl Pool {
    pub(super) fn overlap_group(&self, lane: Lane) -> Group {
        let eligible = self.drives.eligible();
        let width = self.drives.width_on(eligible.iter().copied());
        let counts = self.open_per_drive(|other| other == lane);
        let own = || (self.open.values()).filter(|open| open.accepting && open.lane == lane);
        let is_shared = |drive| counts.get(&drive).is_some_and(|&count| count > 1);
        let mut segments: Vec<_> = own()
            .filter(|segment| drives_of(segment).any(is_shared))
            .collect();
        let turns = segments.iter().map(|segment| segment.turn).max();

        let ids = eligible.iter().map(|drive| drive.id());
        let mut drives: BTreeSet<_> = ids.filter(|id| !counts.contains_key(id)).collect();
        drives.extend(segments.iter().flat_map(|segment| drives_of(segment)));
        if segments.is_empty() && drives.len() < width {
            segments.extend(own().next_back());
            drives.extend(segments.iter().flat_map(|segment| drives_of(segment)));
        }
        let has_other_partners = drives.len() < eligible.len();
        Group {
            has_room: drives.len() < 2 * width
                && segments.len() * width < SEGMENTS_PER_DRIVE_MAX * drives.len()
                && !(has_other_partners && turns >= Some(TURNS_MAX)),
            turns: turns.unwrap_or(0),
            drives,
        }
    }
}
