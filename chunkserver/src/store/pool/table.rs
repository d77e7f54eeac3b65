//! Segments join and leave the table, and their zones are taken and freed.

use std::sync::Weak;

use zone_alloc::ZoneAddress;

use super::layout::{Layout, Member, Segment, UNDAMAGED};
use super::state::Pool;
use crate::DriveId;
use crate::store::ids::{CheckpointNumber, SegmentId};

impl Pool {
    pub fn segment(&self, id: SegmentId) -> Option<&Segment> {
        self.segments.get(&id)
    }

    /// The segments from `first` on. Take only a few under the lock.
    pub fn segments_from(&self, first: SegmentId) -> impl Iterator<Item = &Segment> {
        self.segments.range(first..).map(|(_, segment)| segment)
    }

    pub fn segment_count(&self) -> usize {
        self.segments.len()
    }

    pub fn last_segment_id(&self) -> SegmentId {
        self.last_id
    }

    pub fn is_checkpoint(&self, id: SegmentId) -> bool {
        self.checkpoint_segments.contains(&id)
    }

    pub fn checkpoint_segments(&self) -> impl ExactSizeIterator<Item = &Segment> {
        self.checkpoint_segments.iter().map(|id| &self.segments[id])
    }

    /// Adds a segment that the checkpoint does not know yet.
    pub fn add_segment(&mut self, segment: Segment) {
        self.changed.insert(segment.id());
        self.add_recorded_segment(segment);
    }

    /// Adds a segment that holds a part of the checkpoint. Only roots record those.
    pub fn add_checkpoint_segment(&mut self, segment: Segment) {
        self.checkpoint_segments.insert(segment.id());
        self.add_recorded_segment(segment);
    }

    /// Adds a segment just as the checkpoint records it.
    pub fn add_recorded_segment(&mut self, segment: Segment) {
        let id = segment.id();
        self.narrowing += self.narrowing_of(&segment);
        if segment.layout().is_incomplete() {
            self.given_up.last_incomplete = self.given_up.last_incomplete.max(Some(id));
        }
        segment
            .layout()
            .places()
            .for_each(|place| self.occupy(id, place));
        assert!(
            self.segments.insert(id, segment).is_none(),
            "{id:?} is added twice"
        );
        self.assess(id);
    }

    pub(super) fn narrowing_of(&self, segment: &Segment) -> u64 {
        let narrowed_by = self.config.k - segment.layout().data_shards;
        if self.is_checkpoint(segment.id()) {
            0
        } else {
            narrowed_by as u64
        }
    }

    /// The one way to change what a checkpoint records of a segment.
    pub(super) fn edit_segment(&mut self, id: SegmentId) -> Option<&mut Segment> {
        let segment = self.segments.get_mut(&id)?;
        if !self.checkpoint_segments.contains(&id) {
            self.changed.insert(id);
        }
        Some(segment)
    }

    /// Lengthens a segment that is not open to `length`, if it is shorter.
    pub fn extend_segment(&mut self, id: SegmentId, length: u64) {
        if let Some(segment) = self.edit_segment(id) {
            segment.length = segment.length.max(length);
            self.assess(id);
        }
    }

    fn occupy(&mut self, id: SegmentId, place: ZoneAddress) {
        if let Some(drive) = self.drives.by_id.get_mut(&place.drive) {
            drive.free.remove(place.zone);
            drive.members.insert(id, place.zone);
        }
    }

    fn vacate(
        &mut self,
        id: SegmentId,
        place: ZoneAddress,
        checkpoint: CheckpointNumber,
        readers: Vec<Weak<Layout>>,
    ) {
        if let Some(drive) = self.drives.by_id.get_mut(&place.drive) {
            drive.members.remove(id, place.zone);
            drive.has_known_members = true;
            self.retired.add(place, checkpoint, readers);
        }
    }

    /// Points a member at its rebuilt copy. The old zone is free once `checkpoint` is durable.
    pub fn replace_member(
        &mut self,
        id: SegmentId,
        index: usize,
        place: ZoneAddress,
        checkpoint: CheckpointNumber,
    ) {
        self.keep_margin_until(id, checkpoint);
        let live_percent = self.live_percent(id);
        let segment = self.edit_segment(id).expect("the caller found it");
        let old = segment.layout().members[index].place;
        segment.edit_member(index, |member| {
            *member = Member {
                place: Some(place),
                valid: UNDAMAGED,
            }
        });
        let readers = segment.readers(false);
        if let Some(old) = old {
            self.vacate(id, old, checkpoint, readers);
        }
        self.occupy(id, place);
        let drive = self.drives.by_id.entry(place.drive);
        drive.and_modify(|drive| drive.note_flushed(id));
        self.set_live_percent(id, live_percent);
        self.assess(id);
    }

    /// Takes a segment out of the table. Its zones are free once `checkpoint` is durable.
    pub fn retire(&mut self, id: SegmentId, checkpoint: CheckpointNumber) {
        assert!(
            !self.open.contains_key(&id),
            "{id:?} is retired while it is open"
        );
        self.edit_segment(id);
        let Some(segment) = self.segments.remove(&id) else {
            return;
        };
        self.needs.replace(id, segment.need, None);
        self.count_domain_margin(segment.domain_margin, -1);
        self.narrowing -= self.narrowing_of(&segment);
        self.holes.remove_segment(id);
        self.checkpoint_segments.remove(&id);
        for place in segment.layout().places() {
            self.vacate(id, place, checkpoint, segment.readers(true));
        }
    }

    /// Empties the table, for a recovery that starts over from the stripes.
    pub fn forget_segments(&mut self) {
        (self.segments, self.checkpoint_segments, self.changed) = Default::default();
        (self.needs, self.holes, self.domain_margins, self.narrowing) = Default::default();
        self.drives
            .by_id
            .values_mut()
            .for_each(|drive| drive.members = Default::default());
    }

    /// Frees the zones that the checkpoint `durable` calls free and no reader holds.
    pub fn release_retired(&mut self, durable: CheckpointNumber) {
        self.retired
            .release(durable)
            .into_iter()
            .for_each(|place| self.free_zone(place));
        self.unsaved.take_if(|unsaved| unsaved.saved_by <= durable);
    }

    /// Takes a free zone for a member that is being rebuilt.
    pub fn claim_zone(&mut self, drive: DriveId) -> Option<ZoneAddress> {
        let free = &mut self.drives.by_id.get_mut(&drive)?.free;
        let zone = free.aside()?;
        free.remove(zone);
        Some(ZoneAddress { drive, zone })
    }

    /// Frees a zone that no checkpoint refers to.
    pub fn free_zone(&mut self, place: ZoneAddress) {
        let Some(drive) = self.drives.by_id.get_mut(&place.drive) else {
            return;
        };
        if drive
            .geometry
            .as_ref()
            .is_some_and(|geometry| geometry.usable.contains(place.zone))
        {
            drive.free.insert(place.zone);
            drive
                .queue
                .iter()
                .for_each(|queue| queue.discard(place.zone));
            self.events.count("zone_freed");
        }
    }
}
