//! When a new entry may refer to bytes that are stored already.

use std::collections::BTreeSet;

use super::state::Engine;
use super::write_run::{Blocked, WriteRun};
use crate::store::chunk::Extent;

impl Engine {
    /// Blocks an edit that would share `extents`, for one of three reasons:
    ///
    /// - The cleaner is emptying their segment, and has listed its chunks without the new one.
    /// - The chunks of their segment are being read, to find which are lost or exposed.
    /// - They are copies that no checkpoint has recorded, so replay would not find them.
    ///
    /// The run holds the other segments meanwhile, or the cleaner could take them in turn for ever.
    pub fn check_can_share<'a>(
        &mut self,
        run: &mut WriteRun,
        extents: impl Iterator<Item = &'a Extent>,
    ) -> Result<(), Blocked> {
        let mut segments = BTreeSet::new();
        let mut unsaved = None;
        for extent in extents {
            segments.insert(extent.segment);
            unsaved = unsaved.max(self.moves.recorded_by(extent, self.config.first_k));
        }
        let count = segments.len();
        segments.retain(|id| {
            !self.moves.victims.contains_key(id) && !self.segments.holes().suspects().contains(id)
        });
        if unsaved.is_none() && segments.len() == count {
            return Ok(());
        } else if unsaved.is_some_and(|number| number > self.checkpoints.started) {
            self.hurry_checkpoint();
        }
        self.events
            .count(unsaved.map_or("edit_awaited_upkeep", |_| "edit_awaited_checkpoint"));
        run.awaited = segments.into_iter().collect();
        Err(Blocked::Soon)
    }
}
