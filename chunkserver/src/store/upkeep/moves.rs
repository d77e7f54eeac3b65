//! Copying the live extents out of segments.
//!
//! The index learns of a move only when the copy is durable, and the drives only through a
//! checkpoint, so a crash part-way leaves nothing but a free segment.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;

use crate::Lifetime;
use crate::format::{Change, Chunk, Entry, Extent};
use crate::store::extents::overlay;
use crate::store::memory::Use;
use crate::store::read::{Download, Purpose};
use crate::store::shared::Shared;
use crate::store::state::{Blocked, Index, Lane, Run, State};
use crate::store::write::Piece;

/// Why a chunk was not moved.
enum Halt {
    /// Go on with the next.
    Skip,
    /// End the batch.
    Stop,
}

struct Batch<'a> {
    shared: &'a Arc<Shared>,
    victims: BTreeSet<u64>,
    /// For each stripe, by segment and offset, where the last small extent in it ends.
    small_ends: BTreeMap<(u64, u64), usize>,
    /// One read serves all the small extents of a stripe: the stripe, the start and the bytes.
    cached: Option<((u64, u64), usize, Bytes)>,
    /// The ranges that were copied, by key.
    moved: BTreeMap<String, Vec<Range<u64>>>,
}

/// Moves everything out of the victims. Returns false if something stayed.
pub(super) async fn empty(shared: &Arc<Shared>, victims: BTreeSet<u64>) -> bool {
    let index = shared.state().catalog.index.clone();
    let affected = index
        .select(|chunk| chunk.segments().iter().any(|(id, ..)| victims.contains(id)))
        .await;
    drop(index);
    let mut batch = Batch::new(shared, victims);
    batch.find_small_ends(&affected);
    batch.run(affected).await
}

/// Moves only the exposed chunks out of the victims. Returns false if one stayed.
pub(super) async fn rescue(shared: &Arc<Shared>, victims: BTreeSet<u64>) -> bool {
    let (index, holes) =
        shared.step(|state| (state.catalog.index.clone(), state.segments.holes.clone()));
    let k = shared.shape.k;
    let exposed = index
        .select(|chunk| holes.exposing(chunk, k).any(|id| victims.contains(&id)))
        .await;
    drop(index);
    // Each is read by itself: what lies between them may be gone.
    Batch::new(shared, victims).run(exposed).await
}

impl<'a> Batch<'a> {
    fn new(shared: &'a Arc<Shared>, victims: BTreeSet<u64>) -> Self {
        Self {
            shared,
            victims,
            small_ends: BTreeMap::new(),
            cached: None,
            moved: BTreeMap::new(),
        }
    }

    fn find_small_ends(&mut self, chunks: &Index) {
        let extents = chunks.chunks_from("").flat_map(|chunk| chunk.extents);
        for extent in extents.filter(|extent| self.victims.contains(&extent.segment)) {
            let stripe = extent.locate(extent.at, self.shared.shape.k);
            if stripe.payload.len() as u64 == extent.length {
                let end = self
                    .small_ends
                    .entry((extent.segment, stripe.offset))
                    .or_default();
                *end = stripe.payload.end.max(*end);
            }
        }
    }

    /// Moves the chunks in the order in which they lie. Returns false if one stayed.
    async fn run(mut self, chunks: Index) -> bool {
        let place = |chunk: &Chunk| {
            let mut extents = chunk.extents.iter();
            let first = extents.find(|extent| self.victims.contains(&extent.segment))?;
            Some((first.segment, first.stripe_block, first.skip))
        };
        let mut order: Vec<_> = chunks
            .chunks_from("")
            .map(|chunk| (place(&chunk), chunk.key))
            .collect();
        order.sort_unstable();
        let mut is_whole = true;
        for (_, key) in order {
            let outcome = self.move_chunk(&key).await;
            is_whole &= outcome.is_ok();
            if matches!(outcome, Err(Halt::Stop)) {
                // Half a batch would keep both the victims and the copies alive.
                self.shared.step(|state| state.cleaner.failed = true);
                break;
            }
        }
        self.finish(is_whole).await && is_whole
    }

