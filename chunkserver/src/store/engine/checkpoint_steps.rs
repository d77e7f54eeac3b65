//! When a checkpoint is due, what goes into it, and what its being durable changes.

use std::collections::BTreeMap;

use prost::Message;
use tokio::time::Instant;

use super::state::Engine;
use crate::Error;
use crate::api::clock::to_micros;
use crate::format::{
    DriveRole, Kind, Listed, ROOT_AREA_BYTES, Root, SegmentRecord, Summary, UsageRecord,
};
use crate::queue::Class;
use crate::store::drives::Drive;
use crate::store::ids::{CheckpointNumber, EntryNumber, SegmentId};
use crate::store::index::IndexChanges;
use crate::store::journal::LostRanges;
use crate::store::segments::{Segment, SegmentWriter};
use crate::store::space::has_avoided_member;

/// One step records this many segments at most, besides the open ones.
const STEP_SEGMENTS_MAX: usize = 1024;
/// One checkpoint frees this many segments at most. If there are more, another follows at once.
const FREED_SEGMENTS_MAX: usize = 256;
/// A checkpoint is due when the changed chunks take one part in this many of the memory budget,
const CHANGES_BUDGET_PARTS: u64 = 64;
/// or when the entries that an open would replay take one part in this many.
const ENTRIES_BUDGET_PARTS: u64 = 4;

/// For each segment its newest record, or `None` if it was freed.
pub type SegmentChanges = BTreeMap<SegmentId, Option<SegmentRecord>>;

/// What brings a checkpoint up to the state after one entry.
pub struct Increment {
    pub number: CheckpointNumber,
    pub index: IndexChanges,
    pub segments: SegmentChanges,
    pub summary: Summary,
    pub lost: LostRanges,
    pub listed: Vec<Listed>,
    /// Lacks its number and the checkpoint's segments.
    pub root: Root,
}

impl Engine {
    /// Asks for a checkpoint of the present state, and returns its number.
    pub fn want_checkpoint(&mut self) -> CheckpointNumber {
        self.checkpoints.wanted = self.checkpoints.upcoming();
        self.checkpoints.wanted
    }

    /// Asks for a checkpoint that does not wait for the writes in flight.
    pub fn hurry_checkpoint(&mut self) -> CheckpointNumber {
        self.checkpoints.hurried = self.want_checkpoint();
        self.checkpoints.hurried
    }

    /// Acknowledges nothing more until a checkpoint has recorded the present state.
    pub(super) fn bar_commits(&mut self) {
        let checkpoint = self.hurry_checkpoint();
        self.journal.bar_until(checkpoint);
    }

    /// The bytes to write between checkpoints. The setting is for k+m drives: more drives
    /// write it, and replay it, that much faster.
    fn checkpoint_interval(&self) -> u64 {
        let setting = self.config.settings.checkpoint_interval;
        let drives = self.drives.count();
        setting.saturating_mul(drives as u64) / self.config.width() as u64
    }

    /// Brings the next checkpoint nearer, for work that a crash would make the store do again.
    pub fn count_towards_checkpoint(&mut self, bytes: u64) {
        self.checkpoints.bytes_since += bytes;
        self.checkpoint_if_due();
    }

    pub(super) fn checkpoint_if_due(&mut self) {
        let checkpoints = &self.checkpoints;
        let budget = self.config.memory_budget;
        let is_due = checkpoints.bytes_since >= self.checkpoint_interval().max(1)
            || checkpoints.entry_bytes_since >= budget / ENTRIES_BUDGET_PARTS
            || self.index.changed_memory_bytes() >= budget / CHANGES_BUDGET_PARTS
            || self.segments.changed_count() >= 8 * STEP_SEGMENTS_MAX
            || self.clock_is_due_for_saving();
        if is_due && !checkpoints.is_pending() {
            self.want_checkpoint();
        }
    }

    /// Whether entries have become durable since the last checkpoint was started.
    pub fn has_entries_to_replay(&self) -> bool {
        self.checkpoints.entry_bytes_since > 0
    }

    /// Changes with each entry and each stripe.
    pub fn write_position(&self) -> (EntryNumber, u64) {
        (self.journal.last(), self.checkpoints.bytes_since)
    }

    /// Asks for a checkpoint of the last entries, if nothing has been written after `position`.
    /// Returns whether it did.
    pub fn checkpoint_if_idle_since(&mut self, position: (EntryNumber, u64)) -> bool {
        let is_due = self.write_position() == position && self.has_entries_to_replay();
        if is_due {
            self.want_checkpoint();
            self.events.count("checkpoint_when_idle");
        }
        is_due
    }

