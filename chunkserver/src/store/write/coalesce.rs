//! Finding the short neighbouring extents that an upload should write again as one run.

use std::ops::Range;
use std::sync::Arc;

use crate::store::chunk::{Chunk, Extent, overlay};
use crate::store::ids::{EntryNumber, UploadId};
use crate::store::pool::Pool;
use crate::store::read::{Download, Purpose};
use crate::store::shared::Shared;

/// A chunk may have this many extents, plus one for each [`EXTENT_BYTES`] of its length.
const EXTENTS_FREE: usize = 32;
const EXTENT_BYTES: u64 = 4 << 20;
/// Past that limit, the shortest run of this many is written again as one.
const COALESCED_EXTENTS: usize = 16;

/// A range of the chunk to write again, and its bytes.
type Crowded = (Download, Range<u64>);

/// The range to write again among the extents that an upload has made from `start` on.
pub fn own_crowded_range(
    shared: &Arc<Shared>,
    id: UploadId,
    key: &str,
    start: u64,
) -> Option<Crowded> {
    shared.look(|engine| {
        let extents = engine.uploads().extents_of(id);
        let own = extents.partition_point(|extent| extent.at < start);
        let range = crowded_range(engine.pool(), &extents[own..])?;
        let draft = Chunk {
            key: key.into(),
            extents: extents.into(),
            ..Chunk::default()
        };
        Some((
            Download::start(
                shared,
                engine.pool(),
                draft,
                range.clone(),
                Purpose::Internal,
            ),
            range,
        ))
    })
}

/// The chunk that an append adds to, with the ranges that have been written again as one extent each.
pub struct BaseCoalescing(Chunk);

impl BaseCoalescing {
    /// `None` if the chunk has few extents, or is not `length` long.
    pub fn begin(shared: &Arc<Shared>, key: &str, length: u64) -> Option<Self> {
        let base = shared.quiet_step(|engine| {
            let latest = engine.latest(key);
            let durable = engine
                .catalog()
                .get(key)
                .map_or(0, |chunk| chunk.extents.len());
            let may_be_crowded = durable + latest.pending > EXTENTS_FREE && latest.unseen.is_none();
            // Resolving writes the key's buffered appends, so it is not done for each of them.
            let is_time = latest.pending.is_multiple_of(COALESCED_EXTENTS / 2);
            (may_be_crowded && is_time).then(|| engine.resolve(key))?
        });
        base.filter(|base| base.length == length && !base.lost)
            .map(Self)
    }

    pub fn version(&self) -> EntryNumber {
        self.0.version
    }

    /// `None` once the extents are within the limit, or if the chunk has changed.
    pub fn next_crowded_range(&mut self, shared: &Arc<Shared>) -> Option<Crowded> {
        let base = &mut self.0;
        shared.quiet_step(|engine| {
            let range = crowded_range(engine.pool(), &base.extents)?;
            let current = engine
                .resolve(&base.key)
                .filter(|chunk| chunk.version == base.version)?;
            overlay(
                &mut base.extents,
                Extent {
                    at: range.start,
                    length: range.end - range.start,
                    ..Extent::default()
                },
            );
            Some((
                Download::start(
                    shared,
                    engine.pool(),
                    current,
                    range.clone(),
                    Purpose::Internal,
                ),
                range,
            ))
        })
    }
}

/// If there are too many extents, the range of the neighbours that cost least to write again.
fn crowded_range(pool: &Pool, extents: &[Extent]) -> Option<Range<u64>> {
    let length: u64 = extents.iter().map(|extent| extent.length).sum();
    let extent_bytes = EXTENT_BYTES.min(pool.segment_bytes() / 8);
    if extents.len() <= (EXTENTS_FREE + (length / extent_bytes) as usize).min(pool.extents_max()) {
        return None;
    }
    let ranges = extents
        .windows(COALESCED_EXTENTS)
        .map(|run| run[0].at..run[COALESCED_EXTENTS - 1].range().end);
    ranges.min_by_key(|range| range.end - range.start)
}