    async fn move_chunk(&mut self, key: &str) -> Result<(), Halt> {
        let Some((chunk, lane)) = self.shared.step(|state| self.current(state, key)) else {
            return Ok(());
        };
        let is_victim = |id: u64| self.victims.contains(&id);
        let moving: Vec<Extent> = chunk
            .extents
            .iter()
            .copied()
            .filter(|extent| is_victim(extent.segment))
            .collect();
        let restated = chunk
            .extents
            .iter()
            .filter(|extent| !is_victim(extent.segment) && is_victim(extent.note_segment()));
        let mut extents: Vec<Extent> = restated
            .map(|extent| Extent {
                noted_in: 0,
                ..*extent
            })
            .collect();
        let mut pieces = VecDeque::new();
        let mut run = Run {
            writer: self.moved.len() as u64 + 1,
            lane,
            pieces: &mut pieces,
            extents: &mut extents,
            segment: &mut None,
        };

        let mut ranges: Vec<Range<u64>> = moving.iter().map(Extent::range).collect();
        ranges.dedup_by(|next, kept| {
            (kept.end == next.start)
                .then(|| kept.end = next.end)
                .is_some()
        });
        for range in &ranges {
            let small = moving.iter().find(|extent| extent.range() == *range);
            if let Some(data) = self.read_small(key, small).await {
                run.pieces.push_back(Piece {
                    at: range.start,
                    data,
                    permit: None,
                });
                self.place(|state| state.place(&mut run)).await?;
                continue;
            }
            let mut download = self.download(chunk.clone(), range.clone());
            let mut at = range.start;
            while let Some(data) = download.try_next().await.map_err(|_| Halt::Skip)? {
                run.pieces.push_back(Piece {
                    at,
                    data: Bytes::copy_from_slice(&data),
                    permit: None,
                });
                at += data.len() as u64;
                self.place(|state| state.place(&mut run)).await?;
            }
        }
        let note = Entry {
            change: Some(Change::Note(Chunk {
                extents: Vec::new(),
                noted_in: 0,
                ..chunk
            })),
            ..Entry::default()
        };
        self.place(|state| state.place_note(&mut run, note.clone()))
            .await?;
        self.moved.insert(key.into(), ranges);
        Ok(())
    }

    /// The chunk, if it still needs moving, and the lane that it goes to.
    fn current(&self, state: &State, key: &str) -> Option<(Chunk, Lane)> {
        let chunk = state.catalog.index.get(key)?;
        let (victim, ..) = chunk
            .segments()
            .into_iter()
            .find(|(id, ..)| self.victims.contains(id))?;
        let has_lanes = state.drives.values().all(|drive| drive.slots().1 > 1);
        let lifetime = if has_lanes {
            state.segments.get(victim)?.lifetime
        } else {
            Lifetime::Medium
        };
        Some((chunk, Lane::Cleaner(lifetime)))
    }

    fn download(&self, chunk: Chunk, range: Range<u64>) -> Download {
        self.shared
            .step(|state| Download::start(self.shared, state, chunk, range, Purpose::Cleaner))
    }

    /// The bytes of an extent that lies within one stripe, by way of the cache.
    async fn read_small(&mut self, key: &str, extent: Option<&Extent>) -> Option<Bytes> {
        let extent = extent?;
        let stripe = extent.locate(extent.at, self.shared.shape.k);
        let (id, payload) = ((extent.segment, stripe.offset), stripe.payload);
        let end = *self
            .small_ends
            .get(&id)
            .filter(|&&end| end >= payload.end && payload.len() as u64 == extent.length)?;
        if self
            .cached
            .as_ref()
            .is_none_or(|(cached, start, _)| *cached != id || *start > payload.start)
        {
            let length = (end - payload.start) as u64;
            let span = Chunk {
                key: key.into(),
                extents: vec![Extent {
                    at: 0,
                    length,
                    ..*extent
                }],
                ..Chunk::default()
            };
            self.cached = Some((
                id,
                payload.start,
                self.download(span, 0..length).into_bytes().await.ok()?,
            ));
        }
        let (_, start, bytes) = self.cached.as_ref()?;
        Some(Bytes::copy_from_slice(
            &bytes[payload.start - start..payload.end - start],
        ))
    }

