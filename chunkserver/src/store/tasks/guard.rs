//! What giving up a drive would cost, and refusing that unless the operator accepts it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use crate::naming::name_chunks;
use crate::store::chunk::{Chunk, Extent};
use crate::store::engine::Engine;
use crate::store::errors::ruled_out;
use crate::store::ids::SegmentId;
use crate::store::pages::GroupReader;
use crate::store::segments::{Member, Segment};
use crate::store::shared::Shared;
use crate::store::units::size;
use crate::{DriveId, OnLoss, Result};

/// One step looks at this many of the drive's segments.
const STEP_SEGMENTS_MAX: usize = 1024;
/// The count ends at this many chunks.
const COUNTED_MAX: usize = 10_000;

/// What has too few shards without some drive.
#[derive(Default)]
pub struct Cost {
    /// By key, with their lengths.
    chunks: BTreeMap<String, u64>,
    /// Pages of the index are among it.
    has_pages: bool,
}

/// Whether a segment has too few members up to `end` without drive `id` and the missing ones.
fn is_short(engine: &Engine, segment: &Segment, end: u64, id: DriveId) -> bool {
    let is_left = |member: &&Member| {
        let drive = engine.drives().at(member.place);
        member.valid >= end && drive.is_some_and(|drive| drive.votes() && drive.id() != id)
    };
    let layout = segment.layout();
    layout.members.iter().filter(is_left).count() < layout.data_shards
}

fn is_at_stake(engine: &Engine, chunk: &Chunk, segment: SegmentId, id: DriveId) -> bool {
    let k = engine.config().first_k;
    let lacks_shards = |extent: &Extent| {
        let end = extent.zone_range(k).end;
        engine.segments().holes().touches(extent, k)
            || (engine.segments().get(segment))
                .is_some_and(|segment| is_short(engine, segment, end, id))
    };
    let mut extents = chunk.extents.iter();
    !chunk.lost && extents.any(|extent| extent.segment == segment && lacks_shards(extent))
}

/// The next few segments of a drive from `first` on, each with whether it may need the drive.
fn next_segments(engine: &Engine, id: DriveId, first: SegmentId) -> Vec<(SegmentId, bool)> {
    let drive = engine.drives().get(id).into_iter();
    let ids = drive.flat_map(|drive| drive.members().segments_from(first));
    let judge = |segment: &Segment| {
        let has_holes = !engine.segments().holes().of(segment.id()).is_empty();
        let needs_drive = has_holes || is_short(engine, segment, segment.length(), id);
        (
            segment.id(),
            needs_drive && !engine.segments().is_checkpoint(segment.id()),
        )
    };
    let segments = ids.filter_map(|id| engine.segments().get(id));
    segments.take(STEP_SEGMENTS_MAX).map(judge).collect()
}

impl Cost {
    /// Finds the chunks that the drives which are present could not restore without the drive `id`.
    pub async fn of_giving_up(shared: &Arc<Shared>, id: DriveId) -> Self {
        let mut cost = Self::default();
        let mut first = SegmentId::default();
        while let segments = shared.look(|engine| next_segments(engine, id, first))
            && let Some(&(last, _)) = segments.last()
        {
            first = last.next();
            for (segment, _) in segments.into_iter().filter(|&(_, needs_drive)| needs_drive) {
                cost.add_segment(shared, segment, id).await;
            }
            tokio::task::consume_budget().await;
        }
        cost
    }

    async fn add_segment(&mut self, shared: &Arc<Shared>, segment: SegmentId, id: DriveId) {
        self.has_pages |= shared.look(|engine| engine.index().holds_pages(segment));
        let mut chunks = GroupReader::of_segment(shared, segment);
        while self.chunks.len() < COUNTED_MAX {
            let next = chunks.next().await;
            // The index has lost pages already, or needs a drive that is missing.
            self.has_pages |= next.is_err();
            let Ok(Some((chunk, _))) = next else {
                return;
            };
            if shared.look(|engine| is_at_stake(engine, &chunk, segment, id)) {
                self.chunks.insert(chunk.key, chunk.length);
            }
        }
    }

    /// Refuses to fail the drive `id`, in the change called `what`, if that gives data up.
    pub fn check(&self, engine: &Engine, id: DriveId, what: &str, on_loss: OnLoss) -> Result<()> {
        let drives = engine.drives();
        let drive = drives.find(id)?;
        if drive.is_failed() {
            return Ok(());
        }
        let instead = if drive.is_present() {
            "drain or replace it instead"
        } else {
            "bring the missing drives back"
        };
        if drive.votes() && drives.quorum_margin() <= 0 {
            return Err(ruled_out(format!(
                "{what} would leave too few drives for the pool to open; {instead}"
            )));
        }
        if self.has_pages || !self.chunks.is_empty() {
            on_loss.permit(format_args!("{what} would give up {self}"), instead)
        } else if drive.is_present() && engine.failures_tolerated() == 0 {
            let cost = "the pool tolerates no failure now, so the latest writes could be lost";
            on_loss.permit(format_args!("{what} is not safe: {cost}"), instead)
        } else {
            Ok(())
        }
    }
}

impl fmt::Display for Cost {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let count = self.chunks.len();
        if self.has_pages {
            write!(
                f,
                "pages of the index, which `recover` would have to build again"
            )?;
            if count == 0 {
                return Ok(());
            }
            write!(f, ", and ")?;
        }
        let at_least = if count >= COUNTED_MAX || self.has_pages {
            "at least "
        } else {
            ""
        };
        let noun = if count == 1 { "chunk" } else { "chunks" };
        let bytes = size(self.chunks.values().sum());
        let names = name_chunks(self.chunks.keys().map(String::as_str));
        write!(
            f,
            "{at_least}{count} {noun} ({bytes}), of which the other drives that are present \
             hold too few shards (a small one survives if its own bytes lie on them): {names}"
        )
    }
}
