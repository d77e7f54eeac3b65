//! A key's chunk, as the index and the journal together have it. The key must be pinned.

use super::state::Engine;
use crate::store::chunk::Chunk;
use crate::store::ids::EntryNumber;
use crate::store::journal::View;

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
                chunk: self.index.get(key),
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

    /// The key's newest entry, if readers do not see that entry yet.
    pub fn unseen(&self, key: &str) -> Option<EntryNumber> {
        let newest = self.journal.newest(key)?;
        (!newest.is_visible).then_some(newest.entry.number)
    }

    /// The chunk as readers see it. Its extents are not to be relied on.
    pub fn stat(&self, key: &str) -> Option<Chunk> {
        match self.journal.newest_in(key, View::Readers) {
            Some(entry) => entry.chunk().cloned(),
            None => self.index.get(key),
        }
    }

    /// The chunk in a view, with extents that can be read.
    pub fn resolve(&mut self, key: &str, view: View) -> Option<Chunk> {
        for id in self.journal.unsealed(key, view) {
            self.seal(id);
        }
        self.journal.resolve(key, view, self.index.get(key))
    }
}
