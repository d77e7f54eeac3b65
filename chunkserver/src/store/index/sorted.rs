//! Encoded chunks in sorted pages, found by key or by id.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Included, Unbounded};

use super::page::{ChunkId, PAGE_BYTES, Page, key_of};

/// A page's allocations, its usual spare room, and its place in the order.
const PAGE_OVERHEAD_BYTES: u64 = 192 + PAGE_BYTES as u64 / 16;
/// A chunk's slot in its page, its entry in `page_of`, and its place in a segment's list.
const CHUNK_OVERHEAD_BYTES: u64 = 22;

const COUNTED_PAGES_MAX: usize = 16_384;

type PageId = u32;

pub struct SortedChunks {
    pages: Vec<Page>,
    unused_pages: Vec<PageId>,
    /// The pages by the least key that each may hold. The first one's is the empty key.
    order: BTreeMap<Box<[u8]>, PageId>,
    /// By chunk id, the page that holds the chunk. For an unused id, the next unused id.
    page_of: Vec<u32>,
    /// The first unused id. It is `page_of.len()` if all are in use.
    unused_id: ChunkId,
    chunks: u64,
    record_bytes: u64,
}

/// The shortest key that is greater than the keys of `lower`, and not greater than those of `upper`.
fn separator(lower: &Page, upper: &Page) -> Box<[u8]> {
    let last = key_of(lower.record(lower.len() - 1));
    let first = key_of(upper.record(0));
    let common = last.iter().zip(first).take_while(|(a, b)| a == b).count();
    first[..=common].into()
}

impl Default for SortedChunks {
    fn default() -> Self {
        Self::from_pages(Vec::new())
    }
}

impl SortedChunks {
    /// Takes pages that are in key order, not empty, and numbered consecutively from id 0.
    pub fn from_pages(mut pages: Vec<Page>) -> Self {
        if pages.is_empty() {
            pages.push(Page::default());
        }
        let bounds = pages.windows(2).map(|pair| separator(&pair[0], &pair[1]));
        let order = [Box::default()]
            .into_iter()
            .chain(bounds)
            .zip(0..)
            .collect();
        let mut page_of = Vec::with_capacity(pages.iter().map(Page::len).sum());
        for (page, id) in pages.iter().zip(0..) {
            page_of.resize(page_of.len() + page.len(), id);
        }
        Self {
            order,
            unused_pages: Vec::new(),
            unused_id: ChunkId(page_of.len() as u32),
            chunks: page_of.len() as u64,
            record_bytes: pages.iter().map(|page| page.bytes() as u64).sum(),
            page_of,
            pages,
        }
    }

    pub fn chunks(&self) -> u64 {
        self.chunks
    }

    pub fn record_bytes(&self) -> u64 {
        self.record_bytes
    }

    pub fn memory_bytes(&self) -> u64 {
        let full_pages = self.order.len() as u64 - u64::from(self.chunks == 0);
        self.record_bytes + CHUNK_OVERHEAD_BYTES * self.chunks + PAGE_OVERHEAD_BYTES * full_pages
    }

    /// The page in which a key belongs, with the least key that it may hold.
    fn page_for(&self, key: &[u8]) -> (&[u8], PageId) {
        let mut below = self.order.range::<[u8], _>((Unbounded, Included(key)));
        let (bound, &page) = below.next_back().expect("the first page takes any key");
        (bound, page)
    }

    pub fn get(&self, key: &[u8]) -> Option<&[u8]> {
        let page = &self.pages[self.page_for(key).1 as usize];
        page.find(key).ok().map(|slot| page.record(slot))
    }

    pub fn get_by_id(&self, id: ChunkId) -> Option<&[u8]> {
        let page = self.pages.get(*self.page_of.get(id.0 as usize)? as usize)?;
        page.ids()
            .position(|other| other == id)
            .map(|slot| page.record(slot))
    }

