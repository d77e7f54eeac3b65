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
    /// What repair would write.
    pub bytes: u64,
}

/// Orders segments with the least protected first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Urgency {
    pub margin: i8,
    pub segment: SegmentId,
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
    bytes: u64,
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
            if let Some(index) = damaged.checked_sub(1) {
                self.damage_counts[usize::from(index)] -= 1;
            }
        }
        if let Some(Need {
            margin,
            damaged,
            bytes,
        }) = new
        {
            self.needy.insert(Urgency { margin, segment });
            self.unexamined.insert(Urgency { margin, segment });
            self.bytes += bytes;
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
    pub fn may_unpark(&self, destinations: &[DriveId]) -> bool {
        self.has_parked()
            && destinations
                .iter()
                .any(|id| !self.useless_drives.contains(id))
    }

    /// Takes the least protected segment off the queue.
    pub(super) fn next(&mut self, destinations: &[DriveId]) -> Option<Urgency> {
        if self.unparked.is_empty() && self.may_unpark(destinations) {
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

    pub(super) fn put_back(&mut self, urgency: Urgency) {
        self.unexamined.insert(urgency);
    }

    /// Sets a segment aside until a drive has room that is not among `useless_drives`.
    pub(super) fn park(&mut self, urgency: Urgency, useless_drives: BTreeSet<DriveId>) {
        if self.parked.is_empty() {
            self.useless_drives = useless_drives;
        } else {
            self.useless_drives.retain(|id| useless_drives.contains(id));
        }
        self.parked.insert(urgency);
    }

    pub(super) fn assert_equal(&self, recounted: &Self) {
        assert_eq!(self.needy, recounted.needy);
        assert_eq!(
            (self.bytes, self.damage_counts),
            (recounted.bytes, recounted.damage_counts)
        );
        for queue in [&self.unexamined, &self.parked, &self.unparked] {
            assert!(queue.is_subset(&self.needy));
        }
    }
}
