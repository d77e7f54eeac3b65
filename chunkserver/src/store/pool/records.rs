//! What a checkpoint records of the pool.

use std::collections::{BTreeMap, BTreeSet};

use super::layout::Segment;
use super::state::Pool;
use crate::DriveId;
use crate::format::{Listed, SegmentRecord};
use crate::store::ids::SegmentId;

impl Pool {
    /// A segment as far as it is durable. `first_entry` is the offset of its first stripe that
    /// holds an entry which is not durable yet.
    pub fn record_of(&self, segment: &Segment, first_entry: Option<u64>) -> SegmentRecord {
        let open = self.open.get(&segment.id());
        let length = open.map_or(segment.length, |open| open.durable);
        let log = open.filter(|open| open.lane.is_log());
        SegmentRecord {
            length,
            scan_from: log.map(|_| first_entry.map_or(length, |first| first.min(length))),
            holes: self.holes.span(segment.id()),
            ..segment.to_record()
        }
    }

    /// Has the next checkpoint record a segment again.
    pub fn record_again(&mut self, id: SegmentId) {
        self.edit_segment(id);
    }

    pub fn changed_count(&self) -> usize {
        self.changed.len()
    }

    /// Takes up to `count` of the segments that were added, changed or retired.
    pub fn take_changed(&mut self, count: usize) -> Vec<SegmentId> {
        std::iter::from_fn(|| self.changed.pop_first())
            .take(count)
            .collect()
    }

    pub fn take_all_changed(&mut self) -> BTreeSet<SegmentId> {
        std::mem::take(&mut self.changed)
    }

    /// Lists enough free zones to write `interval_bytes` twice, with every open slot in use.
    pub fn propose_lists(&mut self, interval_bytes: u64) -> Vec<Listed> {
        let (k, width) = (self.config.k as u64, self.config.width() as u64);
        let segments = interval_bytes / (self.drives.zone_bytes() * k) + 1;
        let per_drive = (2 * segments * width / self.drives.count() as u64).min(200) + 2;
        let mut freed: BTreeMap<DriveId, Vec<u32>> = BTreeMap::new();
        for place in self.retired.unpinned() {
            freed.entry(place.drive).or_default().push(place.zone);
        }
        // A listed zone that cannot be read leaves the next open in doubt, so no bad one is listed.
        let lists = self.drives.by_id.iter_mut().map(|(&id, drive)| {
            let count = per_drive + drive.slots().clients as u64;
            let geometry = drive.geometry.as_ref().filter(|_| !drive.is_failed());
            let zones = geometry.map_or_else(Vec::new, |geometry| {
                let freed = freed.remove(&id).unwrap_or_default().into_iter();
                drive
                    .free
                    .propose_list(freed.filter(|&zone| geometry.usable.contains(zone)), count)
            });
            Listed { drive: id, zones }
        });
        lists.collect()
    }

    /// Lets log segments be opened in the zones that a durable checkpoint lists.
    pub fn adopt_lists(&mut self, lists: Vec<Listed>) {
        for list in lists {
            self.drives
                .by_id
                .entry(list.drive)
                .and_modify(|drive| drive.free.set_listed(list.zones));
        }
    }

    /// How many segments fit the listed zones that are left.
    pub fn listed_segments(&self) -> u64 {
        self.drives.placeable_by(|drive| drive.free.listed_count())
    }
}
