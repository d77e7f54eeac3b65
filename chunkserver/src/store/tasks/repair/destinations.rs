//! Choosing the members of a segment that are rebuilt, and the drives that they go to.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use crate::DriveId;
use crate::store::drives::{Drive, Drives, Fit};
use crate::store::segments::{Member, RepairRoom, Segment};

pub struct Destinations {
    pub room: RepairRoom,
    /// The drives that a rebuild is writing to. Each takes one at a time.
    pub busy: BTreeSet<DriveId>,
}

/// Why no member of a segment has a drive to go to.
pub enum NoDestination {
    /// The drives that could take one are busy.
    Busy,
    /// None of these drives could take one, or only beyond the domain limit.
    Useless {
        drives: BTreeSet<DriveId>,
        for_limit: bool,
    },
}

/// The members of a segment that are to be rebuilt now. A missing drive has its grace first.
pub fn due_members(drives: &Drives, segment: &Segment) -> Vec<usize> {
    let members = &segment.layout().members;
    let is_due = |member: &Member| {
        drives.at(member.place).is_none_or(|drive| {
            drive.is_given_up() || (drive.is_present() && member.valid < segment.length())
        })
    };
    // Of a segment that is set aside, members can only be copied.
    let can_be_made =
        |member: &Member| !segment.is_set_aside() || member.is_sound(drives, segment.length());
    let due: Vec<_> = (0..members.len())
        .filter(|&index| is_due(&members[index]) && can_be_made(&members[index]))
        .collect();
    if !due.is_empty() || !segment.is_crowded() {
        return due;
    }
    // Of the members in a crowded domain, the one on the fullest drive moves.
    let places = segment.layout().drives();
    let crowded = members.iter().enumerate().filter_map(|(index, member)| {
        let drive = drives.at(member.place).filter(|drive| drive.is_present())?;
        let fit = segment.fit_for(drives, &places, index);
        (fit(drive) == Fit::Crowded).then(|| (drive.free().count(), index))
    });
    crowded.min().map(|(_, index)| index).into_iter().collect()
}

impl Destinations {
    /// Finds drives for as many of a segment's `members` as it can, and at least for one.
    pub fn choose(
        &self,
        drives: &Drives,
        segment: &Segment,
        members: &[usize],
    ) -> Result<Vec<(usize, DriveId)>, NoDestination> {
        let length = segment.length();
        let mut places = segment.layout().drives();
        let mut chosen = Vec::new();
        let mut is_held_up = false;
        let mut for_limit = false;
        for &member in members {
            // A member keeps its old drive until its own rebuild has succeeded.
            let taken: Vec<_> = segment.layout().drives();
            let as_planned = segment.fit_for(drives, &places, member);
            let as_it_is = segment.fit_for(drives, &taken, member);
            let fit = |drive: &Drive| match as_it_is(drive) {
                Fit::Impossible => Fit::Impossible,
                _ => as_planned(drive),
            };
            let with_room = self.room.drives.iter().filter_map(|&id| drives.get(id));
            let (within, beyond): (Vec<&Drive>, Vec<&Drive>) = with_room
                .filter(|drive| fit(drive) != Fit::Impossible)
                .partition(|drive| fit(drive) != Fit::Crowded);
            // The limit is exceeded only to restore parity, and only if nothing else would.
            let is_unsound = !segment.layout().members[member].is_sound(drives, length);
            let is_coming = |drive: &Drive| {
                drive.is_present() && !drive.is_writable() && fit(drive) < Fit::Crowded
            };
            let fits = if !within.is_empty() || beyond.is_empty() || !is_unsound {
                within
            } else if drives.iter().any(is_coming) {
                is_held_up = true;
                within
            } else if self.room.may_crowd {
                beyond
            } else {
                for_limit = true;
                within
            };
            let (busy, idle): (Vec<&Drive>, Vec<&Drive>) = fits
                .into_iter()
                .partition(|drive| self.busy.contains(&drive.id()));
            let load = |drive: &Drive| drive.queue().map_or(0, |queue| queue.backlog_bytes() >> 20);
            let best = idle.into_iter().min_by_key(|drive| {
                (
                    drive.is_slow(),
                    fit(drive),
                    load(drive),
                    Reverse(drive.free().count()),
                )
            });
            is_held_up |= !busy.is_empty();
            drop(as_planned);
            if let Some(drive) = best {
                places[member] = Some(drive.id());
                chosen.push((member, drive.id()));
            }
        }
        if !chosen.is_empty() {
            return Ok(chosen);
        } else if is_held_up {
            return Err(NoDestination::Busy);
        }
        let others = (0..places.len()).filter(|index| !members.contains(index));
        let others = others.filter_map(|index| places[index]);
        let drives = others.chain(self.room.drives.iter().copied()).collect();
        Err(NoDestination::Useless { drives, for_limit })
    }
}
