//! What each segment needs of repair, and the damage that changes it.

use std::ops::Range;

use super::layout::{Layout, Member, Segment};
use super::needs::Need;
use super::state::Segments;
use crate::store::drives::Drives;

use crate::format::DriveRole;
use crate::store::ids::SegmentId;

impl Segments {
    pub(super) fn need_of(&self, drives: &Drives, segment: &Segment) -> Option<Need> {
        let mut damaged = 0;
        let mut missing = 0;
        let mut draining = 0;
        for member in &segment.layout().members {
            match drives
                .at(member.place)
                .filter(|_| member.valid >= segment.length)
            {
                None => damaged += 1,
                Some(drive) if !drive.is_present() => missing += 1,
                Some(drive) if drive.role() == DriveRole::Draining => draining += 1,
                Some(_) => {}
            }
        }
        let mut crowding = segment.crowding(drives) as u8;
        if segment.is_set_aside {
            // Its holes count against the pool's margin for as long as a chunk in it can be read.
            damaged = 0;
            missing = 0;
            crowding = 0;
        }
        if self.leftovers().contains(&segment.id()) {
            // A leftover comes to repair only to be freed, when it holds up a drive that is to leave.
            let members = segment.layout().members.iter();
            let holders = members.filter_map(|member| drives.at(member.place));
            draining = holders.filter(|drive| drive.is_given_up()).count() as u8;
        }
        let members = (damaged + missing + draining).max(crowding);
        (members > 0).then_some(Need {
            margin: segment.layout().code().parity_shards as i8 - (damaged + missing) as i8,
            damaged,
            is_crowded: crowding > 0,
            bytes: segment.length * u64::from(members),
        })
    }

    /// Works out again what a segment needs, and queues it for repair if it needs anything.
    pub fn assess(&mut self, drives: &Drives, id: SegmentId) {
        let Some(segment) = self.by_id.get(&id) else {
            return;
        };
        let old_need = segment.need;
        let old_margin = segment.domain_margin;
        let need = self.need_of(drives, segment);
        let margin = segment.domain_margin_on(drives);
        if old_need.is_some() || need.is_some() || old_margin != margin {
            let segment = self.by_id.get_mut(&id).expect("it was just found");
            segment.need = need;
            segment.domain_margin = margin;
            self.needs.replace(id, old_need, need);
            self.count_domain_margin(old_margin, -1);
            self.count_domain_margin(margin, 1);
        }
    }

    pub(super) fn count_domain_margin(&mut self, margin: Option<u8>, change: i64) {
        if let Some(margin) = margin {
            let count = &mut self.domain_margins[usize::from(margin)];
            *count = count.strict_add_signed(change);
        }
    }

    /// Notes that a member, read through `layout`, is bad at `offset`. Returns whether that is news.
    pub fn note_damage(
        &mut self,
        drives: &mut Drives,
        layout: &Layout,
        index: usize,
        offset: u64,
    ) -> bool {
        let Some(segment) = self.get(layout.id) else {
            return false;
        };
        let Member { place, valid } = segment.layout().members[index];
        if place != layout.members[index].place || offset >= valid.min(segment.length) {
            return false;
        }
        self.end_member(drives, layout.id, index, offset);
        if let Some(place) = place
            && let Some(drive) = drives.at_mut(place)
        {
            drive.note_damage(place.zone, offset);
        }
        self.events.count("damage_found");
        true
    }

    /// Counts on a member only up to `offset`.
    pub fn end_member(&mut self, drives: &Drives, id: SegmentId, index: usize, offset: u64) {
        let segment = self.edit_segment(id).expect("the caller found it");
        segment.edit_member(index, |member| member.valid = member.valid.min(offset));
        self.assess(drives, id);
    }

    /// Notes a stripe that cannot be decoded, and has its segment scrubbed and its chunks checked.
    pub fn note_hole(&mut self, id: SegmentId, hole: Range<u64>) {
        if self.edit_segment(id).is_some() {
            self.holes.add(id, hole);
            self.events.count("hole_found");
        }
    }

    /// Drops the holes of a segment, which expose no chunk.
    pub fn forget_holes(&mut self, id: SegmentId) {
        self.edit_segment(id);
        self.holes.forget(id);
    }
}
