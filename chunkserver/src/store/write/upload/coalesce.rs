//! Keeping a chunk's extents few, by writing short neighbours again as one run.

use std::ops::Range;

use futures::TryStreamExt;

use super::Upload;
use crate::Result;
use crate::format::{Chunk, Extent};
use crate::store::extents::overlay;
use crate::store::read::{Download, Purpose};
use crate::store::state::State;

/// A chunk may have this many extents, plus one for each [`EXTENT_BYTES`] of its length.
const EXTENTS_FREE: usize = 32;
const EXTENT_BYTES: u64 = 4 << 20;
/// Past that, the shortest run of this many is written again as one.
const COALESCED_EXTENTS: usize = 16;

impl Upload {
    /// Keeps the extents that flush hints and spills leave within the limit.
    pub(super) async fn coalesce_own(&mut self) -> Result<()> {
        let read = self.shared.step(|state| {
            let extents = state.writers[&self.id].extents.clone();
            let own = extents.partition_point(|extent| extent.at < self.start_at());
            let range = crowded_range(state, &extents[own..])?;
            Some((
                Download::start(
                    &self.shared,
                    state,
                    self.draft(extents),
                    range.clone(),
                    Purpose::Internal,
                ),
                range,
            ))
        });
        match read {
            Some((download, range)) => self.rewrite(download, range).await,
            None => Ok(()),
        }
    }

    /// Keeps the extents that appends leave within the limit.
    pub(super) async fn coalesce_base(&mut self) -> Result<()> {
        let base = self.shared.step(|state| {
            let latest = state.latest(&self.key);
            let durable = state
                .catalog
                .index
                .get(&self.key)
                .map_or(0, |chunk| chunk.extents.len());
            let may_be_crowded = durable + latest.pending > EXTENTS_FREE && latest.unseen.is_none();
            // Resolving writes the key's buffered appends, so it is not done for each of them.
            let is_time = latest.pending.is_multiple_of(COALESCED_EXTENTS / 2);
            (may_be_crowded && is_time)
                .then(|| state.resolve(&self.key))
                .flatten()
        });
        let Some(base) = base.filter(|base| base.length == self.start_at() && !base.lost) else {
            return Ok(());
        };
        self.coalesced_from = Some(base.version);
        let mut left = base.extents.clone();
        loop {
            let read = self.shared.step(|state| {
                let range = crowded_range(state, &left)?;
                let current = state
                    .resolve(&self.key)
                    .filter(|chunk| chunk.version == base.version)?;
                Some((
                    Download::start(
                        &self.shared,
                        state,
                        current,
                        range.clone(),
                        Purpose::Internal,
                    ),
                    range,
                ))
            });
            let Some((download, range)) = read else {
                return Ok(());
            };
            overlay(
                &mut left,
                Extent {
                    at: range.start,
                    length: range.end - range.start,
                    ..Extent::default()
                },
            );
            self.rewrite(download, range).await?;
        }
    }

    fn draft(&self, extents: Vec<Extent>) -> Chunk {
        Chunk {
            key: self.key.clone(),
            extents,
            ..Chunk::default()
        }
    }

    /// Writes a range of the chunk again, as one run.
    async fn rewrite(&mut self, mut download: Download, range: Range<u64>) -> Result<()> {
        self.shared.count("extents_coalesced");
        self.place(true).await?;
        let mut at = range.start;
        while let Some(piece) = download.try_next().await? {
            let mut data = &piece[..];
            while !data.is_empty() {
                let staged = self.stage(at, data, Some(range.end - at)).await?;
                at += staged as u64;
                data = &data[staged..];
            }
        }
        drop(download);
        self.place(true).await
    }
}

/// If there are too many extents, the range of the neighbours that cost least to write again.
fn crowded_range(state: &State, extents: &[Extent]) -> Option<Range<u64>> {
    let length: u64 = extents.iter().map(|extent| extent.length).sum();
    let extent_bytes = EXTENT_BYTES.min(state.segment_payload_bytes() / 8);
    if extents.len() <= (EXTENTS_FREE + (length / extent_bytes) as usize).min(state.extents_max()) {
        return None;
    }
    let ranges = extents
        .windows(COALESCED_EXTENTS)
        .map(|run| run[0].at..run[COALESCED_EXTENTS - 1].range().end);
    ranges.min_by_key(|range| range.end - range.start)
}
