//! The few drives on which a lane's segments may overlap.
//!
//! Twelve segments of eight leave six of 102 drives idle. Those six and one segment's drives can
//! take turns in several segments. Overlap that reached further would soon have every drive seek
//! and wait for others, which is slower than leaving the six idle.

use std::collections::BTreeSet;

use crate::DriveId;
use crate::store::drives::Drives;
use crate::store::segments::{Lane, Segments};

/// On average, on a drive of the group.
const SEGMENTS_PER_DRIVE_MAX: usize = 6;
/// A group opens this many segments and then breaks up, so that its drives get other partners.
/// A drive is rebuilt from its partners.
const TURNS_MAX: u32 = 32;

pub struct Group {
    /// The drives that are idle or in overlapping segments. If they are too few for a segment,
    /// the drives of the lane's newest segment belong to the group too.
    pub(super) drives: BTreeSet<DriveId>,
    /// How many segments it has opened.
    pub(super) turns: u32,
    /// Whether it may open another.
    pub(super) has_room: bool,
}

impl Group {
    pub(super) fn of(drives: &Drives, segments: &Segments, lane: Lane) -> Self {
        let eligible = drives.eligible();
        let width = drives.width_on(eligible.iter().copied());
        let counts = segments.open_per_drive(|other| other == lane);
        let own = || {
            segments
                .open()
                .filter(|open| open.is_accepting() && open.lane() == lane)
        };
        let is_shared = |drive| counts.get(&drive).is_some_and(|&count| count > 1);
        let mut shared: Vec<_> = own()
            .filter(|segment| segment.drives().any(is_shared))
            .collect();
        let turns = shared.iter().map(|segment| segment.turn).max();

        let ids = eligible.iter().map(|drive| drive.id());
        let mut group: BTreeSet<_> = ids.filter(|id| !counts.contains_key(id)).collect();
        group.extend(shared.iter().flat_map(|segment| segment.drives()));
        if shared.is_empty() && group.len() < width {
            shared.extend(own().next_back());
            group.extend(shared.iter().flat_map(|segment| segment.drives()));
        }
        let has_other_partners = group.len() < eligible.len();
        Self {
            has_room: group.len() < 2 * width
                && shared.len() * width < SEGMENTS_PER_DRIVE_MAX * group.len()
                && !(has_other_partners && turns >= Some(TURNS_MAX)),
            turns: turns.unwrap_or(0),
            drives: group,
        }
    }
}
