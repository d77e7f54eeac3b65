//! How well each segment is protected, and keeping that up to date a few segments at a time.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use super::drive::Freshness;
use super::layout::{Layout, Member, Segment};
use super::needs::{Need, RepairRoom, Urgency};
use super::state::{Pool, UnsavedMargin};
use crate::DriveId;
use crate::format::Role;
use crate::store::ids::{CheckpointNumber, SegmentId};

/// Adding this many of a drive's segments to the sweep costs about as much as assessing one.
const SEGMENTS_LISTED_PER_ASSESSMENT: u64 = 256;

impl Pool {
    /// Whether a member can be counted on for all of a segment of `length`.
    pub fn is_sound(&self, member: &Member, length: u64) -> bool {
        member.valid >= length
            && self
                .drives
                .of(member)
                .is_some_and(|drive| drive.is_present())
    }

    pub(super) fn need_of(&self, segment: &Segment) -> Option<Need> {
        let (mut damaged, mut missing, mut draining) = (0, 0, 0);
        for member in &segment.layout().members {
            match self
                .drives
                .of(member)
                .filter(|_| member.valid >= segment.length)
            {
                None => damaged += 1,
                Some(drive) if !drive.is_present() => missing += 1,
                Some(drive) if drive.role() == Role::Draining => draining += 1,
                Some(_) => {}
            }
        }
        let mut crowding = self.crowding(segment) as u8;
        if segment.is_set_aside {
            // Its holes count against the pool's margin for as long as a chunk in it can be read.
            (damaged, missing, crowding) = (0, 0, 0);
        }
        if self.leftovers().contains(&segment.id()) {
            // A leftover comes to repair only to be freed, when it holds up a drive that is to leave.
            let members = segment.layout().members.iter();
            let drives = members.filter_map(|member| self.drives.of(member));
            draining = drives.filter(|drive| drive.is_given_up()).count() as u8;
        }
        let members = (damaged + missing + draining).max(crowding);
        (members > 0).then_some(Need {
            margin: self.config.m as i8 - (damaged + missing) as i8,
            damaged,
            is_crowded: crowding > 0,
            bytes: segment.length * u64::from(members),
        })
    }

    /// Works out again what a segment needs, and queues it for repair if it needs anything.
    pub fn assess(&mut self, id: SegmentId) {
        let Some(segment) = self.segments.get(&id) else {
            return;
        };
        let (old, new) = (segment.need, self.need_of(segment));
        let domain_margins = (segment.domain_margin, self.domain_margin_of(segment));
        if old.is_some() || new.is_some() || domain_margins.0 != domain_margins.1 {
            self.segments.entry(id).and_modify(|segment| {
                (segment.need, segment.domain_margin) = (new, domain_margins.1)
            });
            self.needs.replace(id, old, new);
            self.count_domain_margin(domain_margins.0, -1);
            self.count_domain_margin(domain_margins.1, 1);
        }
    }

    pub(super) fn count_domain_margin(&mut self, margin: Option<u8>, change: i64) {
        if let Some(margin) = margin {
            let count = &mut self.domain_margins[usize::from(margin)];
            *count = count.strict_add_signed(change);
        }
    }

    /// Whether some segments may be worse off than their last assessments say.
    pub(super) fn is_in_flux(&self) -> bool {
        self.is_sweeping()
            || self
                .drives
                .iter()
                .any(|drive| drive.freshness == Freshness::Stale)
    }

    /// Whether a change of some drive has not reached all of its segments yet.
    pub fn is_sweeping(&self) -> bool {
        !self.unswept.is_empty()
            || !self.unassessed.is_empty()
            || self
                .drives
                .iter()
                .any(|drive| drive.members.has_unchecked())
    }

    /// Brings about `segments_max` segments up to date with their drives. Returns the members that
    /// a zone report shows to be gone or short, for the caller to note as damaged.
    pub fn sweep(&mut self, segments_max: u64) -> Vec<(Arc<Layout>, usize)> {
        let (mut work, mut short, mut outdated) = (0, Vec::new(), Vec::new());
        for (&id, drive) in &mut self.drives.by_id {
            while work < segments_max
                && drive.members.has_unchecked()
                && let Some(segment) = drive.members.next_to_check()
            {
                work += 1;
                let (segment, geometry) = (
                    &self.segments[&segment],
                    drive.geometry.as_ref().expect("it was reported"),
                );
                for (index, member) in segment.layout().members.iter().enumerate() {
                    if let Some(place) = member.place
                        && place.drive == id
                        && drive.members.mark_checked(place.zone)
                    {
                        if drive.freshness == Freshness::Stale
                            && !self.open.contains_key(&segment.id())
                        {
                            outdated.push((segment.id(), index));
                        } else if drive.freshness == Freshness::Stale
                            || geometry.offline.contains(place.zone)
                            || geometry.written_bytes(place.zone) < segment.length.min(member.valid)
                        {
                            short.push((segment.layout().clone(), index));
                        }
                    }
                }
            }
        }
        // These are no errors of the drive, and there may be too many to log.
        for (id, index) in outdated {
            self.end_member(id, index, 0);
        }
        while work < segments_max
            && let Some(id) = self.unswept.pop_first()
        {
            if let Some(drive) = self.drives.get(id) {
                self.unassessed |= drive.members.segments();
                work += drive.members.count() / SEGMENTS_LISTED_PER_ASSESSMENT;
            }
        }
        while work < segments_max
            && let Some(id) = self.unassessed.max()
        {
            self.unassessed.remove(id);
            self.assess(SegmentId(id));
            work += 1;
        }
        self.is_relabelling &= self.is_sweeping();
        short
    }

