//! Choosing what happens next while the clients work: a fault, a check or a repair.

use std::time::Duration;

use anyhow::{Result, ensure};
use chunkserver::DriveState;
use tokio::time::sleep;

use super::client::Clients;
use super::doubts::cast_doubt;
use super::faults::{
    choose_victim, give_up_drive, harm, pull_shelf, relent, stall_controller, swap_for_old_copy,
};
use super::forks::check_tolerance;
use super::heal;
use super::recode::change_code;
use super::reshape::reshape;
use super::world::{World, in_time, name_of};

const DAY: u64 = 24 * 3600;
/// The longest of these leads back to 1970, like a dead battery.
const JUMP_SECONDS: [u64; 6] = [1, 600, DAY, 60 * DAY, 730 * DAY, 100 * 365 * DAY];

/// Makes trouble, and sometimes mends it, until the clients are done.
pub(super) async fn make_trouble(clients: &Clients<'_>) -> Result<()> {
    let Clients { world, store, .. } = *clients;
    let dice = &world.dice;
    let calls_between = dice.pick(&[6, 16, 40]);
    while clients.wait_for_calls(1 + dice.below(calls_between)).await {
        sleep(dice.millis(10)).await;
        disturb_clock(world);
        if dice.chance(0.15) {
            cast_doubt(clients).await?;
        }
        if world.config.other_code.is_some() && dice.chance(0.2) {
            change_code(world, store, &world.status(store).await?).await?;
        }
        let status = world.status(store).await?;
        match dice.below(100) {
            0..6 if status.domain_failures_tolerated > Some(0) => pull_shelf(world, &status),
            0..43 => {
                if let Some(victim) = choose_victim(world, &status) {
                    harm(world, name_of(victim));
                }
            }
            43..46 => swap_for_old_copy(world, |name| {
                let mut drives = status.drives.iter();
                drives.any(|drive| name_of(drive) == name && drive.state == DriveState::Missing)
            }),
            46..52 => drop(check_tolerance(world, store).await?),
            52..55 if !world.reckless.get() => heal::quiet_spell(clients).await?,
            55..59 => give_up_drive(clients, &status).await?,
            59..67 => world.rack.drives().iter().for_each(|d| relent(world, d)),
            67..79 if !world.reckless.get() => heal::heal(world, store).await?,
            79..88 => reshape(world, store, &status).await?,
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

/// Now and then sets the clock forward or back, in the runs whose clock goes wrong.
pub(super) fn disturb_clock(world: &World) {
    if !world.config.clock_jumps || world.dice.chance(0.7) {
        return;
    }
    let jump = Duration::from_secs(world.dice.pick(&JUMP_SECONDS));
    if world.dice.chance(0.5) {
        world.log(format_args!("FAULT the clock goes {jump:?} forward"));
        world.count("clock_set_forward");
        world.clock.jump(|time| time + jump);
    } else {
        world.log(format_args!("FAULT the clock goes {jump:?} back"));
        world.count("clock_set_back");
        world.clock.jump(|time| time.saturating_sub(jump));
    }
}
