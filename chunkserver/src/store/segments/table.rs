//! Segments join and leave the table, and their zones are taken and freed.

use zone_alloc::ZoneAddress;

use super::layout::{Member, Segment, UNDAMAGED};
use super::state::Segments;
use crate::store::drives::Drives;

use crate::store::ids::{CheckpointNumber, SegmentId};

impl Segments {
    pub fn get(&self, id: SegmentId) -> Option<&Segment> {
        self.by_id.get(&id)
    }

    /// The segments from `first` on. Take only a few under the lock.
    pub fn iter_from(&self, first: SegmentId) -> impl Iterator<Item = &Segment> {
        self.by_id.range(first..).map(|(_, segment)| segment)
    }

    pub fn count(&self) -> usize {
        self.by_id.len()
    }

    pub fn last_id(&self) -> SegmentId {
        self.last_id
    }

    /// Numbers new segments after `start`.
    pub fn begin_epoch(&mut self, start: u64) {
        self.last_id = SegmentId(start);
    }

    /// Gives out the id of a new segment.
    pub fn new_id(&mut self) -> SegmentId {
        self.last_id = self.last_id.next();
        self.last_id
    }

    pub fn is_checkpoint(&self, id: SegmentId) -> bool {
        self.checkpoint_segments.contains(&id)
    }

    pub fn checkpoint_segments(&self) -> impl ExactSizeIterator<Item = &Segment> {
        self.checkpoint_segments.iter().map(|id| &self.by_id[id])
    }

    /// Adds a segment that the checkpoint does not know yet.
    pub fn add(&mut self, drives: &mut Drives, segment: Segment) {
        self.changed.insert(segment.id());
        self.add_recorded_segment(drives, segment);
    }

    /// Adds a segment that holds a part of the checkpoint. Only roots record those.
    pub fn add_checkpoint_segment(&mut self, drives: &mut Drives, segment: Segment) {
        self.checkpoint_segments.insert(segment.id());
        self.add_recorded_segment(drives, segment);
    }

    /// Adds a segment just as the checkpoint records it.
    pub fn add_recorded_segment(&mut self, drives: &mut Drives, segment: Segment) {
        let id = segment.id();
        self.codes.add(id, segment.layout().code());
        if segment.layout().is_incomplete() {
            self.last_incomplete = self.last_incomplete.max(Some(id));
        }
        for place in segment.layout().places() {
            if let Some(drive) = drives.at_mut(place) {
                drive.occupy(id, place.zone);
            }
        }
        assert!(
            self.by_id.insert(id, segment).is_none(),
            "{id:?} is added twice"
        );
        self.assess(drives, id);
    }

    /// The one way to change what a checkpoint records of a segment.
    pub(super) fn edit_segment(&mut self, id: SegmentId) -> Option<&mut Segment> {
        let segment = self.by_id.get_mut(&id)?;
        if !self.checkpoint_segments.contains(&id) {
            self.changed.insert(id);
        }
        Some(segment)
    }

    /// Lengthens a segment that is not open to `length`, if it is shorter.
    pub fn extend(&mut self, drives: &Drives, id: SegmentId, length: u64) {
        if let Some(segment) = self.edit_segment(id) {
            segment.length = segment.length.max(length);
            self.assess(drives, id);
        }
    }

    /// Points a member at its rebuilt copy. The old zone is free once `checkpoint` is durable.
    pub fn replace_member(
        &mut self,
        drives: &mut Drives,
        id: SegmentId,
        index: usize,
        place: ZoneAddress,
        checkpoint: CheckpointNumber,
    ) {
        self.keep_margin_until(drives, id, checkpoint);
        let live_percent = self.live_percent(drives, id);
        let segment = self.edit_segment(id).expect("the caller found it");
        let old = segment.layout().members[index].place;
        segment.edit_member(index, |member| {
            *member = Member {
                place: Some(place),
                valid: UNDAMAGED,
            }
        });
        let readers = segment.readers(false);
        if let Some(old) = old
            && let Some(drive) = drives.at_mut(old)
        {
            drive.vacate(id, old.zone);
            self.retired.add(old, checkpoint, readers);
        }
        if let Some(drive) = drives.at_mut(place) {
            drive.occupy(id, place.zone);
            drive.note_flushed(id);
        }
        self.set_live_percent(drives, id, live_percent);
        self.assess(drives, id);
    }

    /// Takes a segment out of the table. Its zones are free once `checkpoint` is durable.
    pub fn retire(&mut self, drives: &mut Drives, id: SegmentId, checkpoint: CheckpointNumber) {
        assert!(
            !self.open.contains_key(&id),
            "{id:?} is retired while it is open"
        );
        self.edit_segment(id);
        let Some(segment) = self.by_id.remove(&id) else {
            return;
        };
        self.needs.replace(id, segment.need, None);
        self.count_domain_margin(segment.domain_margin, -1);
        self.codes.retire(id, segment.layout().code(), checkpoint);
        self.holes.remove_segment(id);
        self.checkpoint_segments.remove(&id);
        for place in segment.layout().places() {
            if let Some(drive) = drives.at_mut(place) {
                drive.vacate(id, place.zone);
                self.retired.add(place, checkpoint, segment.readers(true));
            }
        }
    }

    /// Empties the table, for a recovery that starts over from the stripes.
    pub fn forget_all(&mut self, drives: &mut Drives) {
        self.by_id.clear();
        self.checkpoint_segments.clear();
        self.changed.clear();
        self.needs = Default::default();
        self.holes = Default::default();
        self.domain_margins.fill(0);
        self.codes.clear();
        for drive in drives.iter_mut() {
            *drive.members_mut() = Default::default();
        }
    }

    /// Frees the zones that the checkpoint `durable` calls free and no reader holds.
    pub fn release_retired(&mut self, drives: &mut Drives, durable: CheckpointNumber) {
        self.retired
            .release(durable)
            .into_iter()
            .for_each(|place| drives.free_zone(place));
        self.codes.release(durable);
        self.unsaved.take_if(|unsaved| unsaved.saved_by <= durable);
    }

    fn live_percent(&self, drives: &Drives, id: SegmentId) -> u8 {
        let places = self.by_id[&id].layout().places();
        let percent =
            |place: ZoneAddress| Some(drives.get(place.drive)?.members().live_percent(place.zone));
        places.filter_map(percent).max().unwrap_or(0)
    }

    /// Sets what the zone maps show for a segment.
    pub fn set_live_percent(&self, drives: &mut Drives, id: SegmentId, percent: u8) {
        let segment = self.get(id).into_iter();
        for place in segment.flat_map(|segment| segment.layout().places()) {
            if let Some(drive) = drives.at_mut(place) {
                drive.members_mut().set_live_percent(place.zone, percent);
            }
        }
    }
}
