//! What the pool holds. The other files of this folder each change one aspect of it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use roaring::RoaringTreemap;
use zone_alloc::{Allocator, Buffer};

use super::choosing::BusyShare;
use super::departures::Departure;
use super::drives::Drives;
use super::given_up::GivenUp;
use super::holes::Holes;
use super::layout::Segment;
use super::listing::Listing;
use super::needs::Needs;
use super::open_segment::OpenSegment;
use super::retired::RetiredZones;
use crate::DriveId;
use crate::limits::SHARDS_MAX;
use crate::store::config::PoolConfig;
use crate::store::events::Events;
use crate::store::ids::{CheckpointNumber, SegmentId};

pub struct Pool {
    pub(super) config: Arc<PoolConfig>,
    pub(super) events: Events,
    pub(super) allocator: Box<dyn Allocator>,
    pub(super) rng: Xoshiro256PlusPlus,
    pub(super) drives: Drives,
    pub(super) departures: Vec<Departure>,
    pub(super) busy_share: BusyShare,

    pub(super) segments: BTreeMap<SegmentId, Segment>,
    /// The last id given out.
    pub(super) last_id: SegmentId,
    pub(super) checkpoint_segments: BTreeSet<SegmentId>,
    /// The segments that take stripes, or whose stripes or entries are not all durable.
    pub(super) open: BTreeMap<SegmentId, OpenSegment>,
    /// The segments whose records have changed since a checkpoint last took them.
    pub(super) changed: BTreeSet<SegmentId>,
    pub(super) retired: RetiredZones,

    pub(super) needs: Needs,
    pub(super) holes: Holes,
    pub(super) given_up: GivenUp,
    /// The drives that have changed state, and whose segments are not yet in `unassessed`.
    pub(super) unswept: BTreeSet<DriveId>,
    /// The segments whose needs may be out of date.
    pub(super) unassessed: RoaringTreemap,
    /// The sweep has yet to take in a change of the labels or the domain limit.
    pub(super) is_relabelling: bool,
    /// At index n, how many segments can lose n whole domains.
    pub(super) domain_margins: [u64; SHARDS_MAX],
    /// How many data shards the segments that hold chunks have fewer than k, in all.
    pub(super) narrowing: u64,
    pub(super) unsaved: Option<UnsavedMargin>,

    /// Of the last durable checkpoint, and of the one that is being written.
    pub(super) listing: Option<Listing>,
    pub(super) proposed_listing: Option<Listing>,
}

/// The least margins of what has been mended in memory only.
#[derive(Clone, Copy)]
pub(super) struct UnsavedMargin {
    pub margin: i8,
    pub domain_margin: u8,
    /// How many drives were away when the margins were taken.
    pub absent_drives: usize,
    pub saved_by: CheckpointNumber,
}

impl Pool {
    pub fn new(
        config: Arc<PoolConfig>,
        events: Events,
        allocator: Box<dyn Allocator>,
        drives: Drives,
    ) -> Self {
        let seed = config.settings.seed.unwrap_or_else(rand::random);
        Self {
            config,
            events,
            allocator,
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
            drives,
            departures: Vec::new(),
            busy_share: BusyShare::new(),
            segments: BTreeMap::new(),
            last_id: SegmentId::default(),
            checkpoint_segments: BTreeSet::new(),
            open: BTreeMap::new(),
            changed: BTreeSet::new(),
            retired: RetiredZones::default(),
            needs: Needs::default(),
            holes: Holes::default(),
            given_up: GivenUp::default(),
            unswept: BTreeSet::new(),
            unassessed: RoaringTreemap::new(),
            is_relabelling: false,
            domain_margins: Default::default(),
            narrowing: 0,
            unsaved: None,
            listing: None,
            proposed_listing: None,
        }
    }

    /// Numbers new segments after `start`. A seeded store gets other nonces in each epoch.
    pub fn begin_epoch(&mut self, start: u64) {
        self.last_id = SegmentId(start);
        self.rng = Xoshiro256PlusPlus::seed_from_u64(self.rng.random::<u64>() ^ start);
    }

    pub fn config(&self) -> &Arc<PoolConfig> {
        &self.config
    }

    pub fn drives(&self) -> &Drives {
        &self.drives
    }

    pub fn holes(&self) -> &Holes {
        &self.holes
    }

    pub fn needs(&self) -> &Needs {
        &self.needs
    }

    pub fn retired(&self) -> &RetiredZones {
        &self.retired
    }

    pub fn allocator_name(&self) -> &str {
        self.allocator.name()
    }

    /// Asks the allocator whether to write buffered bytes now.
    pub fn should_write(&mut self, buffer: &Buffer) -> bool {
        self.allocator.write_now(buffer)
    }
}
