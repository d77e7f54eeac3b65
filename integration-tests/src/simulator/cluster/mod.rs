//! Whole clusters from a seed: real stores on simulated drives, real gateways, and the catalog in
//! memory, all on one thread in virtual time.
//!
//! The clients of a run either make the calls on chunks, or speak S3. A run has one or two *eras*. In each, clients work while faults strike. Then the faults end, an
//! operator heals the cluster, and everything is read back. At last everything is deleted, and the
//! nodes and the catalog must become empty.

mod chunks;
mod faults;
mod heal;
mod history;
mod hosts;
mod links;
mod s3;
mod switchboard;
#[cfg(test)]
mod tests;
mod world;

use std::time::Duration;

use anyhow::{Context, Result};
use tokio::time::timeout;

use super::runner::{Run, first_failure};
use chunks::ChunkClients;
pub use world::World;

/// A run that takes this long in virtual time has hung.
const RUN_TIME_MAX: Duration = Duration::from_secs(3600);

/// Runs one seed on this thread.
pub fn run_seed(seed: u64) -> Run {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build();
    let runtime = runtime.expect("a runtime needs only memory");
    let world = runtime.block_on(async { World::new(seed) });
    let life = async {
        timeout(RUN_TIME_MAX, live(&world))
            .await
            .context("the run hangs")?
    };
    let failure = first_failure(|| runtime.block_on(life));
    let run = Run {
        failure,
        trace_hash: world.trace_hash(),
        counters: world.record.counters.take(),
    };
    runtime.block_on(async { drop(world) });
    run
}

async fn live(world: &World) -> Result<()> {
    world.start().await?;
    match world.serves_s3 {
        true => s3::run(world).await?,
        false => run_chunks(world).await?,
    }
    heal::wait_until_empty(world).await
}

async fn run_chunks(world: &World) -> Result<()> {
    let clients = ChunkClients::new(world);
    for _ in 0..world.dice.pick(&[1, 1, 2]) {
        let steps = 5 + world.dice.below(20);
        faults::strike_during(world, clients.run(steps)).await?;
        heal::heal(world).await?;
        clients.run(2).await?;
        clients.check().await?;
        heal::without_tolerated_hosts(world, clients.check()).await?;
    }
    clients.empty().await
}
