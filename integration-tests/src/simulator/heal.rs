//! What an operator does: changing drives, and bringing the pool back to full health.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use chunkserver::{
    DriveState, DriveStatus, ErrorKind, FormatOptions, Health, ScrubReport, Status, Store,
};
use tokio::time::sleep;

use super::faults;
use super::world::{Harm, World, in_time, name_of};

/// How long a drive that is back may go unnoticed.
const RETURN_SECONDS_MAX: u64 = 90;

fn in_service(drive: &&DriveStatus) -> bool {
    matches!(drive.state, DriveState::Online | DriveState::Slow)
}

async fn new_spare(world: &World) -> Result<String> {
    let name = world.add_blank_drive();
    let options = FormatOptions::new().seed(world.dice.seed());
    let format = Store::format_spare(world.rack.only([&name]), options);
    let formatted = in_time("format_spare", format).await?;
    world.stop_if_unpowered().await;
    formatted.context("format_spare")?;
    Ok(name)
}

/// Makes a change of drives that the pool's state may rule out.
pub(super) async fn administer<T>(
    world: &World,
    what: &str,
    call: impl Future<Output = chunkserver::Result<T>>,
) -> Result<()> {
    world.reshaped.set(true);
    let result = in_time(what, call).await?;
    let outcome = result.as_ref().map(drop).map_err(chunkserver::Error::kind);
    world.log(format_args!("{what}: {outcome:?}"));
    match result {
        Ok(_) => world.count(what),
        Err(error) => match error.kind() {
            ErrorKind::ConditionFailed | ErrorKind::NotFound | ErrorKind::PoolFull => {}
            _ if world.writes_at_risk() => {}
            _ => bail!("{what} failed without cause: {error:?}"),
        },
    }
    Ok(())
}

/// Adds, replaces or drains a drive, and does not wait for the data to move.
pub(super) async fn reshape(world: &World, store: &Store, status: &Status) -> Result<()> {
    let drive = world.dice.pick(&status.drives);
    world.log(format_args!("RESHAPE around {}", name_of(&drive)));
    match world.dice.below(3) {
        0 => administer(world, "drain_drive", store.drain_drive(drive.id)).await,
        1 => {
            let spare = new_spare(world).await?;
            let call = store.replace_drive(drive.id, &spare);
            administer(world, "replace_drive", call).await
        }
        _ => {
            let spare = new_spare(world).await?;
            administer(world, "add_drive", store.add_drive(&spare)).await
        }
    }
}

/// Ends all faults and mends their damage, after which the budget may be spent again.
pub(super) async fn heal(world: &World, store: &Store) -> Result<()> {
    world.log(format_args!("HEAL {:?}", world.harmed.borrow()));
    for drive in world.rack.drives() {
        faults::relent(world, &drive);
    }
    // A scrub that is under way may have passed the damage already.
    let mut scrubs_needed = 1 + usize::from(world.status(store).await?.scrub.is_some());
    // A scrub can find so much damage that the store gives a drive up, which takes another round.
    for _ in 0..4 {
        restore_drives(world, store).await?;
        wait_for_rebuild(world, store).await?;
        scrub(world, store).await?;
        scrubs_needed = scrubs_needed.saturating_sub(1);
        let status = world.status(store).await?;
        if scrubs_needed == 0 && status.drives.iter().all(|drive| in_service(&drive)) {
            wait_for_rebuild(world, store).await?;
            return declare_healed(world, store).await;
        }
    }
    bail!("the pool does not heal: {:?}", world.status(store).await?)
}

async fn declare_healed(world: &World, store: &Store) -> Result<()> {
    let status = world.status(store).await?;
    ensure!(
        status.health == Health::Ok && status.failures_tolerated == status.parity_shards,
        "the pool is not healthy after a scrub and a rebuild: {status:?}"
    );
    // A drive that has left the pool with all its data may stay in the rack; it must not matter.
    for (name, harm) in world.harmed.take() {
        if harm == Harm::Destroyed {
            world.rack.remove(&name);
        }
    }
    world.reshaped.set(false);
    world.stalled.set(false);
    world.heals.update(|heals| heals + 1);
    world.log(format_args!("HEALED"));
    world.count("heal");
    Ok(())
}

