//! What the engine holds. The other files of this folder each have one kind of step.

use std::collections::BTreeSet;
use std::sync::Arc;

use tokio_util::sync::CancellationToken;

use super::checkpoints::Checkpoints;
use super::held_replies::HeldReplies;
use super::moves::Moves;
use super::reports::Reports;
use super::uploads::Uploads;
use crate::Result;
use crate::store::catalog::{Catalog, Charges};
use crate::store::config::PoolConfig;
use crate::store::events::Events;
use crate::store::ids::SegmentId;
use crate::store::journal::{Journal, Waiter};
use crate::store::pool::{Pool, SealedStripe, Space};

pub struct Engine {
    pub(super) config: Arc<PoolConfig>,
    pub(super) events: Events,
    pub(super) pool: Pool,
    pub(super) catalog: Catalog,
    pub(super) journal: Journal,
    pub(super) uploads: Uploads,
    pub(super) moves: Moves,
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
    pub stripes: Vec<SealedStripe>,
    pub replies: Vec<(Waiter, Result<()>)>,
}

impl Engine {
    pub fn new(pool: Pool, events: Events, stop: CancellationToken) -> Self {
        let config = pool.config().clone();
        Self {
            catalog: Catalog::new(Charges::new(config.k, config.m)),
            config,
            events,
            pool,
            journal: Journal::default(),
            uploads: Uploads::default(),
            moves: Moves::default(),
            checkpoints: Checkpoints::default(),
            reports: Reports::default(),
            held: None,
            effects: Effects::default(),
            watermark_lags: false,
            closing: false,
            stop,
        }
    }

    pub fn pool(&self) -> &Pool {
        &self.pool
    }

    /// For changes that concern the pool alone. Adding, sealing and freeing segments also concern
    /// the catalog or the journal, and are steps of the engine.
    pub fn pool_mut(&mut self) -> &mut Pool {
        &mut self.pool
    }

    pub fn catalog(&self) -> &Catalog {
        &self.catalog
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
        self.catalog.base_bytes() + self.journal.entry_bytes() + lost_bytes + self.pool.base_bytes()
    }

    pub fn space(&self) -> Space {
        self.pool.space(self.base_bytes())
    }

    /// The segments that unfinished writes and moves refer to, or may yet. They are not freed or
    /// cleaned. Their number depends on the work in flight, and not on the size of the pool.
    pub fn held_segments(&self) -> BTreeSet<SegmentId> {
        let open = self.pool.open_segments().map(|open| open.id());
        let writes = self.uploads.segments().chain(self.journal.segments());
        open.chain(writes).chain(self.moves.segments()).collect()
    }

    /// How many segments a checkpoint could free without any copying.
    pub fn dead_count(&self, held: &BTreeSet<SegmentId>) -> u64 {
        let is_counted = |id: &&SegmentId| self.catalog.is_unreferenced(**id);
        let kept = held.iter().filter(is_counted).count() + self.pool.leftovers().len();
        self.catalog.unreferenced_count() - kept as u64
    }
}
