//! Finding out which chunks a stripe that cannot be decoded has taken with it, or exposed.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryStreamExt;

use super::scrub_segment;
use crate::ErrorKind;
use crate::format::Chunk;
use crate::store::read::{Download, Purpose};
use crate::store::shared::Shared;

pub(super) async fn run(shared: Arc<Shared>) {
    loop {
        let suspects = shared
            .until(|state| {
                let is_judging = !state.segments.suspect.is_empty();
                state.changed |=
                    std::mem::replace(&mut state.repair.judging, is_judging) != is_judging;
                is_judging.then(|| state.segments.suspect.clone())
            })
            .await;
        for &id in &suspects {
            // Reading chunks shows only the holes that have taken one.
            if shared.step(|state| state.segments.unscrubbed.remove(&id)) {
                scrub_segment(&shared, id).await;
            }
        }
        judge(&shared, &suspects, false).await;
        shared.step(|state| state.segments.suspect.retain(|id| !suspects.contains(id)));
    }
}

/// Reads every chunk that has bytes in the segments, and marks it as lost or not. With
/// `absent_is_lost`, drives that are away are not waited for.
pub(in crate::store) async fn judge(
    shared: &Arc<Shared>,
    segments: &BTreeSet<u64>,
    absent_is_lost: bool,
) {
    let index = shared.state().catalog.index.clone();
    let affected = index
        .select(|chunk| {
            chunk
                .extents
                .iter()
                .any(|extent| segments.contains(&extent.segment))
        })
        .await;
    drop(index);
    for key in affected.chunks_from("").map(|chunk| chunk.key) {
        judge_chunk(shared, &key, absent_is_lost).await;
    }
    forget_empty_holes(shared, segments).await;
}

/// Reads on past a segment that waits for a drive, since a later one may be beyond repair.
async fn judge_chunk(shared: &Arc<Shared>, key: &str, absent_is_lost: bool) {
    let mut from = Some(0);
    while let Some(start) = from {
        let read = shared.step(|state| {
            let chunk = state.catalog.index.get(key)?;
            let rest = start.min(chunk.length)..chunk.length;
            let download = Download::start(shared, state, chunk.clone(), rest, Purpose::Verdict);
            Some((download, chunk))
        });
        let Some((download, chunk)) = read else {
            return;
        };
        let mut at = start;
        let counted = download.map_ok(|piece| at += piece.len() as u64);
        let is_lost = match counted.try_collect::<()>().await {
            Ok(()) if start > 0 => return,
            Err(error) if error.kind() != ErrorKind::DataLoss && !absent_is_lost => {
                from = start_of_next_segment(&chunk, at);
                continue;
            }
            outcome => outcome.is_err(),
        };
        return shared.step(|state| state.set_lost(&chunk, is_lost));
    }
}

/// The first byte of the chunk after `at` that lies in another segment.
fn start_of_next_segment(chunk: &Chunk, at: u64) -> Option<u64> {
    let mut rest = (chunk.extents.iter()).skip_while(|extent| extent.range().end <= at);
    let segment = rest.next()?.segment;
    Some(rest.find(|extent| extent.segment != segment)?.at)
}

/// Keeps the holes that expose a chunk, and those that an unfinished write may yet put one in.
async fn forget_empty_holes(shared: &Arc<Shared>, segments: &BTreeSet<u64>) {
    let (index, holes, mut kept) = shared.step(|state| {
        let holes = state.segments.holes.clone();
        holes.segments().for_each(|id| state.close_and_flush(id));
        (state.catalog.index.clone(), holes, state.held_segments())
    });
    if holes.is_empty() {
        return;
    }
    for chunk in index.chunks_from("") {
        kept.extend(holes.exposing(&chunk, shared.shape.k));
        tokio::task::consume_budget().await;
    }
    shared.step(|state| {
        for id in holes.segments().filter(|id| segments.contains(id)) {
            // One that has grown meanwhile stays too.
            if !kept.contains(&id) && state.segments.holes.of(id) == holes.of(id) {
                state.segments.holes.forget(id);
            } else {
                state.want_checkpoint();
            }
        }
        state.changed = true;
    });
}
