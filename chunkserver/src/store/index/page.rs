//! A few kilobytes of encoded chunks, in key order.

use crate::format::ChunkRecord;

/// A page that grows past this is split.
pub const PAGE_BYTES: usize = 8 << 10;

/// Names a key for as long as it has a chunk, in fewer bytes than the key. Ids are used again,
/// and are never stored on the drives.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct ChunkId(pub(super) u32);

#[derive(Default)]
pub struct Page {
    bytes: Vec<u8>,
    /// For each record, where it ends and whose it is.
    slots: Vec<Slot>,
}

#[derive(Clone, Copy)]
struct Slot {
    end: u32,
    id: ChunkId,
}

pub fn key_of(record: &[u8]) -> &[u8] {
    ChunkRecord::key_of(record).expect("a page holds encoded chunks")
}

impl Page {
    pub fn len(&self) -> usize {
        self.slots.len()
    }

    pub fn bytes(&self) -> usize {
        self.bytes.len()
    }

    fn start(&self, slot: usize) -> usize {
        slot.checked_sub(1)
            .map_or(0, |before| self.slots[before].end as usize)
    }

    pub fn record(&self, slot: usize) -> &[u8] {
        &self.bytes[self.start(slot)..self.slots[slot].end as usize]
    }

    pub fn records(&self) -> impl DoubleEndedIterator<Item = &[u8]> {
        (0..self.len()).map(|slot| self.record(slot))
    }

    pub fn ids(&self) -> impl Iterator<Item = ChunkId> {
        self.slots.iter().map(|slot| slot.id)
    }

    /// Gives the records consecutive ids, from `first` on.
    pub fn number_from(&mut self, first: ChunkId) {
        for (slot, id) in self.slots.iter_mut().zip(first.0..) {
            slot.id = ChunkId(id);
        }
    }

    /// The slot that has the key, or else the one that the key would take.
    pub fn find(&self, key: &[u8]) -> Result<usize, usize> {
        let mut low = 0;
        let mut high = self.len();
        while low < high {
            let middle = (low + high) / 2;
            match key_of(self.record(middle)).cmp(key) {
                std::cmp::Ordering::Equal => return Ok(middle),
                std::cmp::Ordering::Less => low = middle + 1,
                std::cmp::Ordering::Greater => high = middle,
            }
        }
        Err(low)
    }

    /// Adds a record at the end, and leaves the page to be trimmed and numbered.
    pub fn push(&mut self, record: &[u8]) {
        if self.bytes.is_empty() {
            self.bytes.reserve_exact(PAGE_BYTES.max(record.len()));
            self.slots
                .reserve_exact(PAGE_BYTES / record.len().max(1) + 8);
        }
        self.bytes.extend_from_slice(record);
        let end = self.bytes.len() as u32;
        let id = ChunkId::default();
        self.slots.push(Slot { end, id });
    }

    pub fn insert(&mut self, slot: usize, id: ChunkId, record: &[u8]) {
        let start = self.start(slot);
        // Doubling would leave a third of the index unused.
        if self.bytes.capacity() - self.bytes.len() < record.len() {
            self.bytes.reserve_exact(record.len() + PAGE_BYTES / 16);
        }
        if self.slots.capacity() == self.slots.len() {
            self.slots.reserve_exact(8);
        }
        self.bytes.splice(start..start, record.iter().copied());
        self.slots.insert(
            slot,
            Slot {
                end: start as u32,
                id,
            },
        );
        for later in &mut self.slots[slot..] {
            later.end += record.len() as u32;
        }
    }

    pub fn remove(&mut self, slot: usize) -> (ChunkId, Vec<u8>) {
        let range = self.start(slot)..self.slots[slot].end as usize;
        let record: Vec<u8> = self.bytes.drain(range).collect();
        let id = self.slots.remove(slot).id;
        for later in &mut self.slots[slot..] {
            later.end -= record.len() as u32;
        }
        if self.bytes.capacity() - self.bytes.len() > PAGE_BYTES / 8 {
            self.trim();
        }
        (id, record)
    }

    pub fn split_off(&mut self, slot: usize) -> Self {
        let start = self.start(slot);
        let moved = |slot: Slot| Slot {
            end: slot.end - start as u32,
            ..slot
        };
        let slots = self.slots.drain(slot..).map(moved).collect();
        let bytes = self.bytes.split_off(start);
        self.trim();
        Self { bytes, slots }
    }

    pub fn append(&mut self, other: Self) {
        let start = self.bytes.len() as u32;
        let moved = |slot: Slot| Slot {
            end: slot.end + start,
            ..slot
        };
        self.slots.extend(other.slots.into_iter().map(moved));
        self.bytes.extend(other.bytes);
        self.trim();
    }

    /// Gives back spare memory.
    pub fn trim(&mut self) {
        self.bytes.shrink_to_fit();
        self.slots.shrink_to_fit();
    }
}
