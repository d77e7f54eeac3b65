//! The steps by which the cleaner moves chunks out of a segment.
//!
//! The index learns of a copy only when it is durable, and the drives only through a
//! checkpoint. So a crash part-way leaves the old copy in use, and the new one as dead space.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;

use prost::Message;

use super::move_table::{Move, Note, Victim, VictimStage};
use super::reports::RescueActivity;
use super::state::Engine;
use super::write_run::{Blocked, WriteRun};
use crate::store::chunk::{Change, Chunk, Entry, overlay};
use crate::store::ids::{MoveId, SegmentId};
use crate::store::index::KeyPin;
use crate::store::segments::Logged;

/// One step points chunks with about this many extents in all at their copies.
const APPLIED_EXTENTS_MAX: usize = 256;

impl Engine {
    /// Holds a segment for a lane to empty.
    pub fn add_victim(&mut self, id: SegmentId, lane: usize) {
        let live_bytes = self.index.live_bytes_in(id).max(1);
        let segment = self.segments.get(id).expect("the caller found it");
        let victim = Victim {
            lane,
            zones: segment.layout().members.len() as u64,
            stage: VictimStage::Queued,
            live_bytes,
            copied_bytes: 0,
        };
        assert!(
            self.moves.victims.insert(id, victim).is_none(),
            "{id:?} is cleaned twice at once"
        );
        if self.moves.victims().any(|other| other.lane != lane) {
            self.events.count("cleaned_in_parallel");
        }
    }

    pub fn set_victim_stage(&mut self, id: SegmentId, stage: VictimStage) {
        self.moves
            .victims
            .entry(id)
            .and_modify(|victim| victim.stage = stage);
    }

    pub fn remove_victim(&mut self, id: SegmentId) {
        self.moves.victims.remove(&id);
    }

    /// Notes that `bytes` of a victim have been copied, which gains a share of its dead space.
    pub fn note_copied(&mut self, id: SegmentId, bytes: u64) {
        let zone_bytes = self.capacity().new_zone_bytes();
        let victim = self.moves.victims.get_mut(&id).expect("a victim");
        let bytes = bytes.min(victim.live_bytes - victim.copied_bytes);
        victim.copied_bytes += bytes;
        let dead_bytes = (zone_bytes * victim.zones).saturating_sub(victim.live_bytes);
        self.moves.gained_bytes +=
            (bytes as f64 / victim.live_bytes as f64 * dead_bytes as f64) as u64;
    }

    pub fn begin_move(&mut self, victim: Option<SegmentId>) -> MoveId {
        self.moves.last_id.0 += 1;
        let moving = Move {
            victim,
            outputs: BTreeMap::new(),
            notes: VecDeque::new(),
            failed: false,
        };
        self.moves.by_id.insert(self.moves.last_id, moving);
        self.moves.last_id
    }

    /// Places the rest of a move's run, and a note that restates `chunk` with the run's extents.
    /// `copied` are the ranges of the chunk that the run holds.
    pub fn place_note(
        &mut self,
        run: &mut WriteRun,
        chunk: &Chunk,
        pin: &KeyPin,
        copied: &[Range<u64>],
    ) -> Result<(), Blocked> {
        let moving = run.part_of.expect("the run of a move");
        let mut chunk = chunk.without_extents();
        let bare_bytes = Entry::new(Change::Note(chunk.clone()))
            .to_record()
            .encoded_len();
        let logged = Logged::Note(moving, self.moves.get_mut(moving).notes.len());
        let (id, _) = self.place_with_entries(run, logged, bare_bytes, 1)?;
        chunk.extents = std::mem::take(&mut run.extents);
        let note = Note {
            pin: pin.clone(),
            chunk,
            copied: copied.into(),
            segment: None,
        };
        self.moves.get_mut(moving).notes.push_back(note);
        self.seal_if_full(run, id);
        Ok(())
    }

    /// Seals the stripes that hold a move's last notes, and asks for its copies to be flushed.
    pub fn flush_move(&mut self, id: MoveId) {
        let is_own = |logged| matches!(logged, Logged::Note(moving, _) if moving == id);
        for segment in self
            .segments
            .open_where(|open| !open.lane().is_log() && open.logged().any(is_own))
        {
            self.seal(segment);
        }
        for (segment, &offset) in &self.moves.by_id[&id].outputs {
            self.segments.want_flushed(segment.at(offset));
        }
    }

