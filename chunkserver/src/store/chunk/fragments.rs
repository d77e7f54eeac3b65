//! How many extents a chunk may have, and which of them to write again as one run.

use std::ops::Range;

use super::extent::Extent;
use super::version::Chunk;

/// Past a limit, this many neighbouring extents are written again as one.
pub const COALESCED_EXTENTS: usize = 16;
/// A chunk may have this many extents whatever its length.
const EXTENTS_FREE: usize = 32;
/// On top of those, an upload may leave one for each of these lengths, and an edit one for each of these.
const UPLOAD_EXTENT_BYTES: u64 = 4 << 20;
const EDIT_EXTENT_BYTES: u64 = 64 << 10;
/// A window of an edited chunk reads well with this many extents, plus one for each of these lengths.
const WINDOW_EXTENTS_FREE: usize = 4;
const WINDOW_EXTENT_BYTES: u64 = 8 << 20;

/// The limits of one pool. Small zones cut chunks into shorter extents, so they allow more.
#[derive(Clone, Copy)]
pub struct ExtentLimits {
    pub segment_bytes: u64,
    /// The most that a chunk may have, so that its entry fits a stripe.
    pub extents_max: usize,
    /// Fragmented chunks are written again in windows of this length.
    pub window_bytes: u64,
}

fn span(extents: &[Extent]) -> Range<u64> {
    extents[0].at..extents[extents.len() - 1].range().end
}

fn total_bytes(extents: &[Extent]) -> u64 {
    extents.iter().map(|extent| extent.length).sum()
}

impl ExtentLimits {
    fn allowed(self, length: u64, extent_bytes: u64) -> usize {
        let extent_bytes = extent_bytes.min(self.segment_bytes / 8);
        (EXTENTS_FREE + (length / extent_bytes) as usize).min(self.extents_max)
    }

    /// Whether uploads could have left this many extents in a chunk of any length.
    pub fn is_few(extents: usize) -> bool {
        extents <= EXTENTS_FREE
    }

    /// How many extents an edit may leave in a chunk of `length`.
    pub fn after_edit(self, length: u64) -> usize {
        self.allowed(length, EDIT_EXTENT_BYTES)
    }

    /// If an upload has too many extents, the neighbours that cost least to write again.
    pub fn crowded_range(self, extents: &[Extent]) -> Option<Range<u64>> {
        if extents.len() <= self.allowed(total_bytes(extents), UPLOAD_EXTENT_BYTES) {
            return None;
        }
        let ranges = extents.windows(COALESCED_EXTENTS).map(span);
        ranges.min_by_key(|range| range.end - range.start)
    }

    /// Runs of neighbours that do not overlap and have no gap, the cheapest to write again first.
    pub fn cheapest_runs(extents: &[Extent]) -> Vec<Range<u64>> {
        let stretches = extents.chunk_by(|extent, next| extent.range().end == next.at);
        let runs = stretches.flat_map(|stretch| stretch.chunks_exact(COALESCED_EXTENTS));
        let mut ranges: Vec<_> = runs.map(span).collect();
        ranges.sort_by_key(|range| range.end - range.start);
        ranges
    }

    /// The first window of a chunk, from the offset `from` on, that is in too many extents.
    pub fn fragmented_window(self, chunk: &Chunk, from: u64) -> Option<Range<u64>> {
        let mut starts = (from..chunk.length).step_by(self.window_bytes as usize);
        starts.find_map(|start| {
            let window = start..chunk.length.min(start + self.window_bytes);
            let allowed =
                WINDOW_EXTENTS_FREE + ((window.end - start) / WINDOW_EXTENT_BYTES) as usize;
            let stored = chunk
                .extents_in(window.clone())
                .filter(|extent| !extent.is_zeros());
            (stored.count() > allowed).then_some(window)
        })
    }
}
