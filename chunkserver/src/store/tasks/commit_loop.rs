//! The task that moves writes on: it takes in what the drives have done, keeps the commit
//! interval, and spills uploads that hold memory which others need.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use crate::queue::FlushSpacing;
use crate::runtime::memory::Use;
use crate::runtime::worker::Worker;
use crate::store::engine::Engine;
use crate::store::engine::Staging;
use crate::store::ids::{EntryNumber, UploadId};
use crate::store::shared::Shared;

/// While writes keep coming, buffered ones become durable within this many commit intervals.
/// Each flush costs a rotating drive a revolution.
const BUSY_TICKS_MAX: u32 = 10;
/// Memory counts as short for this long, because its line empties for a moment after each burst.
const SHORTAGE_LASTS: Duration = Duration::from_secs(1);

pub async fn run(shared: Arc<Shared>, worker: Worker) {
    let period = shared
        .config
        .settings
        .commit_interval
        .clamp(Duration::from_millis(10), Duration::from_secs(1));
    let mut next_tick = None;
    let mut busy_ticks = 0;
    let mut short_until = Instant::now();
    let mut last_seen = EntryNumber::default();
    loop {
        let round = worker.begin();
        let is_tick = next_tick.take_if(|&mut at| at <= Instant::now()).is_some();
        if shared.memory.is_short() {
            short_until = Instant::now() + SHORTAGE_LASTS;
        }
        let is_memory_short = Instant::now() < short_until;
        let has_backlog = shared.step(|engine| {
            engine.progress();
            let spacing = flush_spacing(engine, is_memory_short);
            shared.queues.set_flush_spacing(spacing);
            if is_tick {
                let last = engine.journal().last();
                let is_idle = std::mem::replace(&mut last_seen, last) == last
                    && shared.writing_bytes.load(Ordering::Relaxed) == 0;
                busy_ticks = if is_idle {
                    0
                } else {
                    (busy_ticks + 1) % BUSY_TICKS_MAX
                };
                if busy_ticks == 0 {
                    engine.want_all_durable();
                }
                engine.release_retired();
            }
            engine.has_backlog()
        });
        if is_tick {
            spill_idle(&shared);
        }
        relieve_memory(&shared);
        if has_backlog {
            tokio::task::yield_now().await;
        }
        if shared.keeps_ticking(is_tick) {
            next_tick.get_or_insert(Instant::now() + period);
        }
        drop(round);
        tokio::select! {
            biased;
            () = shared.queues.progressed.notified() => {}
            () = async { sleep_until(next_tick.unwrap_or_else(Instant::now)).await }, if next_tick.is_some() => {}
        }
    }
}

fn flush_spacing(engine: &Engine, is_memory_short: bool) -> FlushSpacing {
    if !engine.drives().is_wide() {
        FlushSpacing::Long
    } else if is_memory_short || engine.paces_writers() {
        FlushSpacing::Medium
    } else {
        FlushSpacing::Short
    }
}

fn uploads(shared: &Shared) -> Vec<(UploadId, Arc<Mutex<Staging>>)> {
    shared.look(|engine| engine.uploads().stagings())
}

fn spill_idle(shared: &Arc<Shared>) {
    for (id, staging) in uploads(shared) {
        let mut staging = staging.lock();
        let is_idle = staging
            .idle_since
            .is_some_and(|since| since.elapsed() >= Duration::from_secs(1));
        if is_idle
            && staging.bytes() > 0
            && shared.quiet_step(|engine| engine.should_write(&staging, false))
        {
            staging.cut();
            shared.quiet_step(|engine| engine.spill(id, &mut staging));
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
    // Paced writers place their bytes in turn, and the cleaner keeps the drives busy meanwhile.
    if !is_needed() || shared.paced_writers.try_lock().is_err() {
        return;
    }
    shared.quiet_step(Engine::seal_all);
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
        if !staging.pieces.is_empty() && !shared.quiet_step(|engine| engine.spill(id, &mut staging))
        {
            return;
        }
    }
}
