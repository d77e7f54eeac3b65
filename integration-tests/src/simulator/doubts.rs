//! Opens that lack the evidence to judge the last writes, each on a copy of the rack.
//!
//! These faults go beyond the budget for one start, which may refuse. Once all drives are back,
//! nothing that was acknowledged may be gone.

use std::time::Duration;

use anyhow::{Context, Result};
use chunkserver::device::sim::{SimDrive, SimRack};
use chunkserver::{DriveState, GetOptions, PutOptions, Status, Store, ZoneUse};
use tokio::time::sleep;

use super::client::Clients;
use super::config::IO_TIMEOUT;
use super::forks::{marks_of, open_fork, read_fork};
use super::world::{World, in_time, name_of};

const BLOCK_BYTES: usize = 4096;
/// A key that is not among the model's.
const OWN_KEY: &str = "written on half of the drives";

/// Tries one of the cases, if the pool has no other harm.
pub(super) async fn cast_doubt(clients: &Clients<'_>) -> Result<()> {
    let world = clients.world;
    let status = world.status(clients.store).await?;
    if !is_unharmed(world, &status) {
        return Ok(());
    }
    match world.dice.below(4) {
        0 => rot_shared_root(world, &status).await,
        1 => swap_in_recent_copy(clients).await,
        _ => rot_last_stripe(world, clients.store, &status).await,
    }
}

fn is_unharmed(world: &World, status: &Status) -> bool {
    let mut states = status.drives.iter().map(|drive| drive.state);
    world.worst_harm().is_none()
        && !world.stalled.get()
        && !world.anything_goes()
        && status.failures_tolerated == status.parity_shards
        && status.conversion.is_none()
        && states.all(|state| state == DriveState::Online)
}

fn after_power_loss(world: &World) -> SimRack {
    let rack = world.rack.fork(world.dice.seed());
    rack.power_loss();
    rack
}

/// The names of the pool's drives, in a random order.
fn shuffled<'a>(world: &World, status: &'a Status) -> Vec<&'a str> {
    let mut names: Vec<_> = status.drives.iter().map(name_of).collect();
    names.sort_by_cached_key(|_| world.dice.seed());
    names
}

fn flip(drive: &SimDrive, zone: u32, offset: usize) {
    drive.overwrite(zone, offset as u64, &[!drive.contents(zone)[offset]]);
}

pub(super) async fn crash(rack: &SimRack, store: Option<Store>) {
    rack.power_off();
    drop(store);
    sleep(Duration::from_millis(1)).await;
    rack.power_on();
}

/// Opens the pool without some drives, lets it run for a moment if it will, and brings them back.
/// Returns whether it refused.
pub(super) async fn start_without(world: &World, rack: &SimRack, away: &[&str]) -> Result<bool> {
    away.iter().for_each(|name| rack.drive(name).vanish());
    let options = world.options();
    let opened = in_time("open", Store::open(rack.clone(), options)).await?;
    let is_refused = opened.is_err();
    if !is_refused && world.dice.chance(0.3) {
        sleep(2 * IO_TIMEOUT).await;
    }
    crash(rack, opened.ok()).await;
    away.iter().for_each(|name| rack.drive(name).reappear());
    Ok(is_refused)
}

/// A bad CRC in the last stripes of one member, and a start without m other drives.
async fn rot_last_stripe(world: &World, store: &Store, status: &Status) -> Result<()> {
    let (dice, mut open_zones) = (&world.dice, Vec::new());
    for drive in &status.drives {
        let map = store.zone_map(drive.id).await.unwrap_or_default();
        let zones = (0..).zip(map).filter(|&(_, usage)| usage == ZoneUse::Open);
        open_zones.extend(zones.map(|(zone, _)| (name_of(drive), zone)));
    }
    let (rack, marks) = (after_power_loss(world), marks_of(world));
    open_zones.retain(|&(name, zone)| !rack.drive(name).contents(zone).is_empty());
    if open_zones.is_empty() {
        return Ok(());
    }
    let (rotten, zone) = dice.pick(&open_zones);
    let length = rack.drive(rotten).contents(zone).len();
    let offset = length - 1 - dice.below(length.min(2 * world.config.shard_bytes_max));
    flip(&rack.drive(rotten), zone, offset);

    let mut away = shuffled(world, status);
    away.retain(|&name| name != rotten);
    away.sort_by_key(|&name| open_zones.iter().all(|&(holder, _)| holder != name));
    away.truncate(status.parity_shards);
    let story = format!("{rotten} rotted at {zone}/{offset}, and a start lacked {away:?}");
    world.log(format_args!("FORK in which {story}"));
    world.count(match start_without(world, &rack, &away).await? {
        true => "bad_crc_refused_open",
        false => "bad_crc_let_open",
    });
    let copy = open_fork(world, &rack).await.context(story.clone())?;
    read_fork(world, &copy, &marks).await.context(story)
}

