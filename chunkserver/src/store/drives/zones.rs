//! Taking zones of the drives, listing free ones for a checkpoint, and freeing them.

use zone_alloc::ZoneAddress;

use super::drive::Drive;
use super::table::Drives;
use crate::DriveId;
use crate::format::Listed;
use crate::store::ids::SegmentId;

impl Drive {
    /// Notes that a zone holds a member of a segment.
    pub fn occupy(&mut self, id: SegmentId, zone: u32) {
        self.free.remove(zone);
        self.claimed.remove(zone);
        self.members.insert(id, zone);
    }

    /// Notes that a zone no longer holds a member of a segment. The zone is not free yet.
    pub fn vacate(&mut self, id: SegmentId, zone: u32) {
        self.members.remove(id, zone);
        self.has_known_members = true;
    }

    /// Chooses `count` zones for a checkpoint to list, from the free ones and those that it frees.
    /// A missing drive lists none, and no drive does if the store `is_closing`.
    pub fn propose_list(&mut self, freed: Vec<u32>, count: u64, is_closing: bool) -> Vec<u32> {
        let lists = self.is_present() && !is_closing;
        let Some(geometry) = self.geometry.as_ref().filter(|_| lists) else {
            self.free.set_listed([]);
            return Vec::new();
        };
        // A listed zone that cannot be read leaves the next open in doubt, so no bad one is listed.
        let freed = freed
            .into_iter()
            .filter(|&zone| geometry.usable.contains(zone));
        self.free.propose_list(freed, count)
    }
}

impl Drives {
    /// Takes in the zones that a durable checkpoint lists.
    pub fn adopt_lists(&mut self, lists: Vec<Listed>) {
        for list in lists {
            let drive = self.by_id.entry(list.drive);
            drive.and_modify(|drive| drive.free.set_listed(list.zones));
        }
    }

    /// How many segments fit the listed zones that are left.
    pub fn listed_segments(&self) -> u64 {
        self.placeable_by(|drive| drive.free.listed_count())
    }

    /// Takes a free zone for a member that is being rebuilt.
    pub fn claim_zone(&mut self, drive: DriveId) -> Option<ZoneAddress> {
        let zone = self.get(drive)?.free.aside()?;
        let place = ZoneAddress { drive, zone };
        self.take_zone(place);
        Some(place)
    }

    /// Takes a free zone for a member that is not in the segment table yet.
    pub fn take_zone(&mut self, place: ZoneAddress) {
        if let Some(drive) = self.by_id.get_mut(&place.drive) {
            drive.free.remove(place.zone);
            drive.claimed.insert(place.zone);
        }
    }

    /// Frees a zone that no checkpoint refers to.
    pub fn free_zone(&mut self, place: ZoneAddress) {
        let Some(drive) = self.by_id.get_mut(&place.drive) else {
            return;
        };
        drive.claimed.remove(place.zone);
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