/// A pool whose drives have shrunk below its data gets more. Any other must manage as it is.
pub(super) async fn wait_for_rebuild(world: &World, store: &Store) -> Result<()> {
    while let Err(error) = in_time("the rebuild", store.wait_for_rebuild()).await? {
        let status = world.status(store).await?;
        let is_given_up = |drive: &DriveStatus| {
            !in_service(&drive) && world.harmed.borrow().contains_key(name_of(drive))
        };
        let serving = status.drives.iter().filter(in_service).count();
        if serving < world.config.drives && status.drives.iter().any(is_given_up) {
            // The store gives a failing drive up as soon as the rebuild lets it spare one.
            restore_drives(world, store).await?;
            continue;
        }
        let (used, capacity) = (status.used_bytes, status.capacity_bytes);
        ensure!(
            used > capacity,
            "the rebuild cannot end, though only {used} of {capacity} bytes are used: {error:?}"
        );
        add_spare(world, store).await?;
    }
    Ok(())
}

async fn add_spare(world: &World, store: &Store) -> Result<()> {
    let spare = new_spare(world).await?;
    world.log(format_args!("adding {spare}"));
    let added = in_time("add_drive", store.add_drive(&spare)).await?;
    added.map(drop).context("add_drive")
}

pub(super) async fn scrub(world: &World, store: &Store) -> Result<ScrubReport> {
    let report = in_time("scrub", store.scrub()).await?.context("scrub")?;
    world.log(format_args!("{report:?}"));
    ensure!(
        report.lost_chunks.is_empty(),
        "a scrub found loss: {report:?}"
    );
    if report.repaired_shards > 0 {
        world.count("scrub_repaired");
    }
    Ok(report)
}

/// Waits for the drives that are back, replaces the others, and makes up the pool's first size.
async fn restore_drives(world: &World, store: &Store) -> Result<()> {
    let harm_of = |drive: &DriveStatus| world.harmed.borrow().get(name_of(drive)).copied();
    let mut status = world.status(store).await?;
    for _ in 0..RETURN_SECONDS_MAX {
        let awaited = |drive: &DriveStatus| {
            drive.state == DriveState::Missing && harm_of(drive) != Some(Harm::Destroyed)
        };
        if !status.drives.iter().any(awaited) {
            break;
        }
        sleep(Duration::from_secs(1)).await;
        status = world.status(store).await?;
    }
    let serving = status.drives.iter().filter(in_service);
    let serving = serving.filter(|drive| harm_of(drive) != Some(Harm::Destroyed));
    let mut lacking = world.config.drives.saturating_sub(serving.count());
    for drive in &status.drives {
        let (name, harm) = (name_of(drive), harm_of(drive));
        let gone = matches!(drive.state, DriveState::Missing | DriveState::Failed);
        if !gone && harm != Some(Harm::Destroyed) {
            continue;
        }
        ensure!(
            drive.state != DriveState::Missing || harm >= Some(Harm::Faulty),
            "{name} is intact and in the rack, but the store has not taken it back"
        );
        world.log(format_args!("replacing {name}, which is {:?}", drive.state));
        let result = if lacking > 0 {
            let spare = new_spare(world).await?;
            let replaced = in_time("replace_drive", store.replace_drive(drive.id, &spare)).await?;
            replaced.map(|_| lacking -= 1)
        } else {
            in_time("fail_drive", store.fail_drive(drive.id)).await?
        };
        // It may have been rebuilt away meanwhile, or be on its way out already.
        if let Err(error) = result {
            let kinds = [ErrorKind::NotFound, ErrorKind::ConditionFailed];
            ensure!(kinds.contains(&error.kind()), "giving up {name}: {error:?}");
        }
    }
    for _ in 0..lacking {
        add_spare(world, store).await?;
    }
    Ok(())
}