    /// Asks for a checkpoint before writers have to wait for one to list more zones.
    pub(super) fn checkpoint_if_list_runs_out(&mut self) {
        let listed = self.drives.listed_segments();
        let space = self.space();
        let is_low = listed < self.checkpoints.listed_segments / 4
            && space.free > listed + space.client_floor();
        if is_low && !self.checkpoints.is_pending() {
            self.want_checkpoint();
        }
    }

    /// Notes that no checkpoint can be written, and tells the commits that wait for one.
    pub fn set_stuck(&mut self, error: Error) {
        if self.journal.is_barred() {
            let waiters = self.journal.take_waiters();
            self.leave_in_doubt(waiters, &error);
        }
        self.checkpoints.stuck = Some(error);
        // Only a checkpoint that succeeds ends this state.
        if !self.checkpoints.is_pending() {
            self.want_checkpoint();
        }
    }

    /// Whether a segment of the checkpoint lacks the protection or the code that a new base would
    /// have. Such a segment is not rebuilt.
    pub fn checkpoint_is_degraded(&self) -> bool {
        let margins = self
            .segments
            .checkpoint_segments()
            .filter_map(Segment::needy_margin);
        let is_unfit = |segment: &Segment| {
            self.drives.lacks_index_parity(segment.layout().code())
                || self.is_outdated(segment.id())
        };
        self.segments.checkpoint_segments().any(is_unfit)
            || margins.min().is_some_and(|margin| {
                let drives = &self.drives;
                let staying = drives
                    .eligible()
                    .into_iter()
                    .filter(|drive| drive.role() == DriveRole::Active);
                margin < self.config.m() as i8 || drives.reach(staying) >= self.config.k()
            })
    }

    /// Whether the checkpoint may take another segment and still leave room for a whole new base.
    pub fn may_extend_checkpoint(&self) -> bool {
        let space = self.space();
        let count = self.segments.checkpoint_segments().len() as u64;
        let is_reserved = count < space.base_segments && space.free >= space.checkpoint_reserve;
        let is_spare = space.free > space.index_floor();
        (is_reserved || is_spare) && count < 2 * self.capacity().root_segments_max()
    }

    pub fn open_checkpoint_segment(&mut self) -> Option<SegmentWriter> {
        self.observe_drives();
        (self.placer).open_for_index(
            &mut self.drives,
            &mut self.segments,
            Kind::Checkpoint,
            Class::Urgent,
        )
    }

    /// Whether a segment has a member on a slow drive that new segments go around.
    pub fn has_avoided_member(&self, id: SegmentId) -> bool {
        let segment = self.segments.get(id);
        segment.is_some_and(|segment| has_avoided_member(&self.drives, segment))
    }

    /// Notes that a segment which is not open, such as a checkpoint's, is at least this long.
    pub fn extend_segment(&mut self, id: SegmentId, length: u64) {
        self.segments.extend(&self.drives, id, length);
    }

    /// Frees the checkpoint's segments, except those that pass a test. No root that may have
    /// reached a drive since the last durable one must name the others.
    pub fn keep_checkpoint_segments(&mut self, keep: impl Fn(SegmentId) -> bool) {
        let segments = self.segments.checkpoint_segments().map(Segment::id);
        for id in segments.filter(|&id| !keep(id)).collect::<Vec<_>>() {
            self.segments
                .retire(&mut self.drives, id, self.checkpoints.durable);
        }
        self.segments
            .release_retired(&mut self.drives, self.checkpoints.durable);
    }

    fn record_of(&self, segment: &Segment) -> SegmentRecord {
        self.segments
            .record_of(segment, self.journal.first_offset_in(segment.id()))
    }

    fn records_of(&self, ids: impl IntoIterator<Item = SegmentId>) -> SegmentChanges {
        let record = |id| self.segments.get(id).map(|segment| self.record_of(segment));
        ids.into_iter().map(|id| (id, record(id))).collect()
    }

    /// The records of the next few segments for a base, from `first` on. Empty at the end.
    pub fn base_segments(&self, first: SegmentId) -> Vec<(SegmentRecord, UsageRecord)> {
        let segments = self
            .segments
            .iter_from(first)
            .filter(|segment| !self.segments.is_checkpoint(segment.id()));
        segments
            .take(STEP_SEGMENTS_MAX)
            .map(|segment| (self.record_of(segment), self.index.usage_of(segment.id())))
            .collect()
    }

