//! The steps that only opening a pool takes.

use super::state::Engine;
use crate::DriveId;
use crate::format::DriveRecord;
use crate::store::chunk::{Chunk, Entry};
use crate::store::ids::{EntryNumber, SegmentId};
use crate::store::index::ChunkIndex;
use crate::store::journal::{Journal, LostRanges};
use crate::store::segments::Segment;

impl Engine {
    /// Adds a segment that a root names as a part of its checkpoint.
    pub fn add_checkpoint_segment(&mut self, segment: Segment) {
        self.segments
            .add_checkpoint_segment(&mut self.drives, segment);
    }

    /// Adds a segment just as the checkpoint records it.
    pub fn add_recorded_segment(&mut self, segment: Segment) {
        self.segments
            .add_recorded_segment(&mut self.drives, segment);
    }

    /// Adds a log segment that was opened after the checkpoint. The index is loaded afterwards.
    pub fn add_unrecorded_segment(&mut self, segment: Segment) {
        self.segments.add(&mut self.drives, segment);
    }

    /// Takes in how far each member of a scanned log segment is `valid`.
    pub fn adopt_scan(&mut self, id: SegmentId, valid: &[u64]) {
        let length = self.segments.get(id).expect("it was scanned").length();
        if valid.iter().any(|&valid| valid < length) {
            self.events.count("recovery_found_short_member");
        }
        // The next checkpoint must say that the segment needs no more scanning.
        self.segments.record_again(id);
        for (member, &valid) in valid.iter().enumerate() {
            if valid < length {
                self.segments.end_member(&self.drives, id, member, valid);
            }
        }
    }

    /// Marks all members of the stale drives as damaged at once, for a recovery that has no quorum
    /// without them. Returns those drives.
    pub fn let_stale_drives_vote(&mut self) -> Vec<DriveId> {
        let stale = self.drives.trust_stale_drives();
        for drive in stale.iter().filter_map(|&id| self.drives.get(id)) {
            for id in drive.members().segments_from(SegmentId::default()) {
                let holders = self
                    .segments
                    .get(id)
                    .expect("a member's segment")
                    .layout()
                    .drives();
                let member = holders.iter().position(|&id| id == Some(drive.id()));
                self.segments.end_member(
                    &self.drives,
                    id,
                    member.expect("a member on the drive"),
                    0,
                );
            }
        }
        stale
    }

    /// Takes an index that was loaded for the present segments.
    pub fn adopt_index(&mut self, index: ChunkIndex) {
        self.index = index;
        self.note_run_codes();
    }

    /// Leaves an empty index in its place.
    pub fn take_index(&mut self) -> ChunkIndex {
        let empty = ChunkIndex::new(self.index.charges());
        std::mem::replace(&mut self.index, empty)
    }

    /// Empties the segment table and the index, to build them again from the stripes.
    pub fn forget_all(&mut self) {
        self.segments.forget_all(&mut self.drives);
        self.take_index();
    }

    /// Adds a whole segment that the table lacks, such as one that was found by its headers.
    pub fn add_found_segment(&mut self, segment: Segment) {
        self.index
            .add_segment(segment.id(), segment.layout().members.len());
        self.segments.add(&mut self.drives, segment);
    }

    /// Adds a chunk that was pieced together from the logs. The index must not have its key.
    pub fn add_found_chunk(&mut self, chunk: &Chunk) {
        let pin = self.index.pin(&chunk.key);
        pin.fill(None);
        self.index.insert(chunk);
    }

    /// Removes chunks and adds others, without entries. The next checkpoint records that.
    /// Their keys must be pinned.
    pub fn adopt_repairs(&mut self, made: &[Chunk], removed: &[String]) {
        removed.iter().for_each(|key| self.index.remove(key));
        made.iter().for_each(|chunk| self.index.insert(chunk));
    }

    /// Applies an entry from the log of `segment`. Its key must be pinned.
    pub fn replay(&mut self, entry: &Entry, segment: SegmentId) {
        self.index.apply(entry, segment);
        self.events.count("entry_replayed");
    }

    /// Drops the changes that wait for a checkpoint. A tool for a stopped pool writes none, or a whole base.
    pub fn forget_index_changes(&mut self) {
        self.index.take_changes();
    }

    /// Ends the recovered epoch after the entry `replayed`, and numbers what follows from `start`.
    pub fn begin_epoch(
        &mut self,
        replayed: EntryNumber,
        lost: LostRanges,
        start: u64,
        drive_table: Vec<DriveRecord>,
    ) {
        self.journal = Journal::after(replayed, lost, EntryNumber(start));
        self.segments.begin_epoch(start);
        self.placer.begin_epoch(start);
        self.segments
            .keep_leftovers(&self.drives, self.index.unreferenced());
        self.checkpoints.drive_table = drive_table;
        self.note_conversion();
    }
}
