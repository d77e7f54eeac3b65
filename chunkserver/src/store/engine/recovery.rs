//! The steps that only opening a pool takes.

use super::state::Engine;
use crate::format::DriveRecord;
use crate::store::catalog::Catalog;
use crate::store::chunk::{Chunk, Entry};
use crate::store::ids::{EntryNumber, SegmentId};
use crate::store::journal::{Journal, LostRanges};
use crate::store::pool::Segment;

impl Engine {
    /// Takes a catalog that was loaded for the pool's present segments.
    pub fn adopt_catalog(&mut self, catalog: Catalog) {
        self.catalog = catalog;
    }

    /// Empties the segment table and the catalog, to build them again from the stripes.
    pub fn forget_all(&mut self) {
        self.pool.forget_segments();
        self.catalog = Catalog::new(self.catalog.charges());
    }

    /// Adds a segment that was found by its headers.
    pub fn add_found_segment(&mut self, segment: Segment) {
        self.catalog.add_segment(segment.id());
        self.pool.add_segment(segment);
    }

    /// Adds a chunk that was pieced together from the logs.
    pub fn add_found_chunk(&mut self, chunk: &Chunk) {
        self.catalog.insert(chunk);
    }

    /// Removes chunks and adds others, without entries. The next checkpoint records that.
    pub fn adopt_repairs(&mut self, made: &[Chunk], removed: &[String]) {
        removed.iter().for_each(|key| self.catalog.remove(key));
        made.iter().for_each(|chunk| self.catalog.insert(chunk));
    }

    /// Applies an entry from the log of `segment`.
    pub fn replay(&mut self, entry: &Entry, segment: SegmentId) {
        self.catalog.apply(entry, segment);
        self.events.count("entry_replayed");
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
        self.pool.begin_epoch(start);
        self.pool.keep_leftovers(self.catalog.unreferenced());
        self.checkpoints.drive_table = drive_table;
    }
}