    /// How many more members the worst-off segment can lose, also after a crash.
    pub fn margin(&self) -> isize {
        let m = self.config.m as isize;
        let assessed = if self.is_in_flux() {
            // Until the sweep ends, any segment may have a member on each of the doubtful drives.
            let drives = self.drives.iter().filter(|drive| drive.members.count() > 0);
            let doubtful = drives.filter(|drive| !drive.votes() || drive.members.has_unchecked());
            m - doubtful.count() as isize - self.needs.worst_damage() as isize
        } else {
            self.needs
                .iter()
                .next()
                .map_or(m, |worst| worst.margin.into())
        };
        let unsaved = self
            .unsaved_margin()
            .map_or(m, |unsaved| unsaved.margin.into());
        let of_holes = if self.holes.is_empty() { m } else { 0 };
        assessed.min(unsaved).min(of_holes)
    }

    fn absent_drives(&self) -> usize {
        self.drives.iter().filter(|drive| !drive.votes()).count()
    }

    /// The margins that a crash would bring back, less the drives that have left since.
    pub(super) fn unsaved_margin(&self) -> Option<UnsavedMargin> {
        let unsaved = self.unsaved?;
        let left = self
            .absent_drives()
            .saturating_sub(unsaved.absent_drives)
            .min(self.config.m + 1) as u8;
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
    pub fn keep_margin_until(&mut self, id: SegmentId, checkpoint: CheckpointNumber) {
        let Some(segment) = self.segment(id) else {
            return;
        };
        let of_members = self.need_of(segment).map(|need| need.margin);
        let of_holes = (!self.holes.of(id).is_empty()).then_some(0);
        if let Some(margin) = of_members.into_iter().chain(of_holes).min() {
            let domain_margin = self
                .domain_margin_of(segment)
                .filter(|_| of_holes.is_none());
            let own = UnsavedMargin {
                margin,
                domain_margin: domain_margin.unwrap_or(0),
                absent_drives: self.absent_drives(),
                saved_by: checkpoint,
            };
            let earlier = self.unsaved_margin().unwrap_or(own);
            self.unsaved = Some(UnsavedMargin {
                margin: earlier.margin.min(own.margin),
                domain_margin: earlier.domain_margin.min(own.domain_margin),
                ..own
            });
        }
    }

    /// Notes that a member, read through `layout`, is bad at `offset`. Returns whether that is news.
    pub fn note_damage(&mut self, layout: &Layout, index: usize, offset: u64) -> bool {
        let Some(segment) = self.segment(layout.id) else {
            return false;
        };
        let Member { place, valid } = segment.layout().members[index];
        if place != layout.members[index].place || offset >= valid.min(segment.length) {
            return false;
        }
        self.end_member(layout.id, index, offset);
        if let Some(place) = place
            && let Some(drive) = self.drives.by_id.get_mut(&place.drive)
        {
            tracing::warn!(
                zone = place.zone,
                offset,
                "a shard on {} is damaged",
                drive.describe()
            );
            drive.damage_count += 1;
        }
        self.events.count("damage_found");
        true
    }

    /// Counts on a member only up to `offset`.
    pub fn end_member(&mut self, id: SegmentId, index: usize, offset: u64) {
        let segment = self.edit_segment(id).expect("the caller found it");
        segment.edit_member(index, |member| member.valid = member.valid.min(offset));
        self.assess(id);
    }

    /// Notes a stripe that cannot be decoded, and has its segment scrubbed and its chunks checked.
    pub fn note_hole(&mut self, id: SegmentId, hole: Range<u64>) {
        if self.edit_segment(id).is_some() {
            self.holes.add(id, hole);
            self.events.count("hole_found");
        }
    }

    /// Has the chunks in a segment read, to find which are lost.
    pub fn note_suspect(&mut self, id: SegmentId) {
        self.holes.add_suspect(id);
    }

    pub fn clear_suspect(&mut self, id: SegmentId) {
        self.holes.remove_suspect(id);
    }

    /// Returns whether the segment has a hole that no scrub has followed up yet.
    pub fn take_unscrubbed(&mut self, id: SegmentId) -> bool {
        self.holes.take_unscrubbed(id)
    }

    /// Drops the holes of a segment, which expose no chunk.
    pub fn forget_holes(&mut self, id: SegmentId) {
        self.edit_segment(id);
        self.holes.forget(id);
    }

    /// Takes the least protected segment off repair's queue.
    pub fn next_needy(&mut self, room: &RepairRoom) -> Option<Urgency> {
        self.needs.next(room)
    }

    pub fn put_back_needy(&mut self, urgency: Urgency) {
        self.needs.put_back(urgency);
    }

    /// Sets a segment aside until a drive has room that is not among `useless_drives`, or, if it
    /// is parked `for_limit`, until repair may exceed the domain limit.
    pub fn park_needy(
        &mut self,
        urgency: Urgency,
        useless_drives: BTreeSet<DriveId>,
        for_limit: bool,
    ) {
        self.needs.park(urgency, useless_drives, for_limit);
    }
}
