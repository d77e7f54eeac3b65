//! The course of a run: format, a few lives that end badly, and a last one that audits the pool.

use anyhow::{Context, Result, ensure};
use chunkserver::device::sim::Fault;
use chunkserver::{DeleteOptions, FormatOptions, Store};
use futures::future::{try_join, try_join_all};

use super::aftermath::pick_up_pieces;
use super::client::Clients;
use super::index_limit::tools;
use super::opening::{check_recovery, open};
use super::trouble::make_trouble;
use super::witnesses::bear_false_witness;
use super::world::{World, in_time, name_of};
use super::{faults, heal, slips};
use crate::payload::payload;

pub(super) fn run(world: &World) -> Result<()> {
    world.log(format_args!("{:?}", world.config));
    if world.config.codes().any(|(k, _)| k > 6) {
        world.count("long_code");
    }
    on_new_runtime(world, format(world)).context("format")?;
    let mut lives = 0;
    while lives < world.config.lives {
        if world.dice.chance(0.3) {
            let requests = world.config.drives * world.dice.pick(&[6, 15, 30]);
            let cut = world.dice.below(requests) as u64;
            on_new_runtime(world, cut_recovery(world, cut)).context("a recovery cut short")?;
            continue;
        }
        lives += 1;
        world.reckless.set(world.config.reckless && lives > 1);
        on_new_runtime(world, live(world)).with_context(|| format!("life {lives}"))?;
    }
    if world.reckless.get() {
        on_new_runtime(world, pick_up_pieces(world)).context("the last life")
    } else {
        on_new_runtime(world, audit(world)).context("the audit")
    }
}

/// Runs `life` until it ends or the power goes. The store's tasks die with the runtime.
fn on_new_runtime(world: &World, life: impl Future<Output = Result<()>>) -> Result<()> {
    let mut builder = tokio::runtime::Builder::new_current_thread();
    let runtime = builder.enable_time().start_paused(true).build()?;
    // A debug build has a copy of the future in each frame that passes it on.
    let life = Box::pin(life);
    let result = runtime.block_on(async {
        tokio::select! {
            biased;
            () = world.rack.powered_off() => Ok(()),
            result = life => result,
        }
    });
    drop(runtime);
    world.clock.stop();
    let powered = world.rack.is_powered();
    world.log(format_args!("END of a life; powered: {powered}"));
    // One drive may stay hung through a power loss. Without one, its request would keep it locked.
    if powered || world.stalled.get() {
        world.rack.drives().iter().for_each(|drive| drive.resume());
    }
    // A write that the power loss has cut off may lack its parity until it is rebuilt. So no drive
    // may destroy more of what it holds before `status` has been asked again.
    for drive in world.rack.drives().iter().filter(|_| !powered) {
        drive.clear_fault(Fault::MisdirectedWrite);
    }
    world.count(if powered { "exit" } else { "power_loss" });
    world.rack.power_on();
    world.shunned.take();
    world.last_whole.take();
    world.old_racks.borrow_mut()[1] = Some(world.rack.fork(0));
    for (name, count) in world.store_events.take() {
        let mut counters = world.counters.borrow_mut();
        *counters.entry(format!("store.{name}")).or_default() += count;
    }
    for history in world.keys.borrow_mut().iter_mut() {
        history.busy = false;
        history.forget_buffered();
    }
    let violations = world.rack.violations();
    ensure!(violations.is_empty(), "zone rules broken: {violations:?}");
    result
}

async fn format(world: &World) -> Result<()> {
    let config = &world.config;
    let mut options = FormatOptions::new()
        .shards(config.data_shards, config.parity_shards)
        .seed(world.dice.seed());
    let domains = config.shelves;
    for number in 0..config.drives {
        let name = world.add_blank_drive();
        if domains > 0 {
            options = options.domain(name, format!("shelf{}", number % domains));
        }
    }
    in_time("format", Store::format(world.rack.clone(), options)).await??;
    world.rack.power_loss();
    Ok(())
}

/// Cuts the power during an open or, at the latest, the moment that it returns.
async fn cut_recovery(world: &World, requests: u64) -> Result<()> {
    world.log(format_args!("the power will go after {requests} requests"));
    world.count("power_loss_at_open");
    world.rack.power_off_after(requests);
    let store = open(world).await;
    world.rack.power_off();
    store.map(drop)
}

