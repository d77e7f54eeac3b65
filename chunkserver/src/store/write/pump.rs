//! The task that moves writes on: it takes in what the drives have done, keeps the commit
//! interval, and spills uploads that hold memory which others need.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::Staging;
use crate::store::memory::Use;
use crate::store::shared::Shared;
use crate::store::state::State;

/// While writes keep coming, buffered ones become durable within this many commit intervals.
/// Each flush costs a rotating drive a revolution.
const BUSY_TICKS_MAX: u32 = 10;

pub(in crate::store) async fn pump(shared: Arc<Shared>) {
    let period = shared
        .shape
        .settings
        .commit_interval
        .clamp(Duration::from_millis(10), Duration::from_secs(1));
    let mut next_tick = None;
    let (mut busy_ticks, mut last_seen) = (0, 0);
    loop {
        let is_tick = next_tick.take_if(|&mut at| at <= Instant::now()).is_some();
        let ticking = shared.step(|state| {
            state.progress();
            if is_tick {
                let is_idle = std::mem::replace(&mut last_seen, state.log.last) == state.log.last
                    && shared.writing_bytes.load(Ordering::Relaxed) == 0;
                busy_ticks = if is_idle {
                    0
                } else {
                    (busy_ticks + 1) % BUSY_TICKS_MAX
                };
                if busy_ticks == 0 {
                    state.want_all_durable();
                }
                state.release_limbo();
                state.ticking = state.needs_ticks();
            }
            state.ticking
        });
        if is_tick {
            spill_idle(&shared);
        }
        relieve_memory(&shared);
        if ticking {
            next_tick.get_or_insert(Instant::now() + period);
        }
        tokio::select! {
            biased;
            () = shared.queues.progressed.notified() => {}
            () = async { sleep_until(next_tick.unwrap_or_else(Instant::now)).await }, if next_tick.is_some() => {}
        }
    }
}

fn uploads(shared: &Shared) -> Vec<(u64, Arc<Mutex<Staging>>)> {
    shared
        .state()
        .writers
        .iter()
        .map(|(&id, writer)| (id, writer.staging.clone()))
        .collect()
}

/// Places what an upload has staged, if it can be placed now.
fn spill(shared: &Arc<Shared>, id: u64, staging: &mut Staging) -> bool {
    shared.step(|state| {
        state.count("upload_spilled");
        let result = staging.with_run(state, id, State::place);
        state.cleaner_must_make_room(&result);
        result.is_ok() || staging.pieces.is_empty()
    })
}

fn spill_idle(shared: &Arc<Shared>) {
    for (id, staging) in uploads(shared) {
        let mut staging = staging.lock();
        let is_idle = staging
            .idle_since
            .is_some_and(|since| since.elapsed() >= Duration::from_secs(1));
        if is_idle && staging.bytes() > 0 && shared.step(|state| staging.is_due(state, false)) {
            staging.cut();
            spill(shared, id, &mut staging);
        }
    }
}

/// When memory is short the oldest upload gets what comes free. Only if the drives are running
/// out of work are uploads cut short: whole stripes before partial ones, the oldest upload last.
fn relieve_memory(shared: &Arc<Shared>) {
    let memory = &shared.memory;
    let is_needed = || {
        let writing = shared.writing_bytes.load(Ordering::Relaxed);
        let cap = memory.cap(Use::Write);
        memory.is_short()
            && writing < cap / 4
            && memory.used(Use::Write).saturating_sub(writing) > cap / 2
    };
    if !is_needed() {
        return;
    }
    shared.step(State::seal_all);
    let mut uploads = uploads(shared);
    let oldest = uploads.first().map(|&(id, _)| id);
    uploads.sort_by_cached_key(|(id, staging)| {
        let staging = staging.lock();
        (
            Some(*id) == oldest,
            std::cmp::Reverse((staging.piece_bytes(), staging.bytes())),
        )
    });
    for (id, staging) in uploads {
        let mut staging = staging.lock();
        if !is_needed() {
            return;
        }
        if staging.pieces.is_empty() {
            staging.cut();
        }
        if !staging.pieces.is_empty() && !spill(shared, id, &mut staging) {
            return;
        }
    }
}
