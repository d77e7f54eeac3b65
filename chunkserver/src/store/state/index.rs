//! The chunks by key, encoded and packed into pages.
//!
//! Pages are shared and copied on write, so a clone is a cheap snapshot that a checkpoint or the
//! cleaner can read without holding up clients.

use std::sync::Arc;

use prost::Message;

use crate::format::Chunk;

/// A page that grows past this is split.
const PAGE_BYTES: usize = 8 << 10;
/// A page's allocations and its place in the list.
const PAGE_OVERHEAD_BYTES: u64 = 112;

#[derive(Clone, Default)]
pub(in crate::store) struct Index {
    /// In key order. None is empty.
    pages: Vec<Arc<Page>>,
    chunks: u64,
    record_bytes: u64,
}

#[derive(Clone, Default)]
struct Page {
    bytes: Vec<u8>,
    ends: Vec<u32>,
}

fn key_of(record: &[u8]) -> &[u8] {
    Chunk::key_of(record).expect("the index holds encoded chunks")
}

fn decode(record: &[u8]) -> Chunk {
    Chunk::decode(record).expect("the index holds encoded chunks")
}

impl Page {
    fn start(&self, slot: usize) -> usize {
        slot.checked_sub(1)
            .map_or(0, |before| self.ends[before] as usize)
    }

    fn record(&self, slot: usize) -> &[u8] {
        &self.bytes[self.start(slot)..self.ends[slot] as usize]
    }

    /// The slot that has the key, or else the one that it would take.
    fn find(&self, key: &[u8]) -> Result<usize, usize> {
        let (mut low, mut high) = (0, self.ends.len());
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

    fn insert(&mut self, slot: usize, record: &[u8]) {
        let start = self.start(slot);
        if self.bytes.capacity() - self.bytes.len() < record.len() {
            self.bytes.reserve_exact(record.len() + PAGE_BYTES / 16);
        }
        self.bytes.splice(start..start, record.iter().copied());
        self.ends.insert(slot, start as u32);
        self.ends[slot..]
            .iter_mut()
            .for_each(|end| *end += record.len() as u32);
    }

    fn remove(&mut self, slot: usize) -> usize {
        let length = self
            .bytes
            .drain(self.start(slot)..self.ends[slot] as usize)
            .len();
        self.ends.remove(slot);
        self.ends[slot..]
            .iter_mut()
            .for_each(|end| *end -= length as u32);
        if self.bytes.capacity() - self.bytes.len() > PAGE_BYTES / 8 {
            self.trim();
        }
        length
    }

    fn split_off(&mut self, slot: usize) -> Self {
        let start = self.start(slot);
        let ends = self
            .ends
            .drain(slot..)
            .map(|end| end - start as u32)
            .collect();
        let bytes = self.bytes.split_off(start);
        self.trim();
        Self { bytes, ends }
    }

    fn append(&mut self, other: &Self) {
        self.ends
            .extend(other.ends.iter().map(|end| end + self.bytes.len() as u32));
        self.bytes.extend(&other.bytes);
        self.trim();
    }

    fn trim(&mut self) {
        self.bytes.shrink_to_fit();
        self.ends.shrink_to_fit();
    }
}

impl Index {
    pub(in crate::store) fn chunks(&self) -> u64 {
        self.chunks
    }

    pub(in crate::store) fn record_bytes(&self) -> u64 {
        self.record_bytes
    }

    /// The memory that it takes, with a page's usual spare room.
    pub(in crate::store) fn memory_bytes(&self) -> u64 {
        self.record_bytes
            + 8 * self.chunks
            + self.pages.len() as u64 * (PAGE_OVERHEAD_BYTES + PAGE_BYTES as u64 / 16)
    }

    fn page_for(&self, key: &[u8]) -> usize {
        self.pages
            .partition_point(|page| key_of(page.record(0)) <= key)
            .saturating_sub(1)
    }

    pub(in crate::store) fn get(&self, key: &str) -> Option<Chunk> {
        let page = self.pages.get(self.page_for(key.as_bytes()))?;
        page.find(key.as_bytes())
            .ok()
            .map(|slot| decode(page.record(slot)))
    }

