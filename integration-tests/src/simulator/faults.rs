//! What goes wrong while the clients work, and the budget that keeps it within the promises.
//!
//! Between two heals at most m drives are harmed, and each only while the pool says that it can
//! take that on top of the harm that it may not have noticed. Power loss is free.

use anyhow::{Result, ensure};
use chunkserver::device::sim::{Fault, SimDrive};
use chunkserver::{DriveState, DriveStatus, Status};
use tokio::time::sleep;

use super::client::Clients;
use super::config::IO_TIMEOUT;
use super::heal;
use super::world::{Harm, World, in_time, name_of};
use crate::payload::payload;

const REQUEST_FAULTS: [Fault; 10] = [
    Fault::ReadError,
    Fault::WrongRead,
    Fault::WriteError,
    Fault::TornWrite,
    Fault::LandedWriteError,
    Fault::MisdirectedWrite,
    Fault::FlushError,
    Fault::ResetError,
    Fault::FinishError,
    Fault::ReportError,
];

/// Makes trouble, and sometimes mends it, until the clients are done.
pub(super) async fn make_trouble(clients: &Clients<'_>) -> Result<()> {
    let (world, store, dice) = (clients.world, clients.store, &clients.world.dice);
    let calls_between = dice.pick(&[6, 16, 40]);
    while clients.wait_for_calls(1 + dice.below(calls_between)).await {
        sleep(dice.millis(10)).await;
        let status = world.status(store).await?;
        match dice.below(100) {
            0..55 => {
                if let Some(victim) = choose_victim(world, &status) {
                    harm(world, name_of(victim));
                }
            }
            55..59 => give_up_drive(clients, &status).await?,
            59..67 => world.rack.drives().iter().for_each(|d| relent(world, d)),
            67..79 if !world.reckless.get() => heal::heal(world, store).await?,
            79..88 => heal::reshape(world, store, &status).await?,
            88..91 => stall_controller(world).await,
            91..95 => {
                let result = in_time("checkpoint", store.checkpoint()).await?;
                let excused = result.is_ok() || world.writes_at_risk();
                ensure!(excused, "a checkpoint failed without cause: {result:?}");
            }
            _ => {
                let result = in_time("start_scrub", store.start_scrub()).await?;
                let excused = result.is_ok() || world.anything_goes();
                ensure!(excused, "a scrub did not start: {result:?}");
            }
        }
    }
    Ok(())
}

/// Picks a drive that the budget allows to be harmed now.
pub(super) fn choose_victim<'a>(world: &World, status: &'a Status) -> Option<&'a DriveStatus> {
    let harmed = world.harmed.borrow();
    let is_harmed = |drive: &&DriveStatus| harmed.contains_key(name_of(drive));
    let mut choices: Vec<_> = status.drives.iter().collect();
    if world.reckless.get() {
        return Some(world.dice.pick(&choices));
    }
    if harmed.len() >= world.config.parity_shards {
        choices.retain(is_harmed);
    }
    if choices.is_empty() || world.stalled.get() {
        return None;
    }
    let victim = world.dice.pick(&choices);
    let unnoticed = status.drives.iter().filter(is_harmed).filter(|drive| {
        drive.id != victim.id && !matches!(drive.state, DriveState::Missing | DriveState::Failed)
    });
    (status.failures_tolerated > unnoticed.count()).then_some(victim)
}

pub(super) fn record(world: &World, name: &str, harm: Harm) {
    let mut harmed = world.harmed.borrow_mut();
    let worst = harmed.entry(name.to_owned()).or_insert(harm);
    *worst = harm.max(*worst);
    drop(harmed);
    if world.writes_at_risk() {
        world.writes_were_at_risk.set(true);
    }
}

pub(super) fn pull(world: &World, name: &str) {
    let harm = world
        .dice
        .pick(&[Harm::Pulled, Harm::Pulled, Harm::Destroyed]);
    world.log(format_args!("FAULT {name}: {harm:?}"));
    record(world, name, harm);
    world.rack.drive(name).vanish();
}

fn harm(world: &World, name: &str) {
    let (dice, drive) = (&world.dice, world.rack.drive(name));
    let what = match dice.below(20) {
        0..4 => return pull(world, name),
        4..9 => {
            let (fault, times) = (dice.pick(&REQUEST_FAULTS), dice.pick(&[1, 1, 2, 5]));
            drive.inject(fault, times);
            format!("{fault:?} {times} times")
        }
        9..11 => {
            let (fault, rate) = (dice.pick(&REQUEST_FAULTS), dice.pick(&[0.05, 0.3, 1.0]));
            drive.inject_at_rate(fault, rate);
            format!("{fault:?} at rate {rate}")
        }
        11..14 => {
            let places = (0..dice.pick(&[1, 10, 100])).filter_map(|_| drive.rot());
            format!("rot at {:?}", places.collect::<Vec<_>>())
        }
        14..18 => harm_zone(world, &drive),
        18 => {
            drive.hang();
            "hang".into()
        }
        _ => {
            drive.slow_down(dice.pick(&[10.0, 50.0]));
            "slow".into()
        }
    };
    world.log(format_args!("FAULT {name}: {what}"));
    record(world, name, Harm::Faulty);
}

fn harm_zone(world: &World, drive: &SimDrive) -> String {
    let dice = &world.dice;
    let mut zones = drive.used_zones();
    zones.push((dice.below(world.config.zones as usize) as u32, 4096));
    let (zone, used_bytes) = dice.pick(&zones);
    let offset = dice.below(used_bytes as usize) as u64;
    let what = match dice.below(6) {
        0 | 1 => {
            drive.take_zone_offline(zone);
            "offline"
        }
        2 => {
            drive.make_zone_read_only(zone);
            "read-only"
        }
        3 => {
            drive.make_unreadable(zone, offset);
            "unreadable"
        }
        4 => {
            drive.overwrite(zone, offset, &payload(dice.seed(), 20_000));
            "noise"
        }
        _ => {
            drive.overwrite(zone, 0, &drive.contents(dice.pick(&zones).0));
            "another zone's bytes"
        }
    };
    format!("zone {zone}, offset {offset}: {what}")
}

/// Ends a drive's passing troubles. It stays in the account until the pool is healed.
pub(super) fn relent(world: &World, drive: &SimDrive) {
    calm(drive);
    if world.harmed.borrow().get(&drive.name()) != Some(&Harm::Destroyed) {
        drive.reappear();
    }
}

/// Makes a drive answer as well as it can, if it is there.
pub(super) fn calm(drive: &SimDrive) {
    drive.clear_faults();
    drive.slow_down(1.0);
    drive.resume();
}

async fn give_up_drive(clients: &Clients<'_>, status: &Status) -> Result<()> {
    let world = clients.world;
    let Some(victim) = choose_victim(world, status) else {
        return Ok(());
    };
    world.log(format_args!("FAULT {}: fail_drive", name_of(victim)));
    record(world, name_of(victim), Harm::Faulty);
    let call = clients.store.fail_drive(victim.id);
    heal::administer(world, "fail_drive", call).await
}

/// Hangs every drive for longer than the store waits for one.
async fn stall_controller(world: &World) {
    if !world.harmed.borrow().is_empty() {
        return;
    }
    world.log(format_args!("FAULT the controller stalls"));
    world.count("controller_stall");
    world.stalled.set(true);
    world.writes_were_at_risk.set(true);
    let drives = world.rack.drives();
    drives.iter().for_each(SimDrive::hang);
    sleep(3 * IO_TIMEOUT).await;
    drives.iter().for_each(SimDrive::resume);
}
