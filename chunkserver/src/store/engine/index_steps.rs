//! When the index's tables are written and its runs merged, and the space that this takes.

use std::collections::BTreeSet;
use std::sync::Arc;

use zone_alloc::ZoneAddress;

use super::state::Engine;
use super::write_run::Blocked;
use crate::format::Kind;
use crate::queue::Class;
use crate::store::ids::SegmentId;
use crate::store::index::{Encoded, KeyPin, Merge, MergeNeeds, Part, Runs, Table};
use crate::store::segments::{Layout, Segment, SegmentWriter};
use crate::store::space::{Capacity, Space, avoids_any};
use crate::{Error, ErrorKind, Result};

/// An index that has runs needs this many segments: for its last run, the next, and their merge.
const NEEDED_SEGMENTS: u64 = 3;
/// A pool's slack has one segment to spare for them in each so many.
const SEGMENTS_PER_SPARE: u64 = 400;
/// With this many runs, a table waits for the merges to catch up.
const RUNS_MAX: usize = 32;

pub enum MergeJob {
    Merge(Merge),
    /// The part in this segment lacks parity that no rebuild can give it.
    Rewrite(SegmentId),
}

impl Engine {
    /// See [`ChunkIndex::pin`](crate::store::index::ChunkIndex::pin).
    pub fn pin(&mut self, key: &str) -> KeyPin {
        self.index.pin(key)
    }

    /// Pins a chunk that the index has listed in this step.
    pub fn pin_listed(&mut self, chunk: Encoded) -> KeyPin {
        let pin = self.index.pin(chunk.key());
        pin.fill(Some(chunk));
        pin
    }

    pub fn is_table_full(&self) -> bool {
        self.index.active().sizes().memory_bytes >= self.config.index.table_bytes
    }

    pub(super) fn is_table_due(&self) -> bool {
        let runs = self.index.runs();
        // Runs whose chunks are gone would otherwise keep their segments until the table fills.
        let empties_runs = !runs.is_empty() && 2 * self.index.active().deletion_count() > runs.keys;
        self.is_table_full() || self.index.frozen().is_some() || empties_runs
    }

    /// Whether the index has outgrown its first table.
    fn is_paged(&self) -> bool {
        !self.index.runs().is_empty() || self.is_table_due()
    }

    /// What the index counts against the capacity, besides the charges of its chunks.
    pub(super) fn index_charge(&self) -> u64 {
        self.index_charge_in(self.capacity(), self.drives.total_segments())
    }

    pub(super) fn index_charge_in(&self, capacity: Capacity<'_>, total_segments: u64) -> u64 {
        let spare = total_segments / SEGMENTS_PER_SPARE;
        let charged = u64::from(self.is_paged()) * NEEDED_SEGMENTS.saturating_sub(spare);
        charged * capacity.segment_bytes()
    }

    fn next_table(&self) -> &Table {
        self.index.tables().last().expect("one is active")
    }

    /// The most segments that the next table takes as a run, and that a merge then needs on top.
    fn segments_for_runs(&self, capacity: Capacity<'_>, space: &Space) -> (u64, u64) {
        let segment_bytes = capacity.narrow_segment_bytes();
        let table_bytes = self.next_table().sizes().run_bytes;
        let runs = self.index.runs();
        // A merge frees each part of its inputs once it has passed that part's end.
        let for_merge = (runs.bytes + table_bytes).div_ceil(segment_bytes);
        (
            table_bytes.div_ceil(segment_bytes).max(1),
            for_merge.clamp(1, (runs.len() as u64 + 2) * space.victim_segments),
        )
    }

    /// Adds the free segments that clients leave to the index.
    pub(super) fn with_index_reserve(&self, capacity: Capacity<'_>, mut space: Space) -> Space {
        if self.is_paged() {
            let (for_table, for_merge) = self.segments_for_runs(capacity, &space);
            space.index_reserve = for_table + for_merge;
        }
        space
    }

