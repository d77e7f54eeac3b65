//! What the segment table holds. The other files of this folder each change one aspect of it.

use std::collections::{BTreeMap, BTreeSet};

use roaring::RoaringTreemap;

use super::codes::Codes;
use super::holes::Holes;
use super::layout::Segment;
use super::needs::Needs;
use super::open_segment::OpenSegment;
use super::retired::RetiredZones;
use crate::limits::SHARDS_MAX;
use crate::store::events::Events;
use crate::store::ids::{CheckpointNumber, SegmentId};

#[derive(Default)]
pub struct Segments {
    pub(super) events: Events,
    pub(super) by_id: BTreeMap<SegmentId, Segment>,
    /// The last id given out.
    pub(super) last_id: SegmentId,
    pub(super) checkpoint_segments: BTreeSet<SegmentId>,
    /// The segments that take stripes, or whose stripes or entries are not all durable.
    pub(super) open: BTreeMap<SegmentId, OpenSegment>,
    /// The segments whose records have changed since a checkpoint last took them.
    pub(super) changed: BTreeSet<SegmentId>,
    pub(super) retired: RetiredZones,
    pub(super) codes: Codes,

    pub(super) needs: Needs,
    pub(super) holes: Holes,
    /// Segments that no chunk refers to, and that `salvage` may still need.
    pub(super) leftovers: BTreeSet<SegmentId>,
    /// The newest segment that has joined the table without enough members to be decoded.
    pub(super) last_incomplete: Option<SegmentId>,
    /// The segments whose needs may be out of date.
    pub(super) unassessed: RoaringTreemap,
    /// The drives' domain generation when a sweep last ended.
    pub(super) swept_generation: u64,
    /// At index n, how many segments can lose n whole domains.
    pub(super) domain_margins: [u64; SHARDS_MAX],
    pub(super) unsaved: Option<UnsavedMargin>,
}

/// The least margins of what has been mended in memory only.
#[derive(Clone, Copy)]
pub(super) struct UnsavedMargin {
    pub margin: i8,
    pub domain_margin: u8,
    /// How many drives did not vote when the margins were taken.
    pub voteless_drives: usize,
    pub saved_by: CheckpointNumber,
}

impl Segments {
    pub fn new(events: Events) -> Self {
        Self {
            events,
            ..Self::default()
        }
    }

    pub fn holes(&self) -> &Holes {
        &self.holes
    }

    /// For the queues of segments to check. Holes themselves change only with their segment.
    pub fn holes_mut(&mut self) -> &mut Holes {
        &mut self.holes
    }

    pub fn needs(&self) -> &Needs {
        &self.needs
    }

    /// For repair's queue. Needs themselves change only when a segment is assessed.
    pub fn needs_mut(&mut self) -> &mut Needs {
        &mut self.needs
    }

    pub fn retired(&self) -> &RetiredZones {
        &self.retired
    }

    pub fn codes(&self) -> &Codes {
        &self.codes
    }

    /// Marks the segments before `first_current` as outdated, unless they have the pool's code.
    pub fn convert_before(&mut self, first_current: SegmentId) {
        self.codes.first_current = first_current;
    }
}
