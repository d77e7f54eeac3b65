//! The blocks of the runs that were read last. It has a lock of its own.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Weak};

use lru::LruCache;
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::Result;
use crate::format::Block;
use crate::store::ids::SegmentId;

/// Directories may take all but one part in this many of the cache.
const PAGE_PARTS: u64 = 8;
/// What a block takes in the cache, besides its own memory.
const OVERHEAD_BYTES: u64 = 96;

/// A block's segment, and its offset in the part.
type Key = (SegmentId, u64);

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum BlockKind {
    Page,
    /// It lists pages or other directories. Every lookup needs it, so it is kept longer.
    Directory,
}

pub struct Cache {
    capacity_bytes: u64,
    state: Mutex<State>,
}

struct State {
    /// By [`BlockKind`].
    shelves: [Shelf; 2],
    /// All who want a block while it is being read share that read.
    reads: HashMap<Key, Weak<OnceCell<Arc<Block>>>>,
    /// The part of the capacity that the sums of S3's buckets take.
    set_aside_bytes: u64,
}

struct Shelf {
    blocks: LruCache<Key, Arc<Block>>,
    bytes: u64,
}

fn bytes_of(block: &Block) -> u64 {
    block.memory_bytes() as u64 + OVERHEAD_BYTES
}

impl Cache {
    pub fn new(capacity_bytes: u64) -> Self {
        let shelf = |()| Shelf {
            blocks: LruCache::unbounded(),
            bytes: 0,
        };
        let state = State {
            shelves: [(); 2].map(shelf),
            reads: HashMap::new(),
            set_aside_bytes: 0,
        };
        Self {
            capacity_bytes,
            state: Mutex::new(state),
        }
    }

    pub fn bytes(&self, kind: BlockKind) -> u64 {
        self.state.lock().shelves[kind as usize].bytes
    }

    /// Keeps so much of the capacity unused, from the next insert on.
    pub fn set_aside(&self, bytes: u64) {
        self.state.lock().set_aside_bytes = bytes;
    }

    pub fn get(&self, kind: BlockKind, key: Key) -> Option<Arc<Block>> {
        let mut state = self.state.lock();
        state.shelves[kind as usize].blocks.get(&key).cloned()
    }

    /// Reads a block that the cache lacks, unless another caller is doing so.
    pub async fn load(
        &self,
        kind: BlockKind,
        key: Key,
        read: impl Future<Output = Result<Arc<Block>>>,
    ) -> Result<Arc<Block>> {
        let shared_read = {
            let reads = &mut self.state.lock().reads;
            reads.retain(|_, read| read.strong_count() > 0);
            let shared_read = reads.get(&key).and_then(Weak::upgrade).unwrap_or_default();
            reads.insert(key, Arc::downgrade(&shared_read));
            shared_read
        };
        let read = || async {
            let block = read.await?;
            self.insert(kind, key, block.clone());
            Ok(block)
        };
        shared_read.get_or_try_init(read).await.cloned()
    }

    pub fn insert(&self, kind: BlockKind, key: Key, block: Arc<Block>) {
        let mut state = self.state.lock();
        let shelf = &mut state.shelves[kind as usize];
        shelf.bytes += bytes_of(&block);
        shelf.bytes -= shelf.blocks.put(key, block).map_or(0, |old| bytes_of(&old));
        let capacity_bytes = self.capacity_bytes.saturating_sub(state.set_aside_bytes);
        let [pages, directories] = &mut state.shelves;
        while pages.bytes + directories.bytes > capacity_bytes {
            let shelf = match pages.bytes > capacity_bytes / PAGE_PARTS {
                true => &mut *pages,
                false => &mut *directories,
            };
            let (_, block) = shelf.blocks.pop_lru().expect("it has bytes");
            shelf.bytes -= bytes_of(&block);
        }
    }

    /// Drops the directories of parts that no run has any more. Their pages soon give way to others.
    pub fn forget(&self, segments: &BTreeSet<SegmentId>) {
        if segments.is_empty() {
            return;
        }
        let shelf = &mut self.state.lock().shelves[BlockKind::Directory as usize];
        let keys = shelf.blocks.iter().map(|(key, _)| *key);
        for key in Vec::from_iter(keys.filter(|key| segments.contains(&key.0))) {
            shelf.bytes -= shelf.blocks.pop(&key).map_or(0, |old| bytes_of(&old));
        }
    }
}
