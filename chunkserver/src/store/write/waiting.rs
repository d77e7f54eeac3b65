//! Waiting out what blocks a write. These waits run within [`Shared::while_open`], which ends them.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::Instant;

use crate::store::engine::{Blocked, Durable, Engine};
use crate::store::errors::closed;
use crate::store::index::Fetched;
use crate::store::pages::RangeReader;
use crate::store::shared::Shared;
use crate::{Error, ErrorKind, Result};

/// The longest that a write is blocked while a drive fails again and again. Such a drive is always
/// about to take writes, and the cleaner's rounds on it can succeed and yet make no room.
const FAULTY_WAIT_MAX: Duration = Duration::from_secs(300);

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

fn check_may_wait(engine: &Engine, waited: Duration) -> Result<()> {
    if let Some(error) = engine.checkpoints().stuck() {
        return Err(error.clone());
    } else if waited >= FAULTY_WAIT_MAX && engine.drives().any_is_recovering() {
        return Err(engine
            .drives()
            .unavailable("a drive keeps failing, and the write cannot go around it"));
    }
    Ok(())
}

/// Repeats an attempt until nothing blocks it. The attempt must take only quiet steps, or two
/// blocked calls would wake each other for ever.
pub async fn retry<T>(
    shared: &Arc<Shared>,
    mut attempt: impl FnMut(&Fetched) -> Result<T, Blocked>,
) -> Result<T> {
    let mut space_wait = None;
    let mut first_blocked = None;
    let mut ranges = RangeReader::new(shared, 1);
    loop {
        let changed = shared.next_change();
        let outcome = attempt(&ranges.fetched);
        if !matches!(outcome, Err(Blocked::Unread(_))) {
            ranges.open_gate();
        }
        match outcome {
            Ok(done) => return Ok(done),
            Err(Blocked::Unread(unread)) => {
                ranges.fetch(unread).await?;
                continue;
            }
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
        let waited = first_blocked.get_or_insert_with(Instant::now).elapsed();
        shared.look(|engine| check_may_wait(engine, waited))?;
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

#[cfg(test)]
mod tests {
    use tokio::time::sleep;

    use super::*;
    use crate::device::sim::{Fault, SimRack, SimSpec};
    use crate::{FormatOptions, PutOptions, Store, StoreOptions};

    #[tokio::test(start_paused = true)]
    async fn a_blocked_write_gives_up_only_once_a_drive_keeps_failing() {
        let rack = SimRack::new(1);
        for drive in 0..8 {
            rack.add(drive.to_string(), SimSpec::new(32, 1 << 20));
        }
        Store::format(rack.clone(), FormatOptions::new())
            .await
            .unwrap();
        let store = Store::open(rack.clone(), StoreOptions::new())
            .await
            .unwrap();
        let began = Instant::now();
        let trouble = async {
            sleep(2 * FAULTY_WAIT_MAX).await;
            rack.drive("0").inject_at_rate(Fault::WriteError, 1.0);
            store.put("key", "bytes", PutOptions::new()).await.unwrap();
            sleep(FAULTY_WAIT_MAX).await;
        };
        let blocked = retry::<()>(store.shared(), |_| Err(Blocked::Soon));
        let error = tokio::select! {
            outcome = blocked => outcome.unwrap_err(),
            () = trouble => panic!("the write waits for ever"),
        };
        assert!(error.to_string().contains("keeps failing"), "{error}");
        assert!(began.elapsed() >= 2 * FAULTY_WAIT_MAX);
    }
}
