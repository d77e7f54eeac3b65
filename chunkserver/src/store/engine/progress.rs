//! Taking in what the drives have done, and telling whether a step has changed anything that
//! others wait for.

use super::reports::CleanerActivity;
use super::state::Engine;
use crate::store::ids::{CheckpointNumber, SegmentId};

/// One step brings this many segments up to date with their drives.
const SWEPT_SEGMENTS_MAX: u64 = 256;
/// A recount takes too long for a pool with more chunks and segments than this.
const RECOUNTED_MAX: u64 = 1000;

/// The parts of the engine's state that tasks and blocked calls wait on. They change rarely.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct AwaitedState {
    checkpoint_wanted: CheckpointNumber,
    checkpoint_hurried: CheckpointNumber,
    checkpoint_stuck: bool,
    last_segment: SegmentId,
    segments_open: usize,
    zones_retired: bool,
    cleaner_awaited: bool,
    cleaner: CleanerActivity,
    repairs: usize,
    repairs_queued: bool,
    suspects: usize,
    table_due: bool,
}

impl Engine {
    /// Takes in what the drives have done. If that is much, [`has_backlog`](Self::has_backlog)
    /// says so, and further calls do the rest.
    pub fn progress(&mut self) {
        self.observe_drives();
        self.observe_open_segments();
        self.advance_watermark();
        self.settle_open_segments();
        self.offer_gathered_stripes(false);
        self.sweep();
        self.release_held_replies();
        if !self.checkpoints.is_pending()
            && (self.placer.lists.is_outdated(&self.drives)
                || self.drives.has_stale_drive_to_record())
        {
            self.want_checkpoint();
        }
    }

    pub fn has_backlog(&self) -> bool {
        self.watermark_lags || self.is_sweeping()
    }

    /// Whether a change of some drive has not reached all of its segments yet.
    pub fn is_sweeping(&self) -> bool {
        self.segments.is_sweeping(&self.drives)
    }

    pub(super) fn sweep(&mut self) {
        for (layout, member) in self.segments.sweep(&mut self.drives, SWEPT_SEGMENTS_MAX) {
            self.note_damage(&layout, member, 0);
        }
    }

    /// Whether anything is left that only the passing of time moves on.
    pub fn needs_ticks(&self) -> bool {
        !self.journal.is_empty()
            || !self.uploads.is_empty()
            || self.held.is_some()
            || !self.segments.retired().is_empty()
            || self.segments.open().any(|open| !open.is_accepting())
    }

    /// Frees the retired zones whose last readers have gone.
    pub fn release_retired(&mut self) {
        self.segments
            .release_retired(&mut self.drives, self.checkpoints.durable);
    }

    pub fn awaited_state(&self) -> AwaitedState {
        AwaitedState {
            checkpoint_wanted: self.checkpoints.wanted,
            checkpoint_hurried: self.checkpoints.hurried,
            checkpoint_stuck: self.checkpoints.stuck.is_some(),
            last_segment: self.segments.last_id(),
            segments_open: self.segments.open().len(),
            zones_retired: !self.segments.retired().is_empty(),
            cleaner_awaited: self.uploads.wait_for_space(),
            cleaner: self.reports.cleaner,
            repairs: self.reports.repairs,
            repairs_queued: self.segments.needs().has_queue(),
            suspects: self.segments.holes().suspects().len(),
            table_due: self.is_table_due(),
        }
    }

    /// With debug assertions on, and in a small pool, recounts all that is kept up to date step by
    /// step. Panics if a running total differs, or the parts disagree. Returns whether it recounted.
    pub fn assert_invariants_if_cheap(&self) -> bool {
        let size = self.index.chunk_count() + self.segments.count() as u64;
        if !cfg!(debug_assertions) || size > RECOUNTED_MAX {
            return false;
        }
        self.segments.assert_invariants(&self.drives);
        self.index.assert_invariants();
        self.journal
            .assert_invariants(|key| Some(self.index.get(key)?.length));
        self.uploads.assert_invariants();
        let segments = self
            .segments
            .iter_from(SegmentId::default())
            .map(|segment| segment.id());
        let segments = segments.filter(|&id| !self.segments.is_checkpoint(id));
        assert!(
            segments.eq(self.index.segments()),
            "the index and the segment table have different segments"
        );
        for id in self.held_segments() {
            assert!(
                self.segments.get(id).is_some(),
                "{id:?} was freed while it was held"
            );
        }
        true
    }
}
