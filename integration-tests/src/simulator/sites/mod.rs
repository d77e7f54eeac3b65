//! Two stores that copy a bucket between them, with crashes, cut links and lost replies.
//!
//! `docs/internals/testing.md` lists the faults and the checks.

mod checks;
mod clients;
mod site;
mod world;

use std::time::Duration;

use anyhow::{Context, Result};
use chunkserver::s3::Pass;
use chunkserver::testing::line::importer;
use futures::future::try_join_all;
use tokio::time::{sleep, timeout};

use self::clients::Clients;
use self::world::{Setup, World};
use super::Run;
use super::runner::first_failure;

const RUN_TIME_MAX: Duration = Duration::from_secs(24 * 3600);

/// Runs one seed on this thread.
pub fn run_seed(seed: u64) -> Run {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build();
    let runtime = runtime.expect("a runtime without drivers can be made");
    let world = runtime.block_on(async { World::new(seed) });
    let life = async {
        timeout(RUN_TIME_MAX, live(&world))
            .await
            .context("the run hangs")?
    };
    let run = Run {
        failure: first_failure(|| runtime.block_on(life)),
        trace_hash: world.record.trace_hash(),
        counters: world.counters(),
    };
    runtime.block_on(async { drop(world) });
    run
}

async fn live(world: &World) -> Result<()> {
    world.start().await?;
    let clients = Clients::new(world);
    clients.set_up().await?;
    let writers = [0, 0, usize::from(world.setup == Setup::BothWays)];
    let work = try_join_all(writers.map(|site| clients.run(site, 8 + world.dice.below(12))));
    let copying = async {
        match world.setup {
            Setup::Import => import_with_kills(world).await,
            _ => clients.change_rules().await,
        }
    };
    tokio::select! {
        biased;
        outcome = work => drop(outcome?),
        failed = world.strike() => failed?,
        failed = copying => failed?,
    }
    world.heal().await?;
    match world.setup {
        Setup::Import => checks::of_import(world).await?,
        _ => {
            clients.enable_rules().await?;
            checks::of_replication(world, &clients).await?;
        }
    }
    world.check_sites().await
}

/// Never returns, but with an error.
async fn import_with_kills(world: &World) -> Result<()> {
    loop {
        let importer = importer(world.line_to(0), world.line_to(1))?.delete(true);
        let pass = importer.pass(Pass::Interim, &|_| {});
        match timeout(world.dice.millis(5000), pass).await {
            Ok(_) => world
                .record
                .count("import_pass", format_args!("{:?}", importer.totals())),
            Err(_) => world.record.count("import_killed", format_args!("")),
        }
        sleep(world.dice.millis(1000)).await;
    }
}
