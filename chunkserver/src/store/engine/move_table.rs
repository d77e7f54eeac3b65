//! The cleaner's work in flight: the segments that it is emptying, and the copies that it has made.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use tokio::time::Instant;

use crate::store::chunk::{Change, Chunk, Entry, Extent, extend};
use crate::store::ids::{CheckpointNumber, MoveId, SegmentId, SegmentOffset};
use crate::store::index::KeyPin;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VictimStage {
    /// Its lane has not begun to write its copies.
    Queued,
    Copying,
    /// Its lane waits for a segment to write to.
    Blocked,
    /// All its copies are placed, and it will be free without taking more space.
    Copied,
}

/// A segment that is being emptied.
pub struct Victim {
    pub lane: usize,
    pub stage: VictimStage,
    pub(super) zones: u64,
    /// Its live bytes when it was chosen, and how many of them have been copied.
    pub(super) live_bytes: u64,
    pub(super) copied_bytes: u64,
}

/// A restatement of a chunk, whose extents say where its copied bytes lie.
pub(super) struct Note {
    pub chunk: Chunk,
    /// The ranges of the chunk that were copied. Its other extents are only stated again.
    pub copied: Vec<Range<u64>>,
    /// The segment whose log holds the note, once its stripe is sealed.
    pub segment: Option<SegmentId>,
    /// Follows the chunk until the note is applied.
    pub pin: KeyPin,
}

/// Copies that take effect together or not at all.
pub(super) struct Move {
    /// The segment that they empty. There is none if they defragment a chunk.
    pub victim: Option<SegmentId>,
    /// The segments that it has written to, and how far each must be durable for its sealed notes.
    pub outputs: BTreeMap<SegmentId, u64>,
    pub notes: VecDeque<Note>,
    /// A stripe of one of those segments fell.
    pub failed: bool,
}

#[derive(Default)]
pub struct Moves {
    pub(super) victims: BTreeMap<SegmentId, Victim>,
    pub(super) by_id: BTreeMap<MoveId, Move>,
    pub(super) last_id: MoveId,
    /// For each checkpoint that is not durable, where the copies start that it is the first to record.
    unrecorded: BTreeMap<CheckpointNumber, BTreeMap<SegmentId, u64>>,
    /// Chunk bytes that the cleaner has copied.
    pub(super) cleaned_bytes: u64,
    /// The space that copying has gained since writers were last given an allowance.
    pub(super) gained_bytes: u64,
    /// What paced writers may still write, and when they were last given more.
    pub(super) allowance_bytes: i64,
    pub(super) allowed_at: Option<Instant>,
}

impl Moves {
    pub fn victims(&self) -> impl ExactSizeIterator<Item = &Victim> {
        self.victims.values()
    }

    /// The victims that have bytes left to copy.
    pub fn unread_victims(&self) -> impl Iterator<Item = SegmentId> {
        let unread = self
            .victims
            .iter()
            .filter(|(_, victim)| victim.stage != VictimStage::Copied);
        unread.map(|(&id, _)| id)
    }

    pub fn has_victims(&self) -> bool {
        !self.victims.is_empty()
    }

    pub fn has_failed(&self, id: MoveId) -> bool {
        self.by_id[&id].failed
    }

    /// The victims, and the segments that their copies go to.
    pub(super) fn segments(&self) -> impl Iterator<Item = SegmentId> {
        let outputs = self.by_id.values().flat_map(|moving| moving.outputs.keys());
        self.victims.keys().chain(outputs).copied()
    }

    pub(super) fn get_mut(&mut self, id: MoveId) -> &mut Move {
        self.by_id.get_mut(&id).expect("a move that has not ended")
    }

    pub(super) fn add_output(&mut self, id: MoveId, segment: SegmentId) {
        self.get_mut(id).outputs.entry(segment).or_default();
    }

    /// Completes a note whose stripe has been sealed. The stripe ends at `end` and holds
    /// `last_extents`. Returns the entry to write.
    pub(super) fn seal_note(
        &mut self,
        id: MoveId,
        index: usize,
        last_extents: &[Extent],
        end: SegmentOffset,
        k: usize,
    ) -> Entry {
        let Move { outputs, notes, .. } = self.get_mut(id);
        let note = &mut notes[index];
        note.segment = Some(end.segment);
        last_extents
            .iter()
            .for_each(|&extent| extend(&mut note.chunk.extents, extent, k));
        for need in note
            .chunk
            .extents
            .iter()
            .map(|extent| extent.zone_end(k))
            .chain([end])
        {
            outputs
                .entry(need.segment)
                .and_modify(|offset| *offset = need.offset.max(*offset));
        }
        Entry::new(Change::Note(note.chunk.clone()))
    }

    pub(super) fn note_unrecorded(
        &mut self,
        copy: &Extent,
        k: usize,
        checkpoint: CheckpointNumber,
    ) {
        let starts = self.unrecorded.entry(checkpoint).or_default();
        let start = starts.entry(copy.segment).or_insert(u64::MAX);
        *start = copy.zone_range(k).start.min(*start);
    }

    pub(super) fn note_recorded(&mut self, durable: CheckpointNumber) {
        self.unrecorded.retain(|&number, _| number > durable);
    }

    /// The checkpoint that has to be durable before recovery is sure to find an extent's bytes.
    pub(super) fn recorded_by(&self, extent: &Extent, k: usize) -> Option<CheckpointNumber> {
        self.unrecorded.iter().rev().find_map(|(&number, starts)| {
            (*starts.get(&extent.segment)? < extent.zone_range(k).end).then_some(number)
        })
    }

    pub(super) fn fail_writers_of(&mut self, segment: SegmentId) {
        for moving in self.by_id.values_mut() {
            moving.failed |= moving.outputs.contains_key(&segment);
        }
    }
}
