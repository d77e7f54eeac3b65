//! Choosing the drive that a rebuilt member goes to.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::DriveId;
use crate::store::pool::{Drive, Drives, Segment};

/// The drives that have room for rebuilt members.
pub struct Destinations {
    pub all: Vec<DriveId>,
    /// Those of them that a rebuild is writing to. Each takes one at a time.
    pub busy: BTreeSet<DriveId>,
}

/// Why no member of a segment has a drive to go to.
pub enum NoDestination {
    /// The drives that could take one are busy.
    Busy,
    /// None of these drives could take one.
    Useless(BTreeSet<DriveId>),
}

/// The drives that hold the members of a segment, except one member.
fn drives_of_others(segment: &Segment, except: usize) -> BTreeSet<DriveId> {
    let others = segment
        .layout()
        .members
        .iter()
        .enumerate()
        .filter(|&(index, _)| index != except);
    others
        .filter_map(|(_, member)| Some(member.place?.drive))
        .collect()
}

impl Destinations {
    /// Finds drives for as many of a segment's `members` as it can, and at least for one.
    pub fn choose(
        &self,
        drives: &Drives,
        segment: &Segment,
        members: &[usize],
    ) -> Result<Vec<(usize, DriveId)>, NoDestination> {
        let mut chosen: Vec<(usize, DriveId)> = Vec::new();
        let mut is_held_up = false;
        for &member in members {
            let mut taken = drives_of_others(segment, member);
            taken.extend(chosen.iter().map(|&(_, drive)| drive));
            let fits = self
                .all
                .iter()
                .filter(|id| !taken.contains(id))
                .filter_map(|&id| drives.get(id));
            let fits = fits.filter(|drive| drive.record().zone_bytes >= segment.length());
            let (busy, idle): (Vec<&Drive>, Vec<&Drive>) =
                fits.partition(|drive| self.busy.contains(&drive.id()));
            let in_domain = |drive: &Drive| {
                let domain = &drive.record().domain;
                let others = taken.iter().filter_map(|&id| drives.get(id));
                others
                    .filter(|other| !domain.is_empty() && other.record().domain == *domain)
                    .count()
            };
            let load = |drive: &Drive| drive.queue().map_or(0, |queue| queue.backlog_bytes() >> 20);
            let best = idle.into_iter().min_by_key(|drive| {
                (
                    drive.is_slow(),
                    in_domain(drive),
                    load(drive),
                    Reverse(drive.free().count()),
                )
            });
            is_held_up |= !busy.is_empty();
            chosen.extend(best.map(|drive| (member, drive.id())));
        }
        if !chosen.is_empty() {
            return Ok(chosen);
        } else if is_held_up {
            return Err(NoDestination::Busy);
        }
        let others = segment
            .layout()
            .members
            .iter()
            .enumerate()
            .filter(|(index, _)| !members.contains(index));
        let others = others.filter_map(|(_, member)| Some(member.place?.drive));
        Err(NoDestination::Useless(
            others.chain(self.all.iter().copied()).collect(),
        ))
    }
}
