//! Opening the store after whatever has ended its last life, and checking what it has kept.

use std::collections::BTreeSet;

use anyhow::{Context, Result, ensure};
use chunkserver::device::sim::SimRack;
use chunkserver::device::{Access, DriveSource};
use chunkserver::{ErrorKind, Store};
use tokio::time::sleep;

use super::client::Clients;
use super::config::IO_TIMEOUT;
use super::faults;
use super::forks::open_past_tears;
use super::index_limit::draw_index_limit;
use super::model::History;
use super::trouble::disturb_clock;
use super::world::{World, in_time};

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
    if !world.reckless.get() {
        let opened = open_past_tears(world, &world.rack, || try_open(world)).await;
        let harms = || format!("open failed, with {:?}", world.harmed.borrow());
        return opened.with_context(harms).map(Some);
    }
    let before = world.rack.fork(0);
    if let Ok(store) = try_open(world).await? {
        return Ok(Some(store));
    }
    world.count("open_refused");
    check_only_roots_differ(&before, &world.rack).map(|()| None)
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
