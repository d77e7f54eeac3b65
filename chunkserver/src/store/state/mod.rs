//! The store's mutable state. It changes only in synchronous steps, and does no I/O: copying,
//! CRCs and parity run outside it.

mod catalog;
mod drives;
mod holes;
mod index;
mod log;
mod opening;
mod placement;
mod segments;
mod snapshot;
mod space;
mod status;
mod tail;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use rand::SeedableRng;
use rand_xoshiro::Xoshiro256PlusPlus;
use tokio_util::sync::CancellationToken;
use zone_alloc::Allocator;

pub(super) use catalog::Catalog;
pub(super) use drives::Drive;
pub(super) use index::Index;
pub(super) use log::{Durable, LogState};
pub(super) use opening::Opened;
pub(super) use placement::Run;
pub(super) use segments::{Layout, Member, Segment, SegmentTable, WHOLE};
pub(super) use snapshot::{Checkpoints, Snapshot};
pub(super) use tail::{Lane, Tail};

use super::shape::Shape;
use super::upkeep::{CleanerState, RepairState, ScrubState};
use super::write::{SealedStripe, Staging};
use crate::format::Extent;
use crate::{DriveId, Error, Lifetime};

pub(super) struct State {
    pub shape: Arc<Shape>,
    pub allocator: Box<dyn Allocator>,
    pub rng: Xoshiro256PlusPlus,
    pub drives: BTreeMap<DriveId, Drive>,
    pub next_drive: DriveId,
    pub segments: SegmentTable,
    /// The segments that take stripes, or whose stripes are not all durable.
    pub tails: BTreeMap<u64, Tail>,
    pub catalog: Catalog,
    pub log: LogState,
    /// Unfinished uploads, oldest first.
    pub writers: BTreeMap<u64, Writer>,
    pub checkpoints: Checkpoints,
    pub cleaner: CleanerState,
    pub repair: RepairState,
    pub scrub: ScrubState,
    /// Chunk bytes that clients have committed.
    pub written_bytes: u64,
    pub events: BTreeMap<&'static str, u64>,
    /// No new request is taken.
    pub closing: bool,
    /// Once cancelled, queues break because their tasks end, which says nothing of their drives.
    stop: CancellationToken,

    /// Stripes that the current step has placed.
    pub sealed: Vec<SealedStripe>,
    /// The current step changed something that others may be waiting for.
    pub changed: bool,
    /// The pump's timer is running.
    pub ticking: bool,
}

/// An unfinished upload.
pub(super) struct Writer {
    pub lifetime: Lifetime,
    pub staging: Arc<Mutex<Staging>>,
    /// What has left its staging. These keep their segments from being cleaned or freed.
    pub extents: Vec<Extent>,
    /// The segment that it last wrote to.
    pub segment: Option<u64>,
    /// The capacity set aside for it.
    pub reserved_bytes: u64,
    pub waits_for_space: bool,
    pub failure: Option<Error>,
}

/// Why a step could not be taken.
pub(super) enum Blocked {
    /// Try again after a change: drives are coming back, or a checkpoint is listing zones.
    Soon,
    /// Try again once the cleaner has made room.
    Space,
    /// Try again once this entry is settled.
    Entry(Durable),
    Refused(Error),
}

impl From<Error> for Blocked {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

impl State {
    pub(super) fn new(
        shape: Arc<Shape>,
        allocator: Box<dyn Allocator>,
        stop: CancellationToken,
    ) -> Self {
        Self {
            allocator,
            rng: Xoshiro256PlusPlus::seed_from_u64(
                shape.settings.seed.unwrap_or_else(rand::random),
            ),
            drives: BTreeMap::new(),
            next_drive: 0,
            segments: SegmentTable::default(),
            tails: BTreeMap::new(),
            catalog: Catalog::default(),
            log: LogState::default(),
            writers: BTreeMap::new(),
            checkpoints: Checkpoints::default(),
            cleaner: CleanerState::default(),
            repair: RepairState::default(),
            scrub: ScrubState::default(),
            written_bytes: 0,
            events: BTreeMap::new(),
            closing: false,
            stop,
            sealed: Vec::new(),
            changed: false,
            ticking: false,
            shape,
        }
    }

    pub(super) fn count(&mut self, event: &'static str) {
        *self.events.entry(event).or_default() += 1;
    }

    /// Takes in what the drives have done.
    pub(super) fn progress(&mut self) {
        self.observe_drives();
        self.observe_tails();
        self.advance_watermark();
        self.settle_tails();
        self.offer_gathered_stripes(false);
    }

    /// Whether anything is left that only the passing of time moves on.
    pub(super) fn needs_ticks(&self) -> bool {
        !self.log.is_empty()
            || !self.writers.is_empty()
            || self.segments.has_limbo()
            || self.tails.values().any(|tail| !tail.accepting)
    }
}
