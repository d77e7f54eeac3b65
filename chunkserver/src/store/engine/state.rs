//! What the engine holds. The other files of this folder each have one kind of step.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use zone_alloc::Allocator;

use super::checkpoint_state::Checkpoints;
use super::conversion_state::Conversion;
use super::held_replies::HeldReplies;
use super::move_table::Moves;
use super::reports::Reports;
use super::upload_table::Uploads;
use crate::Result;
use crate::format::Code;
use crate::store::config::PoolConfig;
use crate::store::drives::Drives;
use crate::store::events::Events;
use crate::store::ids::SegmentId;
use crate::store::index::{Charges, ChunkIndex};
use crate::store::journal::{Journal, Waiter};
use crate::store::segments::{SealedStripes, Segments};
use crate::store::space::{Capacity, Placer, Space};

pub struct Engine {
    pub(super) config: Arc<PoolConfig>,
    pub(super) events: Events,
    pub(super) drives: Drives,
    pub(super) segments: Segments,
    pub(super) placer: Placer,
    pub(super) index: ChunkIndex,
    /// The codes of the segments that the runs lie in.
    pub(super) run_codes: BTreeSet<Code>,
    /// One of those segments is to be converted to the pool's code.
    pub(super) has_outdated_parts: bool,
    pub(super) journal: Journal,
    pub(super) uploads: Uploads,
    pub(super) moves: Moves,
    pub(super) conversion: Conversion,
    pub(super) checkpoints: Checkpoints,
    pub(super) reports: Reports,
    pub(super) held: Option<HeldReplies>,
    pub(super) effects: Effects,
    /// More transactions may be durable than the last step took in.
    pub(super) watermark_lags: bool,
    /// No new request is taken.
    pub(super) closing: bool,
    pub(super) stop: CancellationToken,
}

/// What steps have left to do outside the lock.
#[derive(Default)]
pub struct Effects {
    pub stripes: Vec<SealedStripes>,
    pub replies: Vec<(Waiter, Result<()>)>,
}

impl Engine {
    pub fn new(
        drives: Drives,
        allocator: Box<dyn Allocator>,
        events: Events,
        stop: CancellationToken,
    ) -> Self {
        let config = drives.config().clone();
        Self {
            index: ChunkIndex::new(Charges::new(config.k(), config.m())),
            drives,
            segments: Segments::new(events.clone()),
            placer: Placer::new(allocator, config.settings.seed, events.clone()),
            config,
            events,
            run_codes: BTreeSet::new(),
            has_outdated_parts: false,
            journal: Journal::default(),
            uploads: Uploads::default(),
            moves: Moves::default(),
            conversion: Conversion::default(),
            checkpoints: Checkpoints::default(),
            reports: Reports::default(),
            held: None,
            effects: Effects::default(),
            watermark_lags: false,
            closing: false,
            stop,
        }
    }

    pub fn config(&self) -> &Arc<PoolConfig> {
        &self.config
    }

    pub fn drives(&self) -> &Drives {
        &self.drives
    }

    pub fn segments(&self) -> &Segments {
        &self.segments
    }

    pub fn capacity(&self) -> Capacity<'_> {
        Capacity::new(&self.drives, &self.segments)
    }

    pub fn index(&self) -> &ChunkIndex {
        &self.index
    }

    pub fn journal(&self) -> &Journal {
        &self.journal
    }

    pub fn uploads(&self) -> &Uploads {
        &self.uploads
    }

    pub fn moves(&self) -> &Moves {
        &self.moves
    }

    pub fn checkpoints(&self) -> &Checkpoints {
        &self.checkpoints
    }

    pub fn reports(&self) -> &Reports {
        &self.reports
    }

    pub fn reports_mut(&mut self) -> &mut Reports {
        &mut self.reports
    }

    /// Counts one of the events that `status` shows.
    pub fn count(&self, event: &'static str) {
        self.events.count(event);
    }

    pub fn take_effects(&mut self) -> Effects {
        std::mem::take(&mut self.effects)
    }

    pub fn is_closing(&self) -> bool {
        self.closing
    }

    /// Refuses new requests from now on. Returns false if it did so already.
    pub fn start_closing(&mut self) -> bool {
        !std::mem::replace(&mut self.closing, true)
    }

    /// What a base of the checkpoint would take now, roughly and not less.
    pub fn base_bytes(&self) -> u64 {
        let lost_bytes = 24 * self.journal.lost().iter().len() as u64;
        self.index.base_bytes()
            + self.journal.entry_bytes()
            + lost_bytes
            + self.capacity().base_bytes()
    }

    pub fn space(&self) -> Space {
        self.with_index_reserve(self.capacity(), self.capacity().space(self.base_bytes()))
    }

    /// The segments that unfinished writes and moves refer to, or may yet. They are not freed or
    /// cleaned. Their number depends on the work in flight, and not on the size of the pool.
    pub fn held_segments(&self) -> BTreeSet<SegmentId> {
        let open = self.segments.open().map(|open| open.id());
        let writes = self.uploads.segments().chain(self.journal.segments());
        open.chain(writes).chain(self.moves.segments()).collect()
    }

    /// How many segments' worth of zones a checkpoint could free without any copying, rounded up.
    pub fn dead_count(&self, held: &BTreeSet<SegmentId>) -> u64 {
        let is_counted = |id: &&SegmentId| self.index.is_unreferenced(**id);
        let kept = held.iter().filter(is_counted).count() + self.segments.leftovers().len();
        let all = self.index.unreferenced_count();
        let zones = (all - kept as u64) * self.index.unreferenced_zones();
        zones.div_ceil(all.max(1) * self.config.width() as u64)
    }
}