    /// Adds a chunk, and returns the one that it replaces.
    pub(in crate::store) fn insert(&mut self, chunk: &Chunk) -> Option<Chunk> {
        let old = self.remove(&chunk.key);
        let record = chunk.encode_to_vec();
        let index = self.page_for(chunk.key.as_bytes());
        if self.pages.is_empty() {
            self.pages.push(Arc::default());
        }
        let is_last_page = index + 1 == self.pages.len();
        let page = Arc::make_mut(&mut self.pages[index]);
        let (Ok(slot) | Err(slot)) = page.find(chunk.key.as_bytes());
        page.insert(slot, &record);
        let slots = page.ends.len();
        if page.bytes.len() > PAGE_BYTES && slots > 1 {
            // Keys that come in order leave full pages behind.
            let upper = page.split_off(if is_last_page && slot + 1 == slots {
                slot
            } else {
                slots / 2
            });
            self.pages.insert(index + 1, Arc::new(upper));
        }
        self.chunks += 1;
        self.record_bytes += record.len() as u64;
        old
    }

    pub(in crate::store) fn remove(&mut self, key: &str) -> Option<Chunk> {
        let index = self.page_for(key.as_bytes());
        let slot = self.pages.get(index)?.find(key.as_bytes()).ok()?;
        let page = Arc::make_mut(&mut self.pages[index]);
        let old = decode(page.record(slot));
        self.record_bytes -= page.remove(slot) as u64;
        self.chunks -= 1;
        let left = page.bytes.len();
        if left == 0 {
            self.pages.remove(index);
        } else if self
            .pages
            .get(index + 1)
            .is_some_and(|next| left + next.bytes.len() < PAGE_BYTES / 2)
        {
            let next = self.pages.remove(index + 1);
            Arc::make_mut(&mut self.pages[index]).append(&next);
        }
        Some(old)
    }

    /// The encoded chunks from a key on.
    pub(in crate::store) fn records_from<'a>(
        &'a self,
        key: &str,
    ) -> impl Iterator<Item = &'a [u8]> + use<'a> {
        let pages = &self.pages[self.page_for(key.as_bytes())..];
        let (Ok(skip) | Err(skip)) = pages
            .first()
            .map_or(Ok(0), |page| page.find(key.as_bytes()));
        pages
            .iter()
            .flat_map(|page| (0..page.ends.len()).map(|slot| page.record(slot)))
            .skip(skip)
    }

    pub(in crate::store) fn chunks_from<'a>(
        &'a self,
        key: &str,
    ) -> impl Iterator<Item = Chunk> + use<'a> {
        self.records_from(key).map(decode)
    }

    /// The chunks that pass a test. Gives way to other tasks as it goes.
    pub(in crate::store) async fn select(&self, test: impl Fn(&Chunk) -> bool) -> Self {
        let mut selected = Self::default();
        for chunk in self.chunks_from("") {
            if test(&chunk) {
                selected.insert(&chunk);
            }
            tokio::task::consume_budget().await;
        }
        selected
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use rand::{RngExt, SeedableRng};
    use rand_xoshiro::Xoshiro256PlusPlus;

    use super::*;

    #[test]
    fn behaves_like_a_sorted_map_whose_clones_do_not_change() {
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(1);
        let (mut index, mut model) = (Index::default(), BTreeMap::new());
        let mut snapshots = Vec::new();
        for version in 1..20_000 {
            let key = format!(
                "{:0width$}",
                rng.random_range(0..900),
                width = [1, 300][rng.random_range(0..2)]
            );
            if rng.random_range(0..20_000) > version {
                let chunk = Chunk {
                    key: key.clone(),
                    version,
                    ..Chunk::default()
                };
                assert_eq!(index.insert(&chunk), model.insert(key.clone(), chunk));
            } else {
                assert_eq!(index.remove(&key), model.remove(&key));
            }
            assert_eq!(
                index.chunks_from(&key).next().as_ref(),
                model.range(key..).map(|(_, chunk)| chunk).next()
            );
            if version % 2500 == 0 {
                snapshots.push((index.clone(), model.clone()));
            }
        }
        for (index, model) in snapshots {
            assert_eq!(index.chunks(), model.len() as u64);
            assert!(index.chunks_from("").eq(model.into_values()));
        }
    }
}
