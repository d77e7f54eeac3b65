//! The segments that have a member to rebuild or move, and repair's queue of them.

use std::collections::BTreeSet;

use crate::DriveId;
use crate::limits::SHARDS_MAX;
use crate::store::ids::SegmentId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Need {
    /// How many more members the segment can lose.
    pub margin: i8,
    /// How many members it would lack even with all drives present.
    pub damaged: u8,
    /// The segment has more members in one domain than the limit allows.
    pub is_crowded: bool,
    /// What repair would write.
    pub bytes: u64,
}

/// Orders segments with the least protected first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Urgency {
    pub margin: i8,
    pub segment: SegmentId,
}

/// Where repair may write at one moment.
pub struct RepairRoom {
    /// The drives that it may take a zone from, without eating into the reserves.
    pub drives: Vec<DriveId>,
    /// No more room is coming, so parity is restored even beyond the domain limit.
    pub may_crowd: bool,
}

#[derive(Default)]
pub struct Needs {
    needy: BTreeSet<Urgency>,
    /// The needy segments that repair has not looked at since they changed.
    unexamined: BTreeSet<Urgency>,
    /// The needy segments for which repair found no drive.
    parked: BTreeSet<Urgency>,
    /// The drives that are known to be of no use to any parked segment.
    useless_drives: BTreeSet<DriveId>,
    /// Segments that were parked, and that repair is looking at again.
    unparked: BTreeSet<Urgency>,
    /// A parked segment has a drive to go to, if it may exceed the domain limit.
    has_parked_for_limit: bool,
    bytes: u64,
    crowded: u64,
    /// At index n, how many segments have n + 1 damaged members.
    damage_counts: [u64; SHARDS_MAX],
}

impl Needs {
    pub fn is_empty(&self) -> bool {
        self.needy.is_empty()
    }

    pub fn bytes(&self) -> u64 {
        self.bytes
    }

    /// How many segments have more members in one domain than the limit allows.
    pub fn crowded(&self) -> u64 {
        self.crowded
    }

    /// The needy segments, least protected first.
    pub fn iter(&self) -> impl Iterator<Item = Urgency> {
        self.needy.iter().copied()
    }

    /// The most damaged members that any segment has.
    pub(super) fn worst_damage(&self) -> usize {
        let worst = self.damage_counts.iter().rposition(|&count| count > 0);
        worst.map_or(0, |index| index + 1)
    }

    /// Changes a segment's need, and queues the segment for repair if it has one.
    pub(super) fn replace(&mut self, segment: SegmentId, old: Option<Need>, new: Option<Need>) {
        if let Some(Need {
            margin,
            damaged,
            is_crowded,
            bytes,
        }) = old
        {
            for set in [
                &mut self.needy,
                &mut self.unexamined,
                &mut self.parked,
                &mut self.unparked,
            ] {
                set.remove(&Urgency { margin, segment });
            }
            self.bytes -= bytes;
            self.crowded -= u64::from(is_crowded);
            if let Some(index) = damaged.checked_sub(1) {
                self.damage_counts[usize::from(index)] -= 1;
            }
        }
        if let Some(Need {
            margin,
            damaged,
            is_crowded,
            bytes,
        }) = new
        {
            self.needy.insert(Urgency { margin, segment });
            self.unexamined.insert(Urgency { margin, segment });
            self.bytes += bytes;
            self.crowded += u64::from(is_crowded);
            if let Some(index) = damaged.checked_sub(1) {
                self.damage_counts[usize::from(index)] += 1;
            }
        }
    }

    pub fn has_queue(&self) -> bool {
        !self.unexamined.is_empty() || !self.unparked.is_empty()
    }

    pub fn has_parked(&self) -> bool {
        !self.parked.is_empty()
    }

    /// Whether one of the drives that have room now might take a parked segment's member.
    pub fn may_unpark(&self, room: &RepairRoom) -> bool {
        let is_new = |id| !self.useless_drives.contains(id);
        self.has_parked()
            && (room.drives.iter().any(is_new) || (room.may_crowd && self.has_parked_for_limit))
    }

    /// Takes the least protected segment off the queue.
    pub fn take_next(&mut self, room: &RepairRoom) -> Option<Urgency> {
        if self.unparked.is_empty() && self.may_unpark(room) {
            std::mem::swap(&mut self.parked, &mut self.unparked);
        }
        let next = *self
            .unexamined
            .first()
            .into_iter()
            .chain(self.unparked.first())
            .min()?;
        self.unexamined.remove(&next);
        self.unparked.remove(&next);
        Some(next)
    }

    pub fn put_back(&mut self, urgency: Urgency) {
        self.unexamined.insert(urgency);
    }

    /// Sets a segment aside until a drive has room that is not among `useless_drives`. If it is
    /// parked `for_limit`, that also ends once repair may exceed the domain limit.
    pub fn park(&mut self, urgency: Urgency, useless_drives: BTreeSet<DriveId>, for_limit: bool) {
        if self.parked.is_empty() {
            self.useless_drives = useless_drives;
            self.has_parked_for_limit = for_limit;
        } else {
            self.useless_drives.retain(|id| useless_drives.contains(id));
            self.has_parked_for_limit |= for_limit;
        }
        self.parked.insert(urgency);
    }

    pub(super) fn assert_equal(&self, recounted: &Self) {
        assert_eq!(self.needy, recounted.needy);
        assert_eq!(
            (self.bytes, self.crowded, self.damage_counts),
            (recounted.bytes, recounted.crowded, recounted.damage_counts)
        );
        for queue in [&self.unexamined, &self.parked, &self.unparked] {
            assert!(queue.is_subset(&self.needy));
        }
    }
}
