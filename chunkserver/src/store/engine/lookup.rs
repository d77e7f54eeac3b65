//! A key's chunk, as the catalog and the journal together have it.

use super::state::Engine;
use crate::ListOptions;
use crate::store::chunk::Chunk;
use crate::store::ids::EntryNumber;

/// A key's newest state, durable or not.
pub struct Latest {
    /// Its extents are not to be relied on.
    pub chunk: Option<Chunk>,
    /// The entry that made this state, if readers do not see that entry yet.
    pub unseen: Option<EntryNumber>,
    /// How many entries of the key are pending.
    pub pending: usize,
}

impl Engine {
    pub fn latest(&self, key: &str) -> Latest {
        match self.journal.newest(key) {
            None => Latest {
                chunk: self.catalog.get(key),
                unseen: None,
                pending: 0,
            },
            Some(newest) => Latest {
                chunk: newest.entry.chunk().cloned(),
                unseen: (!newest.is_visible).then_some(newest.entry.number),
                pending: newest.pending,
            },
        }
    }

    /// The chunk as readers see it. Its extents are not to be relied on.
    pub fn stat(&self, key: &str) -> Option<Chunk> {
        match self.journal.newest_visible(key) {
            Some(entry) => entry.chunk().cloned(),
            None => self.catalog.get(key),
        }
    }

    /// The chunk as readers see it, with extents that can be read.
    pub fn resolve(&mut self, key: &str) -> Option<Chunk> {
        for id in self.journal.unsealed_visible(key) {
            self.seal(id);
        }
        self.journal.resolve(key, self.catalog.get(key))
    }

    /// One more chunk than a page holds, if there are that many.
    pub fn list(&self, options: &ListOptions) -> Vec<Chunk> {
        let after = options
            .start_after
            .as_deref()
            .filter(|&after| after >= options.prefix.as_str());
        let (from, count) = (after.unwrap_or(&options.prefix), options.limit + 1);
        let matches = |key: &str| key.starts_with(&options.prefix);
        let is_new = |key: &str| Some(key) != after;
        if options.lost_only {
            let lost = self
                .catalog
                .lost_keys_from(from)
                .take_while(|key| matches(key));
            return lost
                .filter(|key| is_new(key))
                .filter_map(|key| self.catalog.get(key))
                .take(count)
                .collect();
        }
        let durable = self
            .catalog
            .chunks_from(from)
            .take_while(|chunk| matches(&chunk.key));
        let durable = durable.filter(|chunk| {
            is_new(&chunk.key) && self.journal.newest_visible(&chunk.key).is_none()
        });
        let pending = self.journal.keys_from(from).take_while(|key| matches(key));
        let buffered = pending
            .filter(|key| is_new(key))
            .filter_map(|key| self.journal.newest_visible(key)?.chunk().cloned());
        let mut chunks: Vec<Chunk> = durable.take(count).chain(buffered.take(count)).collect();
        chunks.sort_by(|a, b| a.key.cmp(&b.key));
        chunks.truncate(count);
        chunks
    }
}
