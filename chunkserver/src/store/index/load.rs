//! Building an index from a checkpoint's records.
//!
//! A base is in key order, so its records go straight into pages. The increments' records are
//! sorted and merged into those pages in one pass. A key's last change overrides the base even if
//! the base comes later in the checkpoint, because any change in between has a record too.

use std::collections::HashMap;

use futures::StreamExt;
use prost::Message;
use tokio_util::task::AbortOnDropHandle;

use super::charge::Charges;
use super::chunks::{ChunkIndex, Totals};
use super::page::{ChunkId, PAGE_BYTES, Page, key_of};
use super::sorted::SortedChunks;
use super::usage::{Reference, SegmentUsage, Usage, references};
use crate::format::{ChunkRecord, Keyed};
use crate::store::chunk::is_well_formed;
use crate::store::ids::SegmentId;

/// One task decodes this many pages.
const TASK_PAGES: usize = 64;
const TASKS_AT_ONCE: usize = 16;

#[derive(Default)]
pub struct IndexLoader {
    base: Pages,
    last_base_key: Vec<u8>,
    change_bytes: Vec<u8>,
    changes: Vec<StoredChange>,
}

/// A record of an increment, within `change_bytes`.
#[derive(Clone, Copy)]
struct StoredChange {
    start: usize,
    length: u32,
    is_removal: bool,
}

impl StoredChange {
    fn bytes(self, all: &[u8]) -> &[u8] {
        &all[self.start..][..self.length as usize]
    }

    fn key(self, all: &[u8]) -> &[u8] {
        if self.is_removal {
            self.bytes(all)
        } else {
            key_of(self.bytes(all))
        }
    }
}

/// Pages that are filled one after another.
#[derive(Default)]
struct Pages(Vec<Page>);

impl Pages {
    fn push(&mut self, record: &[u8]) {
        if self
            .0
            .last()
            .is_none_or(|page| page.bytes() + record.len() > PAGE_BYTES)
        {
            self.0.last_mut().into_iter().for_each(Page::trim);
            self.0.push(Page::default());
        }
        self.0.last_mut().expect("just added").push(record);
    }

    fn finish(mut self) -> Vec<Page> {
        self.0.last_mut().into_iter().for_each(Page::trim);
        self.0
    }
}

/// What one task has found in its pages.
struct Decoded {
    pages: Vec<Page>,
    references: Vec<Reference>,
    totals: Totals,
}

/// A segment's usage while its chunks are being counted.
#[derive(Default)]
struct Tally {
    live_bytes: u64,
    lost_chunks: u32,
    chunks: Vec<ChunkId>,
}

impl IndexLoader {
    /// Takes the checkpoint's next record. `None` if it is malformed.
    pub fn add(&mut self, kind: Keyed, bytes: &[u8]) -> Option<()> {
        let is_removal = kind == Keyed::Removed;
        let key = if is_removal {
            bytes
        } else {
            ChunkRecord::key_of(bytes)?
        };
        if kind != Keyed::InBase {
            let start = self.change_bytes.len();
            let length = bytes.len().try_into().ok()?;
            self.change_bytes.extend_from_slice(bytes);
            self.changes.push(StoredChange {
                start,
                length,
                is_removal,
            });
        } else if *key > *self.last_base_key {
            // Smaller keys belong to a second, unfinished base, which says nothing new.
            key.clone_into(&mut self.last_base_key);
            self.base.push(bytes);
        }
        Some(())
    }

