//! Whole clusters from a seed: real stores on simulated drives, real gateways, and the catalog in
//! memory, all on one thread in virtual time.
//!
//! The clients of a run either make the calls on chunks, or speak S3. They work while faults strike.
//! Then the faults end, an operator heals the cluster, and everything is read back. Many runs go on
//! to lose their catalog, or to harm a node and test `status`. At last everything is deleted, and the
//! nodes and the catalog must become empty.

mod chunks;
mod disasters;
mod faults;
#[cfg(test)]
mod growth_tests;
mod harms;
mod heal;
mod history;
mod hosts;
mod intake;
mod links;
#[cfg(test)]
mod load_tests;
#[cfg(test)]
mod log_tests;
mod s3;
mod switchboard;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;
mod tolerance;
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
    let dice = &world.dice;
    let clients = ChunkClients::new(world);
    for era in 0..dice.pick(&[2, 2, 3]) {
        match dice.below(if era == 0 { 1 } else { 6 }) {
            0 => {
                faults::strike_during(world, clients.run(5 + dice.below(20))).await?;
                let unseen = world.garbled.borrow().len() + world.unseen.borrow().len();
                tolerance::check(world, &clients, unseen).await?;
            }
            1 => tolerance::check_after_harm(world, &clients).await?,
            _ if disasters::strike(world, &clients).await? => {}
            _ => return heal::heal(world).await,
        }
        heal::heal(world).await?;
        clients.run(2).await?;
        clients.check().await?;
        let garbled = world.garbled.borrow().len();
        heal::check_protection(world).await?;
        tolerance::check(world, &clients, garbled).await?;
    }
    if dice.chance(0.2) {
        disasters::drill(world, &clients).await?;
    }
    clients.empty().await
}
