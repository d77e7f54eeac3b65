//! Writing chunks again that edits have cut into many extents, so that they read in one sweep.
//!
//! It makes moves as the cleaner does, so a chunk keeps its version. It works only while the
//! cleaner rests and a put would have room, and drops a move as soon as that changes.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use futures::TryStreamExt;
use tokio::time::sleep;

use super::cleaner::apply_move;
use crate::Lifetime;
use crate::format::Slot;
use crate::runtime::memory::Use;
use crate::runtime::worker::Worker;
use crate::store::chunk::Chunk;
use crate::store::engine::{Blocked, CleanerActivity, Engine, WriteRun};
use crate::store::ids::MoveId;
use crate::store::index::KeyPin;
use crate::store::pages::GroupReader;
use crate::store::read::{Download, Purpose};
use crate::store::segments::Lane;
use crate::store::shared::Shared;
use crate::store::stripe::Piece;

/// Runs of zeros this long stay as they are. Shorter ones are written out with their neighbours.
const KEPT_ZEROS_BYTES: u64 = 1 << 20;

pub async fn run(shared: Arc<Shared>, worker: Worker) {
    let Some(delay) = shared.config.settings.defragment_after else {
        return;
    };
    loop {
        let has_work = |engine: &Engine| engine.index().totals().fragmented_chunks > 0;
        if !shared.look(has_work) {
            worker.clear_failure();
        }
        shared.wait_for(has_work).await;
        sleep(delay).await;
        let due_micros = (shared.config.now_micros()).saturating_sub(delay.as_micros() as u64);
        let mut chunks = GroupReader::new(&shared, Slot::FRAGMENTED);
        while let Ok(Some((time, pin))) = chunks
            .next_pin()
            .await
            .inspect_err(|error| worker.fail(error))
            && time <= due_micros
        {
            shared.wait_for(may_work).await;
            defragment(&shared, &worker, &pin, due_micros).await;
        }
    }
}

fn may_work(engine: &Engine) -> bool {
    engine.reports().cleaner == CleanerActivity::Resting
        && engine.can_copy()
        && engine.drives().data_shards() == engine.config().k()
        && engine.space().has_room_for_clients()
}

/// Rewrites the fragmented windows of a chunk. After a failure, the next pass tries again.
async fn defragment(shared: &Arc<Shared>, worker: &Worker, pin: &KeyPin, due_micros: u64) {
    let _round = worker.begin();

    let mut from = 0;
    loop {
        let next = shared.quiet_step(|engine| {
            let chunk = pin.chunk();
            let chunk =
                chunk.filter(|chunk| chunk.fragmented && chunk.modified_micros <= due_micros)?;
            let Some(window) = engine
                .capacity()
                .extent_limits()
                .fragmented_window(&chunk, from)
            else {
                engine.note_defragmented(chunk);
                return None;
            };
            let download = Download::start(
                shared,
                engine,
                chunk.clone(),
                window.clone(),
                Purpose::Defragment,
            );
            Some((engine.begin_move(None), chunk, window, download))
        });
        let Some((id, chunk, window, download)) = next else {
            return;
        };
        from = window.end;
        let is_placed = tokio::select! {
            biased;
            () = shared.wait_for(|engine| !may_work(engine)) => false,
            placed = copy(shared, id, &chunk, pin, window, download) => placed.is_some(),
        };
        if !finish(shared, id, is_placed).await {
            // Giving way to the cleaner or to clients is no failure.
            if shared.look(may_work) {
                worker.fail("a fragmented chunk could not be written again");
            }
            return;
        }
        worker.clear_failure();
    }
}

async fn copy(
    shared: &Arc<Shared>,
    id: MoveId,
    chunk: &Chunk,
    pin: &KeyPin,
    window: Range<u64>,
    mut download: Download,
) -> Option<()> {
    let lane = Lane::Cleaner {
        number: 0,
        lifetime: Lifetime::Medium,
    };
    let mut run = WriteRun::for_move(id, 0, lane);
    let mut copied = Vec::<Range<u64>>::new();
    let mut end = window.start;
    while let Some(piece) = download.try_next().await.ok()? {
        let at = end;
        end += piece.len() as u64;
        let mut rest = chunk
            .extents
            .iter()
            .skip_while(|extent| extent.range().end <= at);
        if rest
            .next()
            .is_some_and(|extent| extent.is_zeros() && extent.length >= KEPT_ZEROS_BYTES)
        {
            continue;
        }
        match copied.last_mut() {
            Some(last) if last.end == at => last.end = end,
            _ => copied.push(at..end),
        }
        // A slice would keep its whole shard in memory.
        let data = Bytes::copy_from_slice(&piece);
        run.pieces.push_back(Piece {
            at,
            data,
            block_crcs: Vec::new(),
            permit: None,
        });
        place(shared, id, |engine| engine.place(&mut run)).await?;
    }
    place(shared, id, |engine| {
        engine.place_note(&mut run, chunk, pin, &copied)
    })
    .await
}

/// Takes a placing step, at the pace of the drives.
async fn place(
    shared: &Arc<Shared>,
    id: MoveId,
    mut step: impl FnMut(&mut Engine) -> Result<(), Blocked>,
) -> Option<()> {
    drop(
        shared
            .memory
            .take(Use::CleanerWrite, 1, shared.memory.ticket())
            .await,
    );
    let attempt = |engine: &mut Engine| {
        if engine.moves().has_failed(id) || !may_work(engine) {
            return Some(None);
        }
        match step(engine) {
            Err(Blocked::Soon) if engine.checkpoints().stuck().is_none() => None,
            outcome => Some(outcome.ok()),
        }
    };
    shared.until(attempt).await
}

/// Ends a move, and applies it if it `is_placed` and becomes durable. Returns whether it did.
async fn finish(shared: &Arc<Shared>, id: MoveId, is_placed: bool) -> bool {
    shared.step(|engine| engine.flush_move(id));
    let mut has_failed = !is_placed;
    let has_ended = |engine: &Engine| {
        has_failed |= engine.moves().has_failed(id);
        has_failed || engine.move_is_durable(id)
    };
    shared.wait_for(has_ended).await;
    if !has_failed {
        apply_move(shared, id).await;
    }
    drop(shared.step(|engine| engine.end_move(id)));
    !has_failed
}