    /// Whether the copies of a move that has been flushed are durable.
    pub fn move_is_durable(&self, id: MoveId) -> bool {
        let mut outputs = self.moves.by_id[&id].outputs.iter();
        outputs.all(|(segment, &offset)| self.segments.is_flushed(segment.at(offset)))
    }

    /// Points the next few chunks of a durable move at their copies. Returns true after the last.
    pub fn apply_move(&mut self, id: MoveId) -> bool {
        let victim = self.moves.get_mut(id).victim;
        if let Some(victim) = victim.filter(|&id| !self.segments.holes().of(id).is_empty()) {
            self.segments
                .keep_margin_until(&self.drives, victim, self.checkpoints.upcoming());
        }
        let mut extents = 0;
        while extents < APPLIED_EXTENTS_MAX {
            let Some(note) = self.moves.get_mut(id).notes.pop_front() else {
                return true;
            };
            extents += 1 + self.apply_note(victim, &note);
        }
        self.checkpoint_if_due();
        false
    }

    /// Returns how many extents the chunk has.
    fn apply_note(&mut self, victim: Option<SegmentId>, note: &Note) -> usize {
        let segment = note.segment.expect("a flushed move's notes are sealed");
        self.moves.cleaned_bytes += note
            .copied
            .iter()
            .map(|range| range.end - range.start)
            .sum::<u64>();
        let current = note.pin.chunk();
        let Some(mut chunk) = current.filter(|chunk| chunk.origin() == note.chunk.origin()) else {
            self.events.count("move_outdated");
            return 0;
        };
        if chunk.version == note.chunk.version {
            chunk.noted_in = Some(segment);
        }
        for extent in chunk
            .extents
            .iter_mut()
            .filter(|extent| Some(extent.note_segment()) == victim)
        {
            extent.set_note_segment(segment);
        }
        for range in &note.copied {
            for mut extent in note
                .chunk
                .extents
                .iter()
                .filter_map(|extent| extent.clip(range))
            {
                extent.set_note_segment(segment);
                self.moves.note_unrecorded(
                    &extent,
                    self.config.first_k,
                    self.checkpoints.upcoming(),
                );
                overlay(&mut chunk.extents, extent);
            }
        }
        self.index.insert(&chunk);
        chunk.extents.len()
    }

    /// Forgets a move that has been flushed. Returns the segments that it wrote to, and the notes
    /// that were not applied, for the caller to free outside the lock.
    pub fn end_move(&mut self, id: MoveId) -> (Vec<SegmentId>, impl Sized + use<>) {
        let moving = self.moves.by_id.remove(&id).expect("a move ends once");
        (moving.outputs.into_keys().collect(), moving.notes)
    }

    /// Notes that the defragmenter has been through the index's present version of a chunk.
    pub fn note_defragmented(&mut self, chunk: Chunk) {
        self.index.insert(&Chunk {
            fragmented: false,
            ..chunk
        });
        self.events.count("chunk_defragmented");
        self.checkpoint_if_due();
    }

    /// Whether the cleaner could write and free anything now.
    pub fn can_clean(&self) -> bool {
        !self.closing && self.drives.can_write_root()
    }

    pub fn can_copy(&self) -> bool {
        self.can_clean() && self.drives.eligible().len() >= self.config.min_write_shards()
    }

    /// Whether a chunk that can still be read has bytes in a hole of the segment.
    pub fn is_exposed_in(&self, chunk: &Chunk, segment: SegmentId) -> bool {
        let mut extents = chunk
            .extents
            .iter()
            .filter(|extent| extent.segment == segment);
        !chunk.lost
            && extents.any(|extent| self.segments.holes().touches(extent, self.config.first_k))
    }

    /// The next segment from `first` on, wrapping around, whose exposed chunks can be copied now.
    /// A rescue frees nothing, so it waits for room as a put does.
    pub fn segment_to_rescue(&self, first: SegmentId) -> Option<SegmentId> {
        let holes = self.segments.holes();
        let is_ready = !holes.is_empty() && self.reports.rescue == RescueActivity::Ready;
        if !is_ready || !self.can_copy() || !self.space().has_room_for_clients() {
            return None;
        }
        let held = self.held_segments();
        holes
            .segments_around(first)
            .filter(|&id| !self.index.holds_pages(id))
            .find(|id| !held.contains(id) && !holes.suspects().contains(id))
    }
}
