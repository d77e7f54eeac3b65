//! Finding out which chunks a stripe that cannot be decoded has taken with it, or exposed.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryStreamExt;

use super::verify::verify_segment;
use crate::runtime::worker::Worker;
use crate::store::chunk::Chunk;
use crate::store::drives::Drive;
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::index::KeyPin;
use crate::store::pages::{GroupReader, make_room};
use crate::store::read::{Download, Purpose};
use crate::store::segments::Segment;
use crate::store::shared::Shared;
use crate::{DriveId, ErrorKind, Result};

/// This many segments are checked together, so that a chunk in several of them is read once.
const SEGMENTS_AT_ONCE: usize = 64;
/// One step looks at this many segments for a drive that is back.
const REVIEWED_SEGMENTS_MAX: usize = 1024;

pub async fn run(shared: Arc<Shared>, worker: Worker) {
    loop {
        let next = |engine: &mut Engine| {
            let suspects = engine.segments().holes().suspects();
            (!suspects.is_empty() || engine.drives().unreviewed_drive().is_some())
                .then(|| suspects.iter().copied().take(SEGMENTS_AT_ONCE).collect())
        };
        let suspects: BTreeSet<SegmentId> = shared.until(next).await;
        let _round = worker.begin();
        review_drives(&shared).await;
        for &id in &suspects {
            // Reading chunks shows only the holes that have taken one.
            if shared.step(|engine| engine.take_unscrubbed(id)) {
                verify_segment(&shared, id).await;
            }
        }
        let checked = check_chunks(&shared, &suspects, false).await;
        match &checked {
            Ok(()) => worker.clear_failure(),
            Err(error) => worker.fail(error),
        }
        shared.step(|engine| {
            for &id in &suspects {
                engine.clear_suspect(id);
                // Its holes stay, and it is checked again once a drive is back.
                if checked.is_err() {
                    engine.note_unjudged(id);
                }
            }
        });
    }
}

/// Has the lost chunks read again, for each drive that has just been opened.
async fn review_drives(shared: &Arc<Shared>) {
    while let Some(drive) = shared.look(|engine| engine.drives().unreviewed_drive()) {
        let mut first = SegmentId::default();
        shared
            .in_steps(|engine| review_some(engine, drive, &mut first))
            .await;
    }
}

/// Reviews a few segments, from `first` on. Returns true once none is left. It goes through all,
/// because a rebuild that has used the drive may have moved its members elsewhere by now.
fn review_some(engine: &mut Engine, id: DriveId, first: &mut SegmentId) -> bool {
    let has_losses = engine.index().lost_count() > 0;
    let is_failed = engine.drives().get(id).is_some_and(Drive::is_failed);
    let needs_drive = |segment: &Segment| {
        let mut places = segment
            .layout()
            .members
            .iter()
            .filter_map(|member| member.place);
        is_failed && places.any(|place| place.drive == id)
    };
    let segments = engine
        .segments()
        .iter_from(*first)
        .take_while(|_| has_losses);
    let segments = segments.map(|segment| (segment.id(), needs_drive(segment)));
    let segments: Vec<_> = segments.take(REVIEWED_SEGMENTS_MAX).collect();
    for &(segment, needs_drive) in &segments {
        *first = segment.next();
        match engine.index().has_lost_chunks_in(segment) {
            true if needs_drive => engine.expose_segment(segment),
            true => engine.note_suspect(segment),
            false => {}
        }
    }
    if segments.is_empty() {
        engine.mark_reviewed(id);
    }
    segments.is_empty()
}

/// Reads every chunk that has bytes in the segments, and marks it as lost or not. With
/// `missing_is_lost`, drives that are missing are not waited for. It fails if the index cannot be read.
pub async fn check_chunks(
    shared: &Arc<Shared>,
    segments: &BTreeSet<SegmentId>,
    missing_is_lost: bool,
) -> Result<()> {
    for &id in segments {
        let mut chunks = GroupReader::of_segment(shared, id);
        while let Some((chunk, pin)) = chunks.next().await? {
            // A chunk is read for the first of the segments that holds bytes of it.
            let holders = chunk.extents.iter().map(|extent| extent.segment);
            if holders.filter(|holder| segments.contains(holder)).min() == Some(id) {
                make_room(shared).await?;
                check_chunk(shared, &pin, missing_is_lost).await;
            }
        }
    }
    for &id in segments {
        forget_holes_if_empty(shared, id).await?;
    }
    Ok(())
}

/// Reads on past a segment that waits for a drive, since a later one may be beyond repair.
async fn check_chunk(shared: &Arc<Shared>, pin: &KeyPin, missing_is_lost: bool) {
    let mut from = Some(0);
    while let Some(start) = from {
        let read = shared.look(|engine| {
            let chunk = pin.chunk()?;
            let rest = start.min(chunk.length)..chunk.length;
            Some((
                Download::start(shared, engine, chunk.clone(), rest, Purpose::LossCheck),
                chunk,
            ))
        });
        let Some((download, chunk)) = read else {
            return;
        };
        let mut at = start;
        let counted = download.map_ok(|piece| at += piece.len() as u64);
        let is_lost = match counted.try_collect::<()>().await {
            Ok(()) if start > 0 => return,
            Err(error) if error.kind() != ErrorKind::DataLoss && !missing_is_lost => {
                from = start_of_next_segment(&chunk, at);
                continue;
            }
            outcome => outcome.is_err(),
        };
        return shared.step(|engine| engine.set_lost(&chunk, is_lost));
    }
}

/// The first byte of the chunk after `at` that lies in another segment.
fn start_of_next_segment(chunk: &Chunk, at: u64) -> Option<u64> {
    let mut rest = (chunk.extents.iter()).skip_while(|extent| extent.range().end <= at);
    let segment = rest.next()?.segment;
    Some(rest.find(|extent| extent.segment != segment)?.at)
}

/// Keeps a segment's holes if they expose a chunk, or an unfinished write may yet put one in them.
/// Those among the index's pages stay until their part has been written again.
async fn forget_holes_if_empty(shared: &Arc<Shared>, id: SegmentId) -> Result<()> {
    let (holes, is_held) = shared.step(|engine| {
        let holes = engine.segments().holes().of(id).to_vec();
        if !holes.is_empty() {
            engine.close_and_flush(id);
        }
        (
            holes,
            engine.index().holds_pages(id) || engine.held_segments().contains(&id),
        )
    });
    if holes.is_empty() {
        return Ok(());
    }
    let is_exposed = |chunk: &Chunk| shared.look(|engine| engine.is_exposed_in(chunk, id));
    let is_kept = is_held || GroupReader::of_segment(shared, id).any(is_exposed).await?;
    shared.step(|engine| {
        // Holes that have grown meanwhile stay too.
        if !is_kept && engine.segments().holes().of(id) == holes {
            engine.forget_holes(id);
        } else {
            engine.want_checkpoint();
        }
    });
    Ok(())
}
