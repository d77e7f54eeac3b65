//! A gateway's background work. All of it is kept in the catalog, so any gateway can carry it on.

mod garbage;
mod jobs;
pub mod presence;
mod rebalance;
mod repair;
mod rewrite;
pub mod scrub;
mod strays;
mod unclaimed;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use super::log::{admission, writing};
use super::shared::Shared;
use super::survey;
use crate::Result;

const IDLE_PAUSE: Duration = Duration::from_millis(500);
const PAGE_PAUSE: Duration = Duration::from_millis(20);
/// For work that is seldom due, and not urgent.
const LONG_PAUSE: Duration = Duration::from_secs(5);

/// The tasks end when the set is dropped.
pub fn start(shared: &Arc<Shared>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    tasks.spawn(repeat(shared, "survey", |shared| async move {
        survey::run(&shared).await.map(|()| IDLE_PAUSE)
    }));
    tasks.spawn(keep_checking(shared.clone()));
    tasks.spawn(repeat(shared, "clock", |shared| async move {
        shared.clock.refresh().await?;
        if shared.options.has_upkeep() {
            shared.clock.save_if_due().await?;
        }
        Ok(IDLE_PAUSE)
    }));
    if shared.gate.is_read_only {
        return tasks;
    }
    tasks.spawn(keep_log(shared.clone()));
    tasks.spawn(repeat(shared, "leases", |shared| async move {
        shared.leases.renew().await.map(|()| IDLE_PAUSE)
    }));
    if shared.options.has_upkeep() {
        start_upkeep(shared, &mut tasks);
    }
    tasks
}

fn start_upkeep(shared: &Arc<Shared>, tasks: &mut JoinSet<()>) {
    tasks.spawn(repeat(shared, "presence", |shared| async move {
        presence::report(&shared).await.map(|()| presence::INTERVAL)
    }));
    tasks.spawn(repeat(shared, "garbage", |shared| {
        pause(garbage::step(shared), Duration::ZERO)
    }));
    tasks.spawn(prune_log(shared.clone()));
    tasks.spawn(repeat(shared, "scrub", |shared| {
        pause(scrub::step(shared), PAGE_PAUSE)
    }));
    tasks.spawn(repeat(shared, "lost_shards", |shared| async move {
        scrub::note_listed_losses(&shared)
            .await
            .map(|()| LONG_PAUSE)
    }));
    tasks.spawn(repeat(shared, "repair_queue", |shared| async move {
        pause(shared.catalog.queue_repairs(), PAGE_PAUSE).await
    }));
    tasks.spawn(repeat(shared, "unclaimed", |shared| async move {
        pause(unclaimed::step(&shared), PAGE_PAUSE).await
    }));
    tasks.spawn(repeat(shared, "rebalance", |shared| async move {
        rebalance::step(&shared).await
    }));
    tasks.spawn(repeat(shared, "layout", |shared| async move {
        shared
            .catalog
            .queue_conversions()
            .await
            .map(|()| 2 * IDLE_PAUSE)
    }));
    tasks.spawn(jobs::run(shared.clone(), "repair", repair::claim));
    tasks.spawn(jobs::run(shared.clone(), "rewrite", rewrite::claim));
}

/// Compares the catalog with the nodes twice a second, and sooner if a call waits for that.
async fn keep_checking(shared: Arc<Shared>) {
    let worker = shared.workers.named("admission");
    loop {
        let _ = worker.round(admission::check(&shared)).await;
        sleep(IDLE_PAUSE / 10).await;
        let _ = timeout(IDLE_PAUSE * 9 / 10, shared.gate.check_wanted()).await;
    }
}

async fn keep_log(shared: Arc<Shared>) {
    let worker = shared.workers.named("log");
    loop {
        let report = shared.log.next_report().await;
        let _ = worker.round(writing::step(&shared, &report)).await;
    }
}

async fn prune_log(shared: Arc<Shared>) {
    let worker = shared.workers.named("old_records");
    let mut done = BTreeMap::new();
    loop {
        let _ = worker.round(writing::prune(&shared, &mut done)).await;
        sleep(LONG_PAUSE).await;
    }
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
