//! A gateway's background work. All of it is kept in the catalog, so any gateway can carry it on.

mod garbage;
mod repair;
mod rewrite;
mod scrub;
mod strays;
pub mod survey;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;

use super::shared::Shared;
use crate::Result;

const IDLE_PAUSE: Duration = Duration::from_millis(500);
const PAGE_PAUSE: Duration = Duration::from_millis(20);
const LOSS_INTERVAL: Duration = Duration::from_secs(5);
const REPAIRS_AT_ONCE: usize = 4;

/// The tasks end when the set is dropped.
pub fn start(shared: &Arc<Shared>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn(repeat(shared, "survey", |shared| async move {
        survey::run(&shared).await.map(|()| IDLE_PAUSE)
    }));
    tasks.spawn(repeat(shared, "leases", |shared| async move {
        shared.leases.renew().await.map(|()| IDLE_PAUSE)
    }));
    tasks.spawn(repeat(shared, "clock", |shared| async move {
        shared.clock.refresh().await?;
        if shared.options.has_upkeep {
            shared.clock.save_if_due().await?;
        }
        Ok(IDLE_PAUSE)
    }));
    if !shared.options.has_upkeep {
        return tasks;
    }
    tasks.spawn(repeat(shared, "garbage", |shared| {
        pause(garbage::step(shared), Duration::ZERO)
    }));
    tasks.spawn(repeat(shared, "rewrite", |shared| {
        pause(rewrite::step(shared), Duration::ZERO)
    }));
    tasks.spawn(repeat(shared, "scrub", |shared| {
        pause(scrub::step(shared), PAGE_PAUSE)
    }));
    tasks.spawn(repeat(shared, "lost_shards", |shared| async move {
        scrub::note_listed_losses(&shared)
            .await
            .map(|()| LOSS_INTERVAL)
    }));
    tasks.spawn(repeat(shared, "repair_queue", |shared| async move {
        pause(shared.catalog.queue_repairs(), PAGE_PAUSE).await
    }));
    for _ in 0..REPAIRS_AT_ONCE {
        tasks.spawn(repeat(shared, "repair", |shared| {
            pause(repair::step(shared), Duration::ZERO)
        }));
    }
    tasks
}

/// The pause after a step that says whether there is more to do.
async fn pause(step: impl Future<Output = Result<bool>>, while_busy: Duration) -> Result<Duration> {
    Ok(if step.await? { while_busy } else { IDLE_PAUSE })
}

/// Each step returns how long to wait before the next.
fn repeat<S, F>(
    shared: &Arc<Shared>,
    name: &'static str,
    step: S,
) -> impl Future<Output = ()> + use<S, F>
where
    S: Fn(Arc<Shared>) -> F,
    F: Future<Output = Result<Duration>>,
{
    let shared = shared.clone();
    let worker = shared.workers.named(name);
    async move {
        loop {
            let pause = worker
                .round(step(shared.clone()))
                .await
                .unwrap_or(IDLE_PAUSE);
            if !pause.is_zero() {
                sleep(pause).await;
            }
        }
    }
}
