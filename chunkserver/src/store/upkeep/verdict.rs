//! Finding out which chunks a stripe that cannot be decoded has taken with it.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::TryStreamExt;

use crate::store::read::{Download, Purpose};
use crate::store::shared::Shared;
use crate::{ErrorKind, Result};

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
        let read = shared.step(|state| {
            let chunk = state.catalog.index.get(&key)?;
            Some((
                Download::start(
                    shared,
                    state,
                    chunk.clone(),
                    0..chunk.length,
                    Purpose::Verdict,
                ),
                chunk,
            ))
        });
        let Some((download, chunk)) = read else {
            continue;
        };
        let outcome: Result<()> = download.try_for_each(|_| async { Ok(()) }).await;
        match outcome {
            Err(error) if error.kind() != ErrorKind::DataLoss && !absent_is_lost => {}
            outcome => shared.step(|state| state.set_lost(&chunk, outcome.is_err())),
        }
    }
}
