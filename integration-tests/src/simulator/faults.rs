//! What goes wrong while the clients work, and the budget that keeps it within the promises.
//!
//! Between two heals at most m drives or one shelf are harmed, and each only while the pool says
//! that it can take that on top of the harm that it may not have noticed. Power loss is free.

use anyhow::Result;
use chunkserver::device::sim::{Fault, SimDrive};
use chunkserver::{DriveChange, DriveState, DriveStatus, Status};
use tokio::time::sleep;

use super::client::Clients;
use super::config::IO_TIMEOUT;
use super::reshape::{administer, change_drive};
use super::world::{Harm, World, name_of};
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

/// Picks a drive that the budget allows to be harmed now.
pub(super) fn choose_victim<'a>(world: &World, status: &'a Status) -> Option<&'a DriveStatus> {
    let harmed = world.harmed.borrow();
    let is_harmed = |drive: &&DriveStatus| harmed.contains_key(name_of(drive));
    let mut choices: Vec<_> = status.drives.iter().collect();
    if world.reckless.get() {
        return Some(world.dice.pick(&choices));
    }
    if harmed.len() >= world.config.parity_min() {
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

fn draw_pull(world: &World) -> Harm {
    world
        .dice
        .pick(&[Harm::Pulled, Harm::Pulled, Harm::Destroyed])
}

pub(super) fn pull(world: &World, name: &str) {
    take_out(world, name, draw_pull(world));
}

fn take_out(world: &World, name: &str, harm: Harm) {
    world.log(format_args!("FAULT {name}: {harm:?}"));
    record(world, name, harm);
    world.pulled.borrow_mut().insert(name.into());
    world.rack.drive(name).vanish();
}

/// Takes a whole failure domain out of a pool that has no other harm.
pub(super) fn pull_shelf(world: &World, status: &Status) {
    if world.worst_harm().is_some() || world.stalled.get() {
        return;
    }
    let (shelf, harm) = (world.dice.pick(&status.drives).domain, draw_pull(world));
    world.count("shelf_pulled");
    for drive in status.drives.iter().filter(|drive| drive.domain == shelf) {
        take_out(world, name_of(drive), harm);
    }
}

/// Gives a pulled drive that passes a test the contents that it had before the last open.
pub(super) fn swap_for_old_copy(world: &World, test: impl Fn(&str) -> bool) {
    let (old_racks, harmed) = (world.old_racks.borrow(), world.harmed.borrow());
    // More old copies than parity shards are beyond the promises.
    let Some(old) = old_racks[0]
        .as_ref()
        .filter(|_| harmed.len() <= world.config.parity_min())
    else {
        return;
    };
    let is_ready = |name: &str| {
        harmed.get(name) == Some(&Harm::Pulled)
            && world.pulled.borrow().contains(name)
            && test(name)
    };
    if let Some(copy) = old.drives().iter().find(|copy| is_ready(&copy.name())) {
        world.log(format_args!("FAULT {}: an old copy", copy.name()));
        world.rack.drive(&copy.name()).restore_from(copy);
    }
}

pub(super) fn harm(world: &World, name: &str) {
    let (dice, drive) = (&world.dice, world.rack.drive(name));
    let mut harm = Harm::Faulty;
    let what = match dice.below(23) {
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
            world.has_slowed_a_drive.set(true);
            harm = Harm::Slowed;
            "slow".into()
        }
    };
    world.log(format_args!("FAULT {name}: {what}"));
    record(world, name, harm);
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
    put_back(world, drive);
}

/// Puts a drive back in the rack, unless it was destroyed.
pub(super) fn put_back(world: &World, drive: &SimDrive) {
    if world.harmed.borrow().get(&drive.name()) != Some(&Harm::Destroyed) {
        drive.reappear();
        world.pulled.borrow_mut().remove(&drive.name());
    }
}

/// Makes a drive answer as well as it can, if it is there.
pub(super) fn calm(drive: &SimDrive) {
    drive.clear_faults();
    drive.slow_down(1.0);
    drive.resume();
}

pub(super) async fn give_up_drive(clients: &Clients<'_>, status: &Status) -> Result<()> {
    let world = clients.world;
    let Some(victim) = choose_victim(world, status) else {
        return Ok(());
    };
    world.log(format_args!("FAULT {}: fail_drive", name_of(victim)));
    record(world, name_of(victim), Harm::Faulty);
    let call = change_drive(world, clients.store, DriveChange::Fail(victim.id));
    administer(world, clients.store, "fail_drive", victim, call)
        .await
        .map(drop)
}

/// Hangs every drive for longer than the store waits for one.
pub(super) async fn stall_controller(world: &World) {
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
