//! What can still be read of an index that has lost pages. It keeps deleted chunks from coming back.

use std::sync::Arc;

use crate::store::chunk::Entry;
use crate::store::engine::Engine;
use crate::store::ids::{EntryNumber, SegmentId};
use crate::store::index::{ChunkIndex, Runs};
use crate::store::pages::find;
use crate::store::shared::Shared;

pub struct Remnant {
    index: ChunkIndex,
    /// They can be read after the segment table has been emptied.
    runs: Runs,
    /// The index has seen all entries up to this one.
    checkpointed: EntryNumber,
}

impl Remnant {
    /// Takes the index out of the engine.
    pub fn take(engine: &mut Engine, checkpointed: EntryNumber) -> Self {
        let index = engine.take_index();
        let layout_of = |id| Some(engine.segments().get(id)?.layout().clone());
        Self {
            runs: index.runs().detached(layout_of),
            index,
            checkpointed,
        }
    }

    /// Whether the key of these entries is sure to have been deleted after all of them.
    pub async fn shows_deleted(
        &self,
        shared: &Arc<Shared>,
        entries: &[(Entry, SegmentId)],
    ) -> bool {
        let is_seen = |(entry, _): &(Entry, SegmentId)| {
            let version = entry.chunk().map_or(entry.number, |chunk| chunk.version);
            entry.number.max(version) <= self.checkpointed
        };
        let Some((first, _)) = entries.first().filter(|_| entries.iter().all(is_seen)) else {
            return false;
        };
        let key = first.key().as_bytes();
        match self.index.recent(key) {
            Some(record) => !record.has_chunk(),
            None => matches!(find(shared, &self.runs, key).await, Ok(None)),
        }
    }
}
