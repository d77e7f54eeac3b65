//! The operator's change of the pool's code, and waiting for its conversion.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use crate::store::engine::Engine;
use crate::store::errors::ruled_out;
use crate::store::shared::Shared;
use crate::store::target::Target;
use crate::{ErrorKind, OnLoss, Result};

/// A change that waits for free segments is refused if the cleaner gains none for this long.
const PATIENCE: Duration = Duration::from_secs(300);

/// Keeps the cleaner at making room for a new code, until it is dropped.
struct RoomWanted<'a>(&'a Arc<Shared>);

impl Drop for RoomWanted<'_> {
    fn drop(&mut self) {
        let _ = self.0.try_step(|engine| {
            engine.await_segments(0);
            Ok(())
        });
    }
}

/// Makes the change if the pool has the room for it. Otherwise returns the segments that it lacks.
fn try_change(engine: &mut Engine, target: Target, on_loss: OnLoss) -> Result<u64> {
    if engine.config().target() == target {
        return Ok(0);
    }
    let lacking = engine.check_target(target, on_loss)?;
    engine.await_segments(lacking);
    if lacking == 0 {
        engine.set_target(target);
    }
    Ok(lacking)
}

/// Gives the pool another code, and waits until that is durable.
pub async fn set_code(shared: &Arc<Shared>, k: usize, m: usize, on_loss: OnLoss) -> Result<()> {
    let target = Target::new(k, m, &shared.config.settings, shared.config.memory_budget)?;
    let wanted = RoomWanted(shared);
    let mut most_free = None;
    loop {
        let turn = shared.drive_changes.lock().await;
        let (lacking, free) =
            shared.step(|engine| (try_change(engine, target, on_loss), engine.space().free));
        if lacking? == 0 {
            drop(wanted);
            shared.checkpoint().await?;
            tracing::info!(command = "code", "the pool's code is now {k}+{m}");
            return Ok(());
        }
        drop(turn);
        if most_free.is_none() {
            // Only the segments that are closed can be cleaned.
            shared.step(|engine| engine.close_where(|_| true));
            shared.checkpoint().await?;
        }
        let most_free = *most_free.insert(most_free.unwrap_or(0).max(free));
        let has_gained = |engine: &mut Engine| {
            let space = engine.space();
            let may_gain = engine.can_gain_space(&space) || engine.checkpoints().is_pending();
            (space.free > most_free || !may_gain).then_some(space.free > most_free)
        };
        if timeout(PATIENCE, shared.until(has_gained)).await != Ok(true) {
            return Err(ruled_out(format!(
                "too few zones are free for {k}+{m} stripes, and cleaning frees no more; delete \
                 chunks, or add a drive"
            )));
        }
    }
}

pub async fn wait_for_conversion(shared: &Arc<Shared>) -> Result<()> {
    let outcome = |engine: &mut Engine| {
        if !engine.is_converting() {
            return Some(Ok(()));
        }
        let (problem, action) = engine.conversion_obstacle()?;
        let what = format!("the conversion cannot go on: {problem}; {action}");
        Some(Err(engine
            .drives()
            .error(ErrorKind::ConditionFailed, &what)))
    };
    shared.while_open(shared.until(outcome)).await
}
