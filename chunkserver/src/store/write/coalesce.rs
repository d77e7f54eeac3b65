//! Finding the short neighbouring extents that an upload should write again as one run.

use std::ops::Range;
use std::sync::Arc;

use crate::store::chunk::{COALESCED_EXTENTS, Chunk, Extent, ExtentLimits, overlay};
use crate::store::ids::{EntryNumber, UploadId};
use crate::store::journal::View;
use crate::store::read::{Download, Purpose};
use crate::store::shared::Shared;

/// An append to a chunk that edits have cut up rewrites this many runs, and leaves the rest.
const APPEND_RUNS_MAX: usize = 4;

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
        let range = engine
            .capacity()
            .extent_limits()
            .crowded_range(&extents[own..])?;
        let draft = Chunk {
            key: key.into(),
            extents: extents.into(),
            ..Chunk::default()
        };
        Some((
            Download::start(shared, engine, draft, range.clone(), Purpose::Internal),
            range,
        ))
    })
}

/// The chunk that an append adds to, with the ranges that have been written again as one extent each.
pub struct BaseCoalescing {
    base: Chunk,
    runs: usize,
}

impl BaseCoalescing {
    /// `None` if the chunk has few extents, or is not `length` long.
    pub fn begin(shared: &Arc<Shared>, key: &str, length: u64) -> Option<Self> {
        let base = shared.quiet_step(|engine| {
            let latest = engine.latest(key);
            let durable = engine
                .index()
                .get(key)
                .map_or(0, |chunk| chunk.extents.len());
            let may_be_crowded =
                !ExtentLimits::is_few(durable + latest.pending) && latest.unseen.is_none();
            // Resolving writes the key's buffered appends, so it is not done for each of them.
            let is_time = latest.pending.is_multiple_of(COALESCED_EXTENTS / 2);
            (may_be_crowded && is_time).then(|| engine.resolve(key, View::Readers))?
        });
        base.filter(|base| base.length == length && !base.lost)
            .map(|base| Self { base, runs: 0 })
    }

    pub fn version(&self) -> EntryNumber {
        self.base.version
    }

    /// `None` once the extents are within the limit, or if the chunk has changed.
    pub fn next_crowded_range(&mut self, shared: &Arc<Shared>) -> Option<Crowded> {
        self.runs += 1;
        let base = &mut self.base;
        shared.quiet_step(|engine| {
            let limits = engine.capacity().extent_limits();
            let goes_on =
                self.runs <= APPEND_RUNS_MAX || base.extents.len() > limits.after_edit(base.length);
            let range = limits.crowded_range(&base.extents).filter(|_| goes_on)?;
            let current = engine
                .resolve(&base.key, View::Readers)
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
                Download::start(shared, engine, current, range.clone(), Purpose::Internal),
                range,
            ))
        })
    }
}
