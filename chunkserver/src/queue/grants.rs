//! Giving the drive's active slots to streams, and freeing one when it is needed.

use super::Class;
use super::request::{Job, Request};
use super::state::{State, Stream};

/// A closed zone is filled with zeros if at most one part in this many is left. Nearly every zone
/// ends so, and a full one needs no slot, no write pointer in memory and no check at the next open.
const PAD_PARTS: u64 = 256;
const PAD_BYTES_MAX: u64 = 2 << 20;

impl Stream {
    fn holds_slot(&self) -> bool {
        self.granted && !self.is_done
    }

    /// Whether all that its writer will ever send has been written.
    pub(super) fn is_drained(&self) -> bool {
        self.closed && !self.busy && self.written == self.announced
    }
}

impl State {
    /// Ends the streams that have nothing more to write, not even padding.
    pub(super) fn end_streams(&mut self) {
        let zone_bytes = self.geometry.zone_bytes;
        for stream in self.streams.values_mut().filter(|stream| !stream.is_done) {
            let rest = zone_bytes.saturating_sub(stream.written);
            if stream.written == 0 {
                stream.is_done = stream.is_drained();
            } else if rest == 0 {
                stream.is_done = true;
            } else if stream.is_drained() && rest > PAD_BYTES_MAX.min(zone_bytes / PAD_PARTS) {
                stream.is_done = true;
                if let Some(idle) = &mut self.slots.idle {
                    idle.insert(stream.zone, stream.written);
                }
            }
        }
        self.forget_done_streams();
    }

    /// Gives out active slots in the order that zones were opened, so that none waits for ever.
    /// Returns the class of the stream whose turn it is, if an idle zone has to make way for it.
    pub(super) fn grant_slots(&mut self) -> Option<Class> {
        loop {
            let mut streams = self.streams.iter();
            let (&id, next) = streams.find(|(_, stream)| !stream.granted && !stream.is_done)?;
            let held = self.streams.values().filter(|s| s.holds_slot()).count();
            if held >= self.slots.count || self.is_held(next.zone) || self.is_changing(next.zone) {
                return None;
            }
            let others = self.idle_zones().filter(|&(zone, _)| zone != next.zone);
            if held + others.count() >= self.slots.count {
                return Some(next.class);
            }
            self.streams.get_mut(&id)?.granted = true;
        }
    }

    /// The request that frees a slot soonest: the reset of a zone that is waiting for one anyway,
    /// or else the finish of the fullest. One goes at a time, so that each is timed by itself.
    pub(super) fn free_slot(&mut self) -> Option<(Job, Request)> {
        if self.idle_zones().any(|(zone, _)| self.is_changing(zone)) {
            return None;
        }
        let ease = |&(zone, written): &(u32, u64)| (self.discards.contains(zone), written);
        let (zone, _) = self.idle_zones().max_by_key(ease)?;
        Some(match self.discards.remove(zone) {
            true => (Job::Reset { stream: None, zone }, Request::Reset(zone)),
            false => (Job::Finish { zone }, Request::Finish(zone)),
        })
    }

    /// Whether a reset or a finish of the zone is at the drive.
    pub(super) fn is_changing(&self, zone: u32) -> bool {
        self.in_flight.values().any(|flight| {
            matches!(flight.job, Job::Reset { zone: z, .. } | Job::Finish { zone: z } if z == zone)
        })
    }

    fn is_held(&self, zone: u32) -> bool {
        let mut streams = self.streams.values();
        streams.any(|stream| stream.zone == zone && stream.holds_slot())
    }

    /// Leaves out a zone whose slot has passed to the stream that is about to reset it.
    fn idle_zones(&self) -> impl Iterator<Item = (u32, u64)> {
        let idle = self.slots.idle.iter().flatten();
        idle.map(|(&zone, &written)| (zone, written))
            .filter(|&(zone, _)| !self.is_held(zone))
    }
}
