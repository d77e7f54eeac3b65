//! The course of a run: format, a few lives that end badly, and a last one that audits the pool.

use std::collections::BTreeSet;

use anyhow::{Context, Result, bail, ensure};
use chunkserver::device::sim::SimRack;
use chunkserver::device::{Access, DriveSource};
use chunkserver::{DeleteOptions, ErrorKind, FormatOptions, Store, offline};
use futures::future::{try_join, try_join_all};
use tokio::time::sleep;

use super::aftermath::pick_up_pieces;
use super::client::Clients;
use super::config::IO_TIMEOUT;
use super::forks::{accept_torn_writes, is_torn_beyond_judgement};
use super::host_clock::disturb_clock;
use super::index_limit::{check_index_limit, draw_index_limit};
use super::model::History;
use super::witnesses::bear_false_witness;
use super::world::{World, in_time, name_of};
use super::{faults, heal, slips};
use crate::payload::payload;

pub(super) fn run(world: &World) -> Result<()> {
    world.log(format_args!("{:?}", world.config));
    if world.config.data_shards > 6 {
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

pub(super) async fn try_open(world: &World) -> Result<chunkserver::Result<Store>> {
    world.rack.shuffle();
    disturb_clock(world);
    let options = world.options().index_limit(draw_index_limit(world));
    let result = in_time("open", Store::open(world.rack.clone(), options)).await?;
    let outcome = result.as_ref().map(drop);
    world.log(format_args!("OPEN: {outcome:?}"));
    world.stop_if_unpowered().await;
    if let (Ok(_), [older, last]) = (&result, &mut *world.old_racks.borrow_mut())
        && (older.is_none() || world.dice.chance(0.5))
    {
        *older = last.take();
    }
    Ok(result)
}

/// Opens the pool, which only faults in the opening itself, or reckless ones, may prevent.
pub(super) async fn open(world: &World) -> Result<Option<Store>> {
    let calm = || world.rack.drives().iter().for_each(faults::calm);
    if world.dice.chance(0.3) {
        faults::swap_for_old_copy(world, |_| true);
        world
            .rack
            .drives()
            .iter()
            .for_each(|drive| faults::put_back(world, drive));
    }
    if !world.drives_are_prompt() && world.dice.chance(0.4) {
        let attempt = try_open(world).await?;
        // What recovery has adopted may be short of shards, so pending faults could exceed the budget.
        calm();
        match attempt {
            Ok(store) => return Ok(Some(store)),
            Err(error) => {
                let is_excused = error.kind() == ErrorKind::Unavailable || world.reckless.get();
                ensure!(
                    is_excused,
                    "open failed under passing faults with {error:?}"
                );
                world.count("open_failed_under_faults");
            }
        }
        // The failed open's tasks get a moment to let go of the drives.
        sleep(IO_TIMEOUT).await;
    }
    calm();
    // Requests that a killed store left in flight land when their drives are next opened.
    for name in world.rack.names() {
        let _ = world.rack.open(&name, Access::ReadOnly).await;
    }
    let before = world.reckless.get().then(|| world.rack.fork(0));
    match (try_open(world).await?, before) {
        (Ok(store), _) => Ok(Some(store)),
        (Err(_), Some(before)) => {
            world.count("open_refused");
            check_only_roots_differ(&before, &world.rack).map(|()| None)
        }
        (Err(error), None) if is_torn_beyond_judgement(world, &world.rack, &error) => {
            accept_torn_writes(world, &world.rack).await?;
            Ok(Some(try_open(world).await??))
        }
        (Err(error), None) => bail!("open failed, with {:?}: {error:?}", world.harmed.borrow()),
    }
}

/// An open claims its epoch before it can judge the data, so a drive's two root zones may change.
fn check_only_roots_differ(before: &SimRack, after: &SimRack) -> Result<()> {
    for new in after.drives() {
        let old = before.drive(&new.name());
        let used = old.used_zones().into_iter().chain(new.used_zones());
        let mut zones: BTreeSet<_> = used.map(|(zone, _)| zone).collect();
        zones.retain(|&zone| old.contents(zone) != new.contents(zone));
        let name = new.name();
        ensure!(zones.len() <= 2, "a refused open changed {name}: {zones:?}");
    }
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

/// Sizes the load for the pool, the first time that it opens.
async fn choose_keys(world: &World, store: &Store) -> Result<()> {
    let (config, capacity) = (&world.config, world.status(store).await?.capacity_bytes);
    ensure!(capacity > 0, "the pool has no capacity");
    let segment_bytes = config.data_shards * config.zone_bytes;
    let length_max = (capacity as usize / 16).min(if config.is_deep {
        usize::MAX
    } else {
        2 * segment_bytes
    });
    let mean_length = 0.3 * length_max as f64;
    let keys = (config.fill * capacity as f64 / mean_length).clamp(4.0, 100.0) as usize;
    world.log(format_args!(
        "capacity {capacity}: {keys} keys of up to {length_max} bytes"
    ));
    world.length_max.set(length_max);
    let name = |key: usize| {
        format!(
            "k{key:03}{}",
            "é".repeat(if (key + 9).is_multiple_of(config.long_key_spacing) {
                510
            } else {
                0
            })
        )
    };
    world
        .keys
        .replace((0..keys).map(name).map(History::new).collect());
    Ok(())
}

/// Checks every key after a restart, and holds the store to what it finds.
pub(super) async fn check_recovery(clients: &Clients<'_>, share_read: f64) -> Result<()> {
    let world = clients.world;
    if world.key_count() == 0 {
        return choose_keys(world, clients.store).await;
    }
    clients.redeem_old_tokens().await?;
    clients.list_at_once().await?;
    world.batches.take();
    for key in 0..world.key_count() {
        let in_doubt = !world.history(key).is_settled();
        if let Some(found) = clients.stat(key).await? {
            world.history(key).settle(found.state);
        }
        if in_doubt || world.dice.chance(share_read) {
            clients.read_whole(key).await?;
        }
    }
    world.writes_were_at_risk.set(world.writes_at_risk());
    clients.list().await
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
    check_index_limit(&clients).await?;
    let work = try_join(
        try_join_all((0..world.config.clients).map(|_| clients.run_one())),
        faults::make_trouble(&clients),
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
    let report = in_time("check", offline::check(world.rack.clone())).await??;
    let clean = report.damaged_shards == 0 && report.lost_chunks.is_empty();
    ensure!(clean, "the offline check is not clean: {report:?}");
    if world.dice.chance(0.5) {
        let slip = slips::make_slip(world, &status.drives).await;
        slip.context("after an operator's slip")?;
    }
    let width = world.config.data_shards + world.config.parity_shards;
    if status.drives.len() > width && world.dice.chance(0.3) {
        bear_false_witness(world).await?;
    }
    if world.dice.chance(0.7) {
        return Ok(());
    }

    let mut members: Vec<_> = status.drives.iter().map(name_of).collect();
    for _ in 0..world.config.parity_shards {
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