    fn has_room_for_table(&self) -> bool {
        let space = self.space();
        let (for_table, for_merge) = self.segments_for_runs(self.capacity(), &space);
        let for_merge = for_merge * u64::from(!self.index.runs().is_empty());
        space.free >= space.index_floor() + for_table + for_merge
    }

    pub fn can_write_table(&self) -> bool {
        let awaits_merges =
            self.index.runs().count_once_merged() >= RUNS_MAX && self.reports.index.is_merging;
        self.is_table_due() && !awaits_merges && self.can_clean() && self.has_room_for_table()
    }

    /// Whether the table is full, and will have room without help.
    pub fn awaits_table_room(&self) -> bool {
        let report = &self.reports.index;
        self.is_table_full()
            && report.table_failure.is_none()
            && self.can_clean()
            && (report.is_writing_table || self.has_room_for_table())
    }

    /// Blocks a transaction while the table is full. If no room can be made, only one that
    /// `frees_space` goes ahead.
    pub fn check_table_room(&self, frees_space: bool) -> Result<(), Blocked> {
        if !self.is_table_full() {
            return Ok(());
        } else if self.awaits_table_room() {
            self.events.count("writer_awaited_table");
            return Err(Blocked::Soon);
        }
        match &self.reports.index.table_failure {
            _ if frees_space => Ok(()),
            _ if !self.has_room_for_table() => Err(Blocked::Space),
            Some(error) => Err(error.clone().into()),
            None => Err(Blocked::Soon),
        }
    }

    /// Whether the index's own work is about to free segments, or to let writers in.
    pub fn index_is_at_work(&self) -> bool {
        let report = &self.reports.index;
        report.is_merging
            || report.is_writing_table
            || (!report.has_merge_failed && self.next_merge_job().is_some())
    }

    /// Whether a part that lacks parity is about to be written again.
    pub(super) fn is_mending_runs(&self) -> bool {
        self.part_to_rewrite().is_some()
            && !self.reports.index.has_merge_failed
            && self.index_is_at_work()
    }

    pub fn freeze_table(&mut self) -> Arc<Table> {
        self.index.freeze()
    }

    /// Returns the segments that no run needs any more.
    pub fn replace_runs(&mut self, runs: Runs) -> BTreeSet<SegmentId> {
        self.want_checkpoint();
        let released = self.index.replace_runs(runs);
        self.reports
            .index
            .unreadable
            .retain(|id| !released.contains(id));
        self.note_run_codes();
        released
    }

    pub(super) fn note_run_codes(&mut self) {
        let segments = self
            .index
            .runs()
            .parts()
            .filter_map(|part| self.segments.get(part.segment()));
        self.run_codes = segments.map(|segment| segment.layout().code()).collect();
        self.has_outdated_parts =
            (self.index.runs().parts()).any(|part| self.is_outdated(part.segment()));
    }

    fn has_hole(&self, id: SegmentId) -> bool {
        !self.segments.holes().of(id).is_empty()
    }

    /// Whether a part has a stripe that could not be decoded, and has not been written again since.
    pub fn has_lost_pages(&self) -> bool {
        (self.index.runs().parts()).any(|part| self.has_hole(part.segment()))
    }

    /// Whether too few of a segment's drives are there to read it.
    fn is_out_of_reach(&self, id: SegmentId) -> bool {
        let needy = self
            .segments
            .get(id)
            .filter(|segment| segment.needy_margin().is_some_and(|margin| margin < 0));
        needy.is_some_and(|segment| {
            let layout = segment.layout();
            let drives = layout
                .places()
                .filter_map(|place| self.drives.get(place.drive));
            let (there, away) = drives.fold((0, 0), |(there, away), drive| {
                (
                    there + usize::from(drive.is_present()),
                    away + usize::from(drive.may_return()),
                )
            });
            there < layout.data_shards && away > 0
        })
    }

    /// Whether to leave the part in a segment alone, because it cannot be read.
    fn is_off_limits(&self, id: SegmentId) -> bool {
        self.reports.index.unreadable.contains(&id) || self.is_out_of_reach(id)
    }