    /// Drops the changes so far, for a checkpoint that starts over with a new base. The caller
    /// frees them outside the lock.
    pub fn forget_changes(&mut self) -> impl Sized + use<> {
        self.checkpoints.must_shrink = false;
        (self.index.take_changes(), self.segments.take_all_changed())
    }

    /// Takes some of the changed segments if there are too many for [`increment`](Self::increment).
    pub fn take_excess_changes(&mut self) -> Option<SegmentChanges> {
        (self.segments.changed_count() > STEP_SEGMENTS_MAX).then(|| {
            let ids = self.segments.take_changed(STEP_SEGMENTS_MAX);
            self.records_of(ids)
        })
    }

    /// Starts a checkpoint. Segments that nothing refers to leave the table with it.
    pub fn increment(&mut self) -> Increment {
        self.review_domain_limit();
        self.progress();
        self.release_leftovers_if_in_the_way();
        let number = self.want_checkpoint();
        let dead: Vec<_> = self.dead_segments().take(FREED_SEGMENTS_MAX).collect();
        for &id in &dead {
            self.segments.keep_margin_until(&self.drives, id, number);
            self.index.remove_segment(id);
            self.segments.retire(&mut self.drives, id, number);
            self.events.count("segment_freed");
        }
        let checkpoints = &mut self.checkpoints;
        checkpoints.started = number;
        checkpoints.bytes_since = 0;
        checkpoints.entry_bytes_since = 0;
        checkpoints.started_at = Some(Instant::now());
        if dead.len() == FREED_SEGMENTS_MAX {
            self.hurry_checkpoint();
        }
        if self.assert_invariants_if_cheap() {
            self.events.count("state_recounted");
        }

        // How far an open segment is durable changes without its being edited.
        let changed = self
            .segments
            .take_all_changed()
            .into_iter()
            .chain(self.segments.open_where(|_| true));
        self.drives.record_stale_drives(number);
        let interval_bytes = self.checkpoint_interval();
        let (listed, log_width_min) = self.placer.lists.propose(
            &mut self.drives,
            &self.segments,
            interval_bytes,
            self.closing,
        );
        Increment {
            number,
            segments: self.records_of(changed),
            index: self.index.take_changes(),
            summary: Summary {
                number: self.journal.watermark().0,
                next_segment: self.segments.last_id().next().0,
                chunks: self.index.chunk_count(),
                ..self.reports.scrub.to_summary()
            },
            lost: self.journal.lost().clone(),
            listed,
            root: Root {
                chunk_count: self.index.chunk_count(),
                ..self.next_root(log_width_min)
            },
        }
    }

    /// The next root, without its number and its checkpoint.
    fn next_root(&self, log_width_min: usize) -> Root {
        let staying = self.drives.iter().filter(|drive| !drive.is_leaving());
        let note = |drive: &Drive| drive.note(self.segments.last_writes(drive));
        let mut root = Root {
            pool: self.config.pool.to_le_bytes().to_vec(),
            data_shards: self.config.k() as u32,
            parity_shards: self.config.m() as u32,
            first_data_shards: Some(self.config.first_k as u32)
                .filter(|&first| first != self.config.k() as u32),
            converts_before: self.segments.codes().first_current().0,
            least_parity_shards: Some(self.segments.parity(&self.drives) as u32)
                .filter(|&least| least < self.config.m() as u32),
            drives: self.drives.table(),
            next_drive: self.drives.next_id(),
            has_domain_limit: self.drives.has_domain_limit(),
            wants_domain_limit: self.drives.wants_domain_limit(),
            log_width_min: log_width_min as u32,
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

    /// Takes in that an increment has a durable root, which names `segments`.
    pub fn checkpoint_is_durable(&mut self, increment: Increment, segments: &[SegmentId]) {
        self.checkpoints.durable = increment.number;
        self.checkpoints.stuck = None;
        self.journal.lift_barrier(increment.number);
        self.moves.note_recorded(increment.number);
        self.keep_checkpoint_segments(|id| segments.contains(&id));
        self.placer.lists.adopt(&mut self.drives, increment.listed);
        self.drives.adopt_table(&increment.root.drives);
        self.checkpoints.drive_table = increment.root.drives;
        if self.drives.trust_recorded_drives(increment.number) {
            self.want_checkpoint();
        }
        self.checkpoints.listed_segments = self.drives.listed_segments();
        self.close_unfit_segments();
        self.events.count("checkpoint_written");
        self.progress();
    }
}