async fn live(world: &World) -> Result<()> {
    let Some(store) = open(world).await? else {
        for drive in world.rack.drives() {
            faults::relent(world, &drive);
        }
        return Ok(());
    };
    let calls = world.config.calls / world.config.lives;
    let clients = Clients::new(world, &store, calls);
    check_recovery(&clients, 0.3)
        .await
        .context("after a restart")?;
    let work = try_join(
        try_join_all((0..world.config.clients).map(|_| clients.run_one())),
        make_trouble(&clients),
    );
    let ending = world.dice.below(10);
    if ending == 0 {
        work.await?;
        world.status(&store).await?;
        world.count("close");
        let closed = clients.flush_all(store.close()).await;
        world.rack.power_off();
        return closed;
    }
    let mut work = std::pin::pin!(work);
    let mut finished = false;
    tokio::select! {
        biased;
        result = &mut work => finished = result.map(|_| true)?,
        _ = clients.wait_for_calls(calls - world.dice.below(calls / 3)) => {}
    }
    let status = world.status(&store).await?;
    match ending {
        1 | 2 => world.count("kill"),
        3 | 4 => {
            if let Some(victim) = faults::choose_victim(world, &status) {
                faults::pull(world, name_of(victim));
            }
            world.rack.power_off();
        }
        _ => {
            world.rack.power_off_after(world.dice.below(100) as u64);
            if !finished {
                work.await?;
            }
            world.rack.power_off();
        }
    }
    Ok(())
}

/// After a heal the pool must hold everything, take writes, check clean, and survive m losses.
async fn audit(world: &World) -> Result<()> {
    let store = open(world).await?.context("no store")?;
    let clients = Clients::new(world, &store, 0);
    check_recovery(&clients, 0.3).await?;
    heal::heal(world, &store).await?;
    if world.dice.chance(0.2) {
        let report = heal::scrub(world, &store).await?;
        ensure!(report.damaged_shards == 0, "a second scrub: {report:?}");
    }
    write_again(&clients).await?;
    heal::wait_for_rebuild(world, &store).await?;
    let status = world.status(&store).await?;
    in_time("close", store.close()).await?.context("close")?;
    let report = in_time("check", tools(world).check(world.rack.clone())).await??;
    let clean = report.damaged_shards == 0 && report.lost_chunks.is_empty();
    ensure!(clean, "the offline check is not clean: {report:?}");
    if world.dice.chance(0.5) {
        let slip = slips::make_slip(world, &status.drives).await;
        slip.context("after an operator's slip")?;
    }
    let width = status.data_shards + status.parity_shards;
    if status.drives.len() > width && world.dice.chance(0.3) {
        bear_false_witness(world).await?;
    }
    if world.dice.chance(0.7) {
        return Ok(());
    }

    let mut members: Vec<_> = status.drives.iter().map(name_of).collect();
    for _ in 0..status.parity_shards {
        faults::pull(world, members.swap_remove(world.dice.below(members.len())));
    }
    let store = open(world).await?.context("no store")?;
    let clients = Clients::new(world, &store, 0);
    check_recovery(&clients, 1.0)
        .await
        .context("without m drives")
}

async fn write_again(clients: &Clients<'_>) -> Result<()> {
    let (world, store) = (clients.world, clients.store);
    let data = payload(world.dice.seed(), world.length_max.get());
    for key in (0..world.key_count()).rev() {
        if clients.put_durably(0, data.clone()).await? {
            return Ok(());
        }
        let name = world.key_name(key);
        if clients
            .stat(key)
            .await?
            .is_some_and(|found| found.info.is_some())
        {
            let deleted = in_time("delete", store.delete(&name, DeleteOptions::new())).await?;
            deleted.context("a delete from a full pool")?;
            let state = world.history(key).propose(None);
            world.history(key).acknowledge(state, true);
        }
    }
    let is_written = clients.put_durably(0, data).await?;
    ensure!(is_written, "the healed pool takes no writes, even emptied");
    Ok(())
}