    /// The records from a key on, in key order.
    pub fn records_from<'a>(
        &'a self,
        key: &[u8],
    ) -> impl Iterator<Item = (ChunkId, &'a [u8])> + use<'a> {
        let (bound, first) = self.page_for(key);
        let (Ok(skip) | Err(skip)) = self.pages[first as usize].find(key);
        let pages = self.order.range::<[u8], _>((Included(bound), Unbounded));
        let pages = pages.map(|(_, &page)| &self.pages[page as usize]);
        pages
            .flat_map(|page| page.ids().zip(page.records()))
            .skip(skip)
    }

    /// How many records from a key on pass a test, which holds up to some record and not after it.
    pub fn count_from(&self, key: &[u8], is_within: impl Fn(&[u8]) -> bool) -> u64 {
        let (bound, first) = self.page_for(key);
        let (Ok(mut skip) | Err(mut skip)) = self.pages[first as usize].find(key);
        let pages = self.order.range::<[u8], _>((Included(bound), Unbounded));
        let mut count = 0;
        for (_, &page) in pages.take(COUNTED_PAGES_MAX) {
            let page = &self.pages[page as usize];
            let skip = std::mem::take(&mut skip);
            if skip < page.len() && !is_within(page.record(page.len() - 1)) {
                let within = page
                    .records()
                    .skip(skip)
                    .take_while(|record| is_within(record));
                return count + within.count() as u64;
            }
            count += (page.len() - skip) as u64;
        }
        count
    }

    /// Stores a record. Returns its key's id, and the record that it replaces.
    pub fn insert(&mut self, record: &[u8]) -> (ChunkId, Option<Vec<u8>>) {
        let key = key_of(record);
        let page_id = self.page_for(key).1;
        let (slot, id, old) = match self.pages[page_id as usize].find(key) {
            Ok(slot) => {
                let (id, old) = self.pages[page_id as usize].remove(slot);
                self.record_bytes -= old.len() as u64;
                (slot, id, Some(old))
            }
            Err(slot) => (slot, self.new_id(page_id), None),
        };
        self.record_bytes += record.len() as u64;
        let page = &mut self.pages[page_id as usize];
        page.insert(slot, id, record);
        if page.bytes() > PAGE_BYTES && page.len() > 1 {
            let slots = page.len();
            // Keys that come in order leave full pages behind.
            let is_last_key = slot + 1 == slots && self.next_page(key).is_none();
            self.split(page_id, if is_last_key { slot } else { slots / 2 });
        }
        (id, old)
    }

    pub fn remove(&mut self, key: &[u8]) -> Option<(ChunkId, Vec<u8>)> {
        let (bound, page_id) = self.page_for(key);
        let slot = self.pages[page_id as usize].find(key).ok()?;
        let bound = bound.to_vec();
        let (id, old) = self.pages[page_id as usize].remove(slot);
        self.page_of[id.0 as usize] = std::mem::replace(&mut self.unused_id, id).0;
        self.chunks -= 1;
        self.record_bytes -= old.len() as u64;

        let left = self.pages[page_id as usize].bytes();
        if left == 0 && !bound.is_empty() {
            self.take_page(&bound);
        } else if let Some((bound, next)) = self.next_page(key)
            && (left == 0 || left + self.pages[next as usize].bytes() < PAGE_BYTES / 2)
        {
            let next = self.take_page(&Box::<[u8]>::from(bound));
            next.ids()
                .for_each(|id| self.page_of[id.0 as usize] = page_id);
            self.pages[page_id as usize].append(next);
        }
        Some((id, old))
    }

    fn next_page(&self, key: &[u8]) -> Option<(&[u8], PageId)> {
        let mut above = self.order.range::<[u8], _>((Excluded(key), Unbounded));
        above.next().map(|(bound, &page)| (&**bound, page))
    }

    fn new_id(&mut self, page: PageId) -> ChunkId {
        let id = self.unused_id;
        if id.0 as usize == self.page_of.len() {
            if self.page_of.len() == self.page_of.capacity() {
                self.page_of.reserve_exact(self.page_of.len() / 8 + 64);
            }
            self.page_of.push(id.0 + 1);
        }
        self.unused_id = ChunkId(std::mem::replace(&mut self.page_of[id.0 as usize], page));
        self.chunks += 1;
        id
    }

    fn split(&mut self, page: PageId, slot: usize) {
        let upper = self.pages[page as usize].split_off(slot);
        let id = self.unused_pages.pop().unwrap_or_else(|| {
            self.pages.push(Page::default());
            self.pages.len() as PageId - 1
        });
        self.order
            .insert(separator(&self.pages[page as usize], &upper), id);
        upper
            .ids()
            .for_each(|chunk| self.page_of[chunk.0 as usize] = id);
        self.pages[id as usize] = upper;
    }

    fn take_page(&mut self, bound: &[u8]) -> Page {
        let id = self.order.remove(bound).expect("the bound of a page");
        self.unused_pages.push(id);
        std::mem::take(&mut self.pages[id as usize])
    }
}