    /// Takes a placing step, at the pace of the drives.
    async fn place(
        &self,
        mut step: impl FnMut(&mut State) -> Result<(), Blocked>,
    ) -> Result<(), Halt> {
        let memory = &self.shared.memory;
        drop(memory.take(Use::CleanerWrite, 1, memory.ticket()).await);
        self.shared
            .until(|state| match step(state) {
                _ if state.cleaner.failed || state.closing => Some(Err(Halt::Stop)),
                Ok(()) => Some(Ok(())),
                Err(Blocked::Soon) if state.checkpoints.stuck.is_none() => None,
                Err(_) => Some(Err(Halt::Stop)),
            })
            .await
    }

    /// Waits for the copies to be durable, then points the index at them.
    async fn finish(self, is_whole: bool) -> bool {
        let ends: Vec<(u64, u64)> = self.shared.step(|state| {
            let outputs = state.cleaner.outputs.clone().into_iter();
            outputs
                .filter_map(|id| {
                    state.seal(id);
                    let end = state.tails.get(&id)?.end;
                    state.want_flushed(id, end);
                    Some((id, end))
                })
                .collect()
        });
        let is_durable = |state: &State, &(id, end): &(u64, u64)| {
            state.tails.get(&id).is_none_or(|tail| tail.durable >= end)
        };
        self.shared
            .until(|state| {
                (state.cleaner.failed || ends.iter().all(|end| is_durable(state, end)))
                    .then_some(())
            })
            .await;
        let (notes, failed) = self.shared.step(|state| {
            (
                std::mem::take(&mut state.cleaner.notes),
                state.cleaner.failed,
            )
        });
        for notes in notes.chunks(256).filter(|_| !failed) {
            self.shared.step(|state| {
                for &id in &self.victims {
                    if !state.segments.holes.of(id).is_empty() {
                        state.keep_margin_until_checkpoint(id);
                    }
                }
                notes
                    .iter()
                    .for_each(|(segment, note)| self.apply(state, *segment, note))
            });
            tokio::task::consume_budget().await;
        }
        self.shared.step(|state| {
            let outputs = std::mem::take(&mut state.cleaner.outputs);
            if failed || !is_whole {
                let littered = &mut state.cleaner.setbacks.littered;
                littered.retain(|&id| state.segments.get(id).is_some());
                littered.extend(outputs);
            }
            state.cleaner.failed = false;
            state.count(if failed {
                "cleaning_failed"
            } else {
                "segments_cleaned"
            });
        });
        !failed
    }

    fn apply(&self, state: &mut State, segment: u64, note: &Entry) {
        let Some((note, ranges)) = note.chunk().zip(self.moved.get(note.key())) else {
            return;
        };
        state.cleaner.cleaned_bytes += ranges
            .iter()
            .map(|range| range.end - range.start)
            .sum::<u64>();
        let Some(mut chunk) = state
            .catalog
            .index
            .get(&note.key)
            .filter(|chunk| chunk.origin() == note.origin())
        else {
            return state.count("move_outdated");
        };
        let home = if chunk.version == note.version {
            segment
        } else {
            chunk.note_segment()
        };
        for extent in chunk
            .extents
            .iter_mut()
            .filter(|extent| self.victims.contains(&extent.note_segment()))
        {
            extent.set_note_segment(segment);
        }
        for mut extent in ranges
            .iter()
            .flat_map(|range| note.extents.iter().filter_map(|extent| extent.clip(range)))
        {
            extent.set_note_segment(segment);
            overlay(&mut chunk.extents, extent);
        }
        chunk.set_note_segment(home);
        state.set_chunk(&chunk);
    }
}