    /// Makes the index, on as many cores as the runtime has. `segments` are those that may
    /// hold chunks, in order. `None` if a record is malformed.
    pub async fn finish(self, charges: Charges, segments: Vec<SegmentId>) -> Option<ChunkIndex> {
        let mut merged = self.merge().await.into_iter().peekable();
        let mut next_id = 0;
        let tasks = std::iter::from_fn(move || {
            merged.peek()?;
            let (pages, first): (Vec<Page>, _) =
                (merged.by_ref().take(TASK_PAGES).collect(), ChunkId(next_id));
            next_id += pages.iter().map(Page::len).sum::<usize>() as u32;
            Some(AbortOnDropHandle::new(tokio::spawn(async move {
                decode(pages, first, charges)
            })))
        });
        let mut decoded = futures::stream::iter(tasks).buffered(TASKS_AT_ONCE);

        let mut tallies: HashMap<SegmentId, Tally> =
            segments.iter().map(|&id| (id, Tally::default())).collect();
        let mut pages = Vec::new();
        let mut totals = Totals::default();
        while let Some(part) = decoded.next().await {
            let part = part.ok().flatten()?;
            for reference in part.references {
                if let Some(tally) = tallies.get_mut(&reference.segment) {
                    tally.live_bytes += reference.bytes;
                    tally.lost_chunks += u32::from(reference.is_lost);
                    tally.chunks.push(reference.chunk);
                }
            }
            pages.extend(part.pages);
            totals.counts += part.totals.counts;
            totals.used_bytes += part.totals.used_bytes;
            totals.lost_keys.extend(part.totals.lost_keys);
            totals.fragmented.extend(part.totals.fragmented);
        }
        let usage = segments.into_iter().filter_map(|id| {
            let Tally {
                live_bytes,
                lost_chunks,
                chunks,
            } = tallies.remove(&id)?;
            Some((
                id,
                SegmentUsage {
                    live_bytes,
                    lost_chunks,
                    chunks: chunks.into_iter().collect(),
                },
            ))
        });
        let usage = Usage::new(usage.collect());
        Some(ChunkIndex::from_parts(
            charges,
            SortedChunks::from_pages(pages),
            usage,
            totals,
        ))
    }

    /// The base with each key's last change applied.
    async fn merge(self) -> Vec<Page> {
        let Self {
            base,
            change_bytes: all,
            mut changes,
            ..
        } = self;
        if changes.is_empty() {
            return base.finish();
        }
        // The sort is stable, and quick on the sorted runs that increments are.
        changes.sort_by(|a, b| a.key(&all).cmp(b.key(&all)));
        changes.dedup_by(|later, kept| {
            let is_same_key = later.key(&all) == kept.key(&all);
            if is_same_key {
                *kept = *later;
            }
            is_same_key
        });
        let mut changes = changes.into_iter().peekable();
        let mut merged = Pages::default();
        for page in base.finish() {
            for record in page.records() {
                let key = key_of(record);
                let mut is_replaced = false;
                while let Some(change) = changes.next_if(|change| change.key(&all) <= key) {
                    is_replaced = change.key(&all) == key;
                    if !change.is_removal {
                        merged.push(change.bytes(&all));
                    }
                }
                if !is_replaced {
                    merged.push(record);
                }
            }
            tokio::task::consume_budget().await;
        }
        for change in changes.filter(|change| !change.is_removal) {
            merged.push(change.bytes(&all));
        }
        merged.finish()
    }
}

/// Numbers and checks the chunks of some pages, and finds the segments that they refer to.
fn decode(mut pages: Vec<Page>, mut next_id: ChunkId, charges: Charges) -> Option<Decoded> {
    let mut chunk = ChunkRecord::default();
    let mut totals = Totals::default();
    let mut found = Vec::with_capacity(pages.iter().map(Page::len).sum());
    for page in &mut pages {
        page.number_from(next_id);
        next_id.0 += page.len() as u32;
        for (id, record) in page.ids().zip(page.records()) {
            // Decoding into one value saves two allocations a chunk.
            chunk.clear();
            chunk
                .merge(record)
                .ok()
                .filter(|()| is_well_formed(&chunk))?;
            totals.add(charges, id, &chunk, record.len());
            found.extend(references(id, &chunk, record.len()));
        }
    }
    Some(Decoded {
        pages,
        references: found,
        totals,
    })
}
