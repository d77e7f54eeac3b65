//! The members of segments that lie on one drive, so that no question about a drive has to go
//! through the whole segment table.

use roaring::{RoaringBitmap, RoaringTreemap};

use crate::store::ids::SegmentId;

#[derive(Clone, Default)]
pub struct Members {
    segments: RoaringTreemap,
    zones: RoaringBitmap,
    /// By zone, how much of its segment was live when the zone map was last asked for.
    live_percents: Vec<u8>,
    /// Zones that the drive's last report does not show as full, and that are yet to be compared
    /// with the lengths of their segments.
    unchecked: RoaringBitmap,
    /// The search for the segments of those zones goes on with this one, towards older ones.
    check_from: SegmentId,
}

impl Members {
    pub fn count(&self) -> u64 {
        self.zones.len()
    }

    /// The segments that have a member on the drive, from `first` on.
    pub fn segments_from(&self, first: SegmentId) -> impl Iterator<Item = SegmentId> {
        let mut segments = self.segments.iter();
        segments.advance_to(first.0);
        segments.map(SegmentId)
    }

    pub fn segments(&self) -> &RoaringTreemap {
        &self.segments
    }

    pub fn zones(&self) -> &RoaringBitmap {
        &self.zones
    }

    pub fn live_percents(&self) -> &[u8] {
        &self.live_percents
    }

    pub fn insert(&mut self, segment: SegmentId, zone: u32) {
        self.segments.insert(segment.0);
        self.zones.insert(zone);
        // Left to the first zone map, all drives would grow theirs in one hold of the lock.
        if self.live_percents.len() <= zone as usize {
            self.live_percents.resize(zone as usize + 1, 0);
        }
    }

    pub(super) fn remove(&mut self, segment: SegmentId, zone: u32) {
        self.segments.remove(segment.0);
        self.zones.remove(zone);
        self.unchecked.remove(zone);
        self.live_percents
            .get_mut(zone as usize)
            .map(std::mem::take);
    }

    pub fn live_percent(&self, zone: u32) -> u8 {
        self.live_percents.get(zone as usize).copied().unwrap_or(0)
    }

    pub fn set_live_percent(&mut self, zone: u32, percent: u8) {
        if let Some(slot) = self.live_percents.get_mut(zone as usize) {
            *slot = percent;
        }
    }

    /// Has every member checked whose zone is not among `full_zones`.
    pub(super) fn check_all_but(&mut self, full_zones: &RoaringBitmap) {
        self.unchecked = &self.zones - full_zones;
        self.check_from = SegmentId(u64::MAX);
    }

    pub fn has_unchecked(&self) -> bool {
        !self.unchecked.is_empty()
    }

    /// The next segment that may have an unchecked zone. The newest come first, because a zone
    /// that is not full has nearly always been opened lately.
    pub fn next_to_check(&mut self) -> Option<SegmentId> {
        let mut segments = self.segments.iter();
        segments.advance_back_to(self.check_from.0);
        let next = segments.next_back().filter(|_| !self.unchecked.is_empty());
        match next.and_then(|id| id.checked_sub(1)) {
            Some(older) => self.check_from = SegmentId(older),
            None => self.unchecked.clear(),
        }
        next.map(SegmentId)
    }

    /// Returns whether the zone was waiting for its check.
    pub fn mark_checked(&mut self, zone: u32) -> bool {
        self.unchecked.remove(zone)
    }
}
