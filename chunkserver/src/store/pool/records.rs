//! What a checkpoint records of the pool.

use std::collections::BTreeSet;

use prost::Message;

use super::drive::Drive;
use super::layout::Segment;
use super::listing::Listing;
use super::state::Pool;
use crate::api::clock::to_micros;
use crate::format::{ROOT_AREA_BYTES, Root, SegmentRecord};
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

    /// The next root, without its number and its checkpoint.
    pub fn next_root(&self, listing: &Listing) -> Root {
        let staying = self.drives.iter().filter(|drive| !drive.leaving);
        let note = |drive: &Drive| drive.note(self.last_writes(drive));
        let mut root = Root {
            pool: self.config.pool.to_le_bytes().to_vec(),
            data_shards: self.config.k as u32,
            parity_shards: self.config.m as u32,
            drives: self.drives.table(),
            next_drive: self.drives.next_id,
            has_domain_limit: self.drives.limit.is_on,
            wants_domain_limit: self.drives.limit.is_wanted,
            log_width_min: listing.width_min as u32,
            notes: staying.map(note).collect(),
            clock_micros: Some(to_micros(self.config.clock.read().store)),
            ..Root::default()
        };
        // The checkpoint's segments need the room more than these do.
        let bytes_max = ROOT_AREA_BYTES.min(self.drives.zone_bytes()) / 4;
        if root.encoded_len() as u64 > bytes_max {
            root.notes.iter_mut().for_each(|note| note.path.clear());
        }
        if root.encoded_len() as u64 > bytes_max {
            root.notes
                .iter_mut()
                .for_each(|note| note.last_writes.truncate(1));
        }
        root
    }
}
