//! The pending entries of each key, and how those that readers see change the pool's totals.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Bound::{Included, Unbounded};

use crate::store::chunk::Entry;
use crate::store::ids::EntryNumber;

/// Which pending entries count.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum View {
    /// Those of a key up to its last buffered one.
    Readers,
    /// All of them.
    Writers,
}

/// What the pending entries that readers see add to the index's totals.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Growth {
    pub chunks: i64,
    pub bytes: i64,
}

#[derive(Clone, Copy)]
struct KeyEntry {
    number: EntryNumber,
    buffered: bool,
    /// The length of the chunk that the entry leaves, or `None` after a delete.
    length: Option<u64>,
}

#[derive(Default)]
struct Key {
    entries: VecDeque<KeyEntry>,
    /// How many of the entries readers see: all up to the last buffered one.
    visible: usize,
    /// The length of the key's chunk in the index. It is up to date while `visible` is not 0.
    durable_length: Option<u64>,
}

impl Key {
    fn growth(&self) -> Growth {
        let Some(last) = self.visible.checked_sub(1) else {
            return Growth::default();
        };
        let old = self.durable_length;
        let new = self.entries[last].length;
        Growth {
            chunks: i64::from(new.is_some()) - i64::from(old.is_some()),
            bytes: new.unwrap_or(0) as i64 - old.unwrap_or(0) as i64,
        }
    }
}

#[derive(Default)]
pub struct Keys {
    keys: BTreeMap<String, Key>,
    growth: Growth,
}

impl Keys {
    pub fn growth(&self) -> Growth {
        self.growth
    }

    /// The numbers of a key's pending entries, oldest first.
    pub fn pending(
        &self,
        key: &str,
    ) -> impl DoubleEndedIterator<Item = EntryNumber> + ExactSizeIterator {
        let entries = self.keys.get(key).map(|key| key.entries.iter());
        entries.unwrap_or_default().map(|entry| entry.number)
    }

    /// The numbers of a key's pending entries that readers see, oldest first.
    pub fn visible(&self, key: &str) -> impl DoubleEndedIterator<Item = EntryNumber> {
        self.seen_by(key, View::Readers)
    }

    pub fn seen_by(&self, key: &str, view: View) -> impl DoubleEndedIterator<Item = EntryNumber> {
        self.pending(key).take(match view {
            View::Readers => self.keys.get(key).map_or(0, |key| key.visible),
            View::Writers => usize::MAX,
        })
    }

    /// The keys from `first` on that have pending entries.
    pub fn from<'a>(&'a self, first: &str) -> impl Iterator<Item = &'a str> + use<'a> {
        let keys = self.keys.range::<str, _>((Included(first), Unbounded));
        keys.map(|(key, _)| key.as_str())
    }

    pub fn push(
        &mut self,
        entry: &Entry,
        buffered: bool,
        durable_length: impl FnOnce() -> Option<u64>,
    ) {
        self.keys.entry(entry.key().into()).or_default();
        self.edit(entry.key(), |key| {
            let length = entry.chunk().map(|chunk| chunk.length);
            key.entries.push_back(KeyEntry {
                number: entry.number,
                buffered,
                length,
            });
            if buffered && std::mem::replace(&mut key.visible, key.entries.len()) == 0 {
                key.durable_length = durable_length();
            }
        });
    }

    /// Removes a key's oldest entry, which the index takes over.
    pub fn pop_durable(&mut self, key: &str) {
        self.edit(key, |key| {
            key.durable_length = key.entries.pop_front().and_then(|entry| entry.length);
            key.visible = key.visible.saturating_sub(1);
        });
    }

    /// Removes a key's newest entry, which will never take effect.
    pub fn pop_void(&mut self, key: &str) {
        self.edit(key, |key| {
            if key.entries.pop_back().is_some_and(|entry| entry.buffered) {
                let last = key.entries.iter().rposition(|entry| entry.buffered);
                key.visible = last.map_or(0, |last| last + 1);
            }
        });
    }

    fn edit(&mut self, name: &str, edit: impl FnOnce(&mut Key)) {
        let key = self.keys.get_mut(name).expect("a key with pending entries");
        let before = key.growth();
        edit(key);
        let after = key.growth();
        self.growth.chunks += after.chunks - before.chunks;
        self.growth.bytes += after.bytes - before.bytes;
        if key.entries.is_empty() {
            self.keys.remove(name);
        }
    }
}
