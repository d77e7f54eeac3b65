//! The last stage of a lane: waiting until copies are durable, and pointing the index at them.

use std::sync::Arc;

use tokio::sync::mpsc;

use crate::store::engine::Engine;
use crate::store::ids::{MoveId, SegmentId};
use crate::store::shared::Shared;

/// A move whose copies have all been placed and flushed.
pub struct Copied {
    pub victim: SegmentId,
    pub id: MoveId,
    /// A chunk could not be read, and stays where it is.
    pub has_skipped: bool,
    /// The move was given up, and must not be applied.
    pub is_stopped: bool,
    /// The victim has no further move.
    pub is_last: bool,
}

/// What became of a victim.
pub struct Outcome {
    pub victim: SegmentId,
    /// Every chunk that was read has moved.
    pub is_whole: bool,
    /// The segments that hold its copies.
    pub outputs: Vec<SegmentId>,
}

/// Points the chunks of a durable move at their copies, as fast as the index's tables take them.
pub async fn apply_move(shared: &Arc<Shared>, id: MoveId) {
    loop {
        shared.wait_for(|engine| !engine.awaits_table_room()).await;
        if shared.quiet_step(|engine| engine.apply_move(id)) {
            return;
        }
        tokio::task::yield_now().await;
    }
}

pub async fn finish(
    shared: &Arc<Shared>,
    mut moves: mpsc::Receiver<Copied>,
    mut conclude: impl FnMut(&mut Engine, Outcome),
) {
    // Of the present victim. Once one of its moves has failed, the later ones would free nothing.
    let mut has_failed = false;
    let mut is_whole = true;
    let mut outputs = Vec::new();
    while let Some(Copied {
        victim,
        id,
        has_skipped,
        is_stopped,
        is_last,
    }) = moves.recv().await
    {
        has_failed |= is_stopped;
        let has_ended = |engine: &Engine| {
            has_failed |= engine.moves().has_failed(id);
            has_failed || engine.move_is_durable(id)
        };
        shared.wait_for(has_ended).await;
        if !has_failed {
            apply_move(shared, id).await;
        }
        is_whole &= !has_failed && !has_skipped;
        let unapplied = shared.step(|engine| {
            let (written, unapplied) = engine.end_move(id);
            outputs.extend(written);
            if is_last {
                engine.remove_victim(victim);
                let is_whole = std::mem::replace(&mut is_whole, true);
                let outputs = std::mem::take(&mut outputs);
                conclude(
                    engine,
                    Outcome {
                        victim,
                        is_whole,
                        outputs,
                    },
                );
            }
            unapplied
        });
        has_failed &= !is_last;
        drop(unapplied);
    }
}