    /// The segment of a part that is to be written again, and that is not known to be unreadable.
    pub(super) fn part_to_rewrite(&self) -> Option<SegmentId> {
        let lacks_parity = |code| self.drives.lacks_index_parity(code);
        if self.segments.holes().is_empty()
            && !self.run_codes.iter().copied().any(lacks_parity)
            && !self.has_outdated_parts
        {
            return None;
        }
        let code_of = |id| Some(self.segments.get(id)?.layout().code());
        let due = (self.index.runs().parts().map(|part| part.segment()))
            .filter(|&id| {
                self.has_hole(id) || code_of(id).is_some_and(lacks_parity) || self.is_outdated(id)
            })
            .filter(|&id| !self.is_off_limits(id));
        due.min_by_key(|&id| !self.has_hole(id))
    }

    pub fn next_merge_job(&self) -> Option<MergeJob> {
        if self.index.runs().is_empty() || !self.can_clean() {
            return None;
        }
        let space = self.space();
        if space.free <= space.index_floor() {
            return None;
        }
        let rewrite = self.part_to_rewrite();
        if let Some(segment) = rewrite.filter(|&id| self.has_hole(id)) {
            return Some(MergeJob::Rewrite(segment));
        }
        let needs = MergeNeeds {
            chunks: self.index.chunk_count(),
            small_runs_max: small_runs_max(&space),
            is_off_limits: &|part: &Part| self.is_off_limits(part.segment()),
        };
        // To give a large index more parity takes hours, and tables cannot wait that long for merges.
        let merge = self.index.runs().next_merge(&needs);
        merge
            .map(MergeJob::Merge)
            .or(rewrite.map(MergeJob::Rewrite))
    }

    pub fn open_index_segment(&mut self, class: Class) -> Result<SegmentWriter> {
        self.observe_drives();
        let space = self.space();
        let floor = match self.reports.is_recovery {
            true => space.checkpoint_reserve,
            false => space.index_floor(),
        };
        if space.free <= floor {
            let message =
                "the pool has no free segment for the index; delete chunks, or add a drive";
            return Err(Error::new(ErrorKind::PoolFull, message));
        }
        let writer =
            (self.placer).open_for_index(&mut self.drives, &mut self.segments, Kind::Index, class);
        writer.ok_or_else(|| {
            self.drives
                .unavailable("too few drives have room for the index")
        })
    }

    /// Whether one of the zones lies on a slow drive that new segments go around.
    pub fn avoids_any(&self, places: &[Option<ZoneAddress>]) -> bool {
        avoids_any(&self.drives, places.iter().flatten().copied())
    }

    /// Adds a segment to the table that is durable up to `length`, and holds a part of `page_bytes`.
    /// Returns false, and does not, if a drive has been away or the code has changed since it was opened.
    pub fn adopt_index_segment(
        &mut self,
        writer: &SegmentWriter,
        length: u64,
        page_bytes: u64,
    ) -> bool {
        self.observe_drives();
        let layout = Layout::of_header(&writer.header);
        let has_stayed = layout.places().zip(&writer.zones).all(|(place, zone)| {
            let queue = self.drives.get(place.drive).and_then(|drive| drive.queue());
            (queue.zip(zone.as_ref())).is_some_and(|(queue, zone)| queue.is(zone.queue()))
        });
        let is_fit = has_stayed && layout.id >= self.segments.codes().first_current();
        if is_fit {
            let id = layout.id;
            for place in layout.places() {
                (self.drives.at_mut(place).into_iter()).for_each(|drive| drive.note_flushed(id));
            }
            self.add_found_segment(Segment::new(layout, writer.header.lifetime, length));
            self.index.set_page_bytes(id, page_bytes);
        }
        is_fit
    }

    /// Lets the next checkpoint free the segment of a part that no run has come to use.
    pub fn release_index_segment(&mut self, id: SegmentId) {
        self.index.set_page_bytes(id, 0);
    }
}

/// A large pool can spare a segment for each run. Merging them sooner would cost it many writes.
fn small_runs_max(space: &Space) -> Option<usize> {
    (!space.has_room_for_clients()).then_some(1 + space.cleaner_reserve as usize / 8)
}
