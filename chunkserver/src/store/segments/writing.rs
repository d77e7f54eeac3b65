//! Following open segments: sealing their stripes, flushing them, and ending the members that fail.

use std::collections::BTreeMap;

use super::gathered::{LoggedExtents, SealedStripes};
use super::open_segment::{Lane, OpenSegment};
use super::state::Segments;
use crate::DriveId;
use crate::store::drives::Drives;
use crate::store::ids::{SegmentId, SegmentOffset};

/// By drive, how many open segments have a member on it.
pub type OpenCounts = BTreeMap<DriveId, usize>;

/// What ending the failed members of an open segment has done to it.
pub struct EndedMembers {
    /// An ended member lacks a stripe.
    pub lost_stripes: bool,
    /// Too few members hold the stripes from here on, so the segment now ends here.
    pub cut_at: Option<SegmentOffset>,
}

impl Segments {
    pub fn open(&self) -> impl ExactSizeIterator<Item = &OpenSegment> + DoubleEndedIterator {
        self.open.values()
    }

    pub fn open_where(&self, test: impl Fn(&OpenSegment) -> bool) -> Vec<SegmentId> {
        self.open
            .values()
            .filter(|open| test(open))
            .map(OpenSegment::id)
            .collect()
    }

    pub fn get_open(&self, id: SegmentId) -> Option<&OpenSegment> {
        self.open.get(&id)
    }

    /// How many segments of the lanes that pass a test still take stripes on each drive.
    pub fn open_per_drive(&self, test: impl Fn(Lane) -> bool) -> OpenCounts {
        let mut counts = BTreeMap::new();
        let open = self
            .open
            .values()
            .filter(|open| open.accepting && test(open.lane));
        for drive in open.flat_map(OpenSegment::drives) {
            *counts.entry(drive).or_default() += 1;
        }
        counts
    }

    /// Starts to follow the writer of a segment that has just been added.
    pub fn add_open(&mut self, segment: OpenSegment) {
        self.open.insert(segment.id(), segment);
    }

    /// The open segment, to gather bytes and entries in.
    pub fn gathering(&mut self, id: SegmentId) -> &mut OpenSegment {
        self.open
            .get_mut(&id)
            .filter(|open| open.accepting)
            .expect("a segment that takes stripes")
    }

    /// Ends a segment's gathered stripe, if it has one. The caller fills in the log.
    pub fn cut_stripe(&mut self, id: SegmentId) -> Option<(SealedStripes, Vec<LoggedExtents>)> {
        let (stripe, logged) = self.open.get_mut(&id)?.cut()?;
        self.edit_segment(id).expect("an open segment").length = stripe.end();
        Some((stripe, logged))
    }

    /// Stops a segment from taking more stripes. Its gathered stripe must have been sealed.
    pub fn close(&mut self, id: SegmentId) {
        if let Some(open) = self.open.get_mut(&id).filter(|open| open.accepting) {
            assert_eq!(open.gathered_bytes(), 0, "{id:?} is closed before its seal");
            open.accepting = false;
            open.writer.live_zones().for_each(|zone| zone.close());
        }
    }

    pub fn want_flushed(&mut self, end: SegmentOffset) {
        if let Some(open) = self
            .open
            .get_mut(&end.segment)
            .filter(|open| open.wanted < end.offset)
        {
            open.wanted = end.offset;
            open.writer
                .live_zones()
                .for_each(|zone| zone.want_flushed(end.offset));
        }
    }

    /// Asks for all of a segment's sealed stripes to be flushed.
    pub fn want_all_flushed(&mut self, id: SegmentId) {
        if let Some(end) = self.open.get(&id).map(|open| id.at(open.end)) {
            self.want_flushed(end);
        }
    }

    /// Whether every member that has not been ended has flushed a segment up to `end`.
    pub fn is_flushed(&self, end: SegmentOffset) -> bool {
        self.open
            .get(&end.segment)
            .is_none_or(|open| open.durable >= end.offset)
    }

    /// The open segments with a member whose drive has failed a request.
    pub fn with_failed_members(&self) -> Vec<SegmentId> {
        self.open_where(|open| open.writer.live_zones().any(|zone| zone.fault().is_some()))
    }

    /// Takes in the flushes that the drives have completed.
    pub fn observe_flushes(&mut self, drives: &mut Drives) {
        for open in self.open.values_mut() {
            let flushed = open.writer.live_zones().map(|zone| zone.flushed()).min();
            let durable = flushed.unwrap_or(open.end).min(open.end);
            if std::mem::replace(&mut open.durable, durable) < durable {
                let members = open.writer.header.members.iter().zip(&open.writer.zones);
                for place in members.filter_map(|(place, zone)| place.filter(|_| zone.is_some())) {
                    if let Some(drive) = drives.at_mut(place) {
                        drive.note_flushed(open.id());
                    }
                }
            }
        }
    }

    /// Ends the failed members of a closed segment at their last flushed offsets.
    pub fn end_failed_members(&mut self, drives: &Drives, id: SegmentId) -> EndedMembers {
        let open = self.open.get_mut(&id).expect("an open segment");
        let end = open.end;
        let mut short = Vec::new();
        for (index, zone) in open.writer.zones.iter_mut().enumerate() {
            if let Some(zone) = zone.take_if(|zone| zone.fault().is_some()) {
                open.ended_at[index] = zone.flushed();
                short.extend((zone.flushed() < end).then(|| (index, zone.flushed())));
            }
        }
        let members = open.writer.zones.iter().zip(&open.ended_at);
        let mut reach: Vec<u64> = members
            .map(|(zone, &at)| if zone.is_some() { end } else { at })
            .collect();
        reach.sort_unstable_by(|a, b| b.cmp(a));
        let standing = reach[open.shards_min - 1].min(end);
        open.end = standing;
        self.edit_segment(id).expect("an open segment").length = standing;
        short
            .iter()
            .for_each(|&(index, flushed)| self.end_member(drives, id, index, flushed));
        self.assess(drives, id);
        if !short.is_empty() {
            self.events.count("member_ended");
        }
        EndedMembers {
            lost_stripes: !short.is_empty(),
            cut_at: (standing < end).then_some(id.at(standing)),
        }
    }

    /// Forgets the writer of a segment that is closed and wholly durable, entries included.
    pub fn settle(&mut self, drives: &Drives, id: SegmentId) {
        let open = self.open.remove(&id).expect("an open segment");
        assert!(
            !open.accepting && open.is_flushed(),
            "{id:?} is settled too early"
        );
        self.edit_segment(id);
        self.assess(drives, id);
    }
}
