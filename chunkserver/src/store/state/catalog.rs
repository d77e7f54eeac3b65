//! The durable chunks, and the totals that follow from them.

use std::collections::BTreeSet;

use prost::Message;

use super::placement::entry_allowance_bytes;
use super::{Index, State};
use crate::format::{Change, Chunk, Entry};
use crate::store::extents::overlay;

/// Holds only what is durable, so a checkpoint can copy it at any moment and a failed write has
/// nothing to undo.
#[derive(Default)]
pub(in crate::store) struct Catalog {
    pub index: Index,
    pub lost: BTreeSet<String>,
    pub live_bytes: u64,
    /// What the chunks count against the capacity.
    pub used_bytes: u64,
}

/// The chunk that a commit, found in the log of `segment`, makes of `base`.
pub(super) fn committed(base: Option<Chunk>, commit: &Chunk, segment: u64) -> Chunk {
    let base = base
        .filter(|base| base.origin() == commit.origin())
        .unwrap_or_default();
    let mut chunk = Chunk {
        extents: base.extents,
        lost: base.lost,
        ..commit.clone()
    };
    for mut extent in commit.extents.iter().copied() {
        extent.set_note_segment(segment);
        overlay(&mut chunk.extents, extent);
    }
    chunk.set_note_segment(segment);
    chunk
}

impl State {
    /// Applies a durable entry from the log of `segment`.
    pub(in crate::store) fn apply(&mut self, entry: &Entry, segment: u64) {
        match &entry.change {
            Some(Change::Commit(commit)) => {
                let base = (entry.base != 0)
                    .then(|| self.catalog.index.get(&commit.key))
                    .flatten();
                self.set_chunk(&committed(base, commit, segment));
            }
            Some(Change::Delete(key)) => {
                if let Some(old) = self.catalog.index.remove(key) {
                    self.account(&old, false);
                }
            }
            Some(Change::Note(_)) | None => {}
        }
    }

    pub(in crate::store) fn set_chunk(&mut self, chunk: &Chunk) {
        if let Some(old) = self.catalog.index.insert(chunk) {
            self.account(&old, false);
        }
        self.account(chunk, true);
    }

    /// Records whether a chunk is beyond repair, unless the verdict is about another version.
    pub(in crate::store) fn set_lost(&mut self, judged: &Chunk, lost: bool) {
        let Some(current) = self.catalog.index.get(&judged.key) else {
            return;
        };
        let same = if lost {
            current.origin() == judged.origin()
        } else {
            current.version == judged.version
        };
        if same && current.lost != lost {
            if lost {
                tracing::error!(key = ?current.key, "a chunk is beyond repair");
                self.count("chunk_lost");
            }
            self.set_chunk(&Chunk { lost, ..current });
            self.want_checkpoint();
        }
    }

    fn account(&mut self, chunk: &Chunk, add: bool) {
        let change = |total: &mut u64, amount: u64| {
            *total = if add {
                *total + amount
            } else {
                *total - amount
            }
        };
        let charge = self.charge_of(chunk);
        change(&mut self.catalog.used_bytes, charge);
        change(&mut self.catalog.live_bytes, chunk.length);
        // Cleaning any of its segments writes the chunk's record again.
        let record_bytes = chunk.encoded_len();
        for (id, bytes, extents) in chunk.segments() {
            let record_bytes = (record_bytes + entry_allowance_bytes(extents)) as u64;
            if let Some(segment) = self.segments.get_mut(id) {
                change(&mut segment.live_bytes, bytes + record_bytes);
                change(&mut segment.lost_chunks, chunk.lost.into());
            }
        }
        if chunk.lost && add {
            self.catalog.lost.insert(chunk.key.clone());
        } else if chunk.lost {
            self.catalog.lost.remove(&chunk.key);
        }
    }
}
