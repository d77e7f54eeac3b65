//! Waiting out what blocks a write. These waits run within [`Shared::while_open`], which ends them.

use std::sync::Arc;

use crate::store::engine::{Blocked, Durable, Engine};
use crate::store::errors::closed;
use crate::store::shared::Shared;
use crate::{Error, ErrorKind, Result};

/// Tells the cleaner that a write waits for it, until this is dropped.
struct SpaceWait<'a> {
    shared: &'a Arc<Shared>,
    /// How often waiting writes had been refused when this one began to wait.
    refusals: u64,
}

impl<'a> SpaceWait<'a> {
    fn begin(shared: &'a Arc<Shared>) -> Self {
        let refusals = shared.quiet_step(|engine| {
            engine.begin_space_wait();
            engine.uploads().refusals()
        });
        Self { shared, refusals }
    }

    fn check_not_refused(&self) -> Result<()> {
        if self.shared.look(|engine| engine.uploads().refusals()) == self.refusals {
            return Ok(());
        }
        let message = "the pool is full: cleaning can free no more space for this write; delete \
                       chunks, or add a drive";
        Err(Error::new(ErrorKind::PoolFull, message))
    }
}

impl Drop for SpaceWait<'_> {
    fn drop(&mut self) {
        let _ = self.shared.try_step(|engine| {
            engine.end_space_wait();
            Ok(())
        });
    }
}

/// Repeats an attempt until nothing blocks it. The attempt must take only quiet steps, or two
/// blocked calls would wake each other for ever.
pub async fn retry<T>(
    shared: &Arc<Shared>,
    mut attempt: impl FnMut() -> Result<T, Blocked>,
) -> Result<T> {
    let mut space_wait = None;
    loop {
        let changed = shared.next_change();
        match attempt() {
            Ok(done) => return Ok(done),
            Err(Blocked::Refused(error)) => return Err(error),
            Err(Blocked::Entry(durable)) => {
                // The next attempt sees what became of the entry.
                let _ = durable.await;
                continue;
            }
            Err(Blocked::Space) => space_wait
                .get_or_insert_with(|| SpaceWait::begin(shared))
                .check_not_refused()?,
            Err(Blocked::Soon) => {}
        }
        shared
            .look(|engine| engine.checkpoints().stuck().cloned())
            .map_or(Ok(()), Err)?;
        changed.await;
    }
}

pub async fn wait(durable: Durable) -> Result<()> {
    durable.await.unwrap_or_else(|_| Err(closed()))
}

/// Waits for the checkpoint that records a change which has no entry.
pub async fn wait_for_checkpoint(shared: &Arc<Shared>) -> Result<()> {
    let saved = shared.checkpoint().await;
    saved.map_err(|error| error.with_kind(ErrorKind::Unavailable))
}

/// Waits for a writer's turn to place `bytes`, while the cleaner sets the pace.
pub async fn pace(shared: &Arc<Shared>, bytes: u64) {
    if bytes == 0 || !shared.look(Engine::paces_writers) {
        return;
    }
    let _first_in_line = shared.paced_writers.lock().await;
    for attempt in 0.. {
        let changed = shared.next_change();
        if shared.quiet_step(|engine| engine.let_write(bytes)) {
            break;
        } else if attempt == 0 {
            shared.events.count("writer_paced");
        }
        changed.await;
    }
}