/// Damages the last root in the zone that a drive has written since it was as in `before`.
fn rot_newest_root(world: &World, drive: &SimDrive, before: &SimDrive) {
    for (zone, _) in drive.used_zones() {
        let contents = drive.contents(zone);
        let mut blocks = contents.chunks(BLOCK_BYTES);
        if let Some(block) = blocks.rposition(|block| block.starts_with(b"CHNKROOT"))
            && contents != before.contents(zone)
        {
            return flip(drive, zone, block * BLOCK_BYTES + world.dice.below(100));
        }
    }
}

/// A run on one quorum, rot in the newest root of one of its drives, and a start on another quorum
/// that shares only that drive with the first.
async fn rot_shared_root(world: &World, status: &Status) -> Result<()> {
    let names = shuffled(world, status);
    let (first, rest) = names.split_at(names.len() / 2);
    let (shared, second) = (rest[0], &rest[1..]);
    let (rack, marks) = (after_power_loss(world), marks_of(world));
    let copy = open_fork(world, &rack).await?;
    in_time("the rebuild", copy.wait_for_rebuild()).await?.ok();
    in_time("close", copy.close()).await??;

    let before = rack.fork(0);
    second.iter().for_each(|name| rack.drive(name).vanish());
    let options = world.options();
    let options = options.min_write_shards(status.data_shards);
    let Ok(copy) = in_time("open", Store::open(rack.clone(), options)).await? else {
        return Ok(());
    };
    let put = in_time("put", copy.put(OWN_KEY, "bytes", PutOptions::new())).await?;
    crash(&rack, Some(copy)).await;
    second.iter().for_each(|name| rack.drive(name).reappear());

    rot_newest_root(world, &rack.drive(shared), &before.drive(shared));
    let story = format!("a run lacked {second:?}, {shared} rotted, and a start lacked {first:?}");
    world.log(format_args!("FORK in which {story}"));
    if start_without(world, &rack, first).await? {
        world.count("rotten_root_refused_open");
    }
    let copy = open_fork(world, &rack).await.context(story.clone())?;
    if put.is_ok() {
        let found = in_time("get", copy.get(OWN_KEY, GetOptions::new())).await?;
        found.context(story.clone())?;
    }
    read_fork(world, &copy, &marks).await.context(story)
}

/// A drive is swapped for a copy from a few calls ago. `status` must still be true.
async fn swap_in_recent_copy(clients: &Clients<'_>) -> Result<()> {
    let (world, dice) = (clients.world, &clients.world.dice);
    let earlier = world.rack.fork(0);
    clients.wait_for_calls(1 + dice.below(20)).await;
    if dice.chance(0.5) {
        in_time("checkpoint", clients.store.checkpoint())
            .await?
            .ok();
    }
    let status = world.status(clients.store).await?;
    if !is_unharmed(world, &status) {
        return Ok(());
    }
    let (rack, marks) = (after_power_loss(world), marks_of(world));
    let names = shuffled(world, &status);
    let (copied, others) = (names[0], &names[1..]);
    rack.drive(copied).restore_from(&earlier.drive(copied));
    let story = format!("{copied} is a recent copy");
    world.log(format_args!("FORK in which {story}"));
    let copy = open_fork(world, &rack).await.context(story.clone())?;
    let status = copy.status().await?;
    if status.events.contains_key("drive_found_stale") {
        world.count("recent_copy_recognised");
    }
    crash(&rack, Some(copy)).await;

    let away = &others[..status.failures_tolerated];
    away.iter().for_each(|name| rack.drive(name).vanish());
    let story = format!("{story}, and {away:?} have failed after {status:?}");
    let copy = open_fork(world, &rack).await.context(story.clone())?;
    read_fork(world, &copy, &marks).await.context(story)
}
