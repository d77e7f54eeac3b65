//! Bringing the pool back to full health, by an operator or by itself.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use chunkserver::{DriveChange, DriveState, DriveStatus, ErrorKind, Health, ScrubReport, Store};
use tokio::time::sleep;

use super::client::Clients;
use super::faults;
use super::reshape::{change_drive, in_service, new_spare, smallest_shelf};
use super::world::{Harm, World, in_time, name_of};

/// How long a drive that is back may go unnoticed.
pub(super) const RETURN_SECONDS_MAX: u64 = 90;

/// Ends all faults, and leaves the store without a single call. What it can mend by itself, it
/// must have mended by the end.
pub(super) async fn quiet_spell(clients: &Clients<'_>) -> Result<()> {
    let (world, store) = (clients.world, clients.store);
    world.log(format_args!("QUIET"));
    for drive in world.rack.drives() {
        faults::relent(world, &drive);
    }
    let _silence = clients.calls.write().await;
    sleep(Duration::from_secs(RETURN_SECONDS_MAX)).await;
    let status = world.status(store).await?;
    let mut missing = status
        .drives
        .iter()
        .filter(|drive| drive.state == DriveState::Missing);
    if let Some(drive) = missing
        .clone()
        .find(|drive| world.harmed.borrow().get(name_of(drive)) < Some(&Harm::Faulty))
    {
        bail!(
            "{} is in the rack, and the store has not taken it back by itself",
            name_of(drive)
        );
    } else if missing.next().is_none()
        && status.rebuild.is_some()
        && world.worst_harm() != Some(Harm::Faulty)
    {
        let is_possible = in_time("the rebuild", store.wait_for_rebuild())
            .await?
            .is_ok();
        ensure!(!is_possible, "the rebuild waited for a call: {status:?}");
    }
    world.count("quiet_spell");
    Ok(())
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
    let has_limit = status
        .advice
        .iter()
        .all(|advice| advice.subject != "failure domains");
    ensure!(
        !has_limit || status.domain_failures_tolerated != Some(0),
        "no shelf may fail: {status:?}"
    );
    // A drive that has left the pool with all its data may stay in the rack; it must not matter.
    for (name, harm) in world.harmed.take() {
        if harm == Harm::Destroyed {
            world.rack.remove(&name);
        }
    }
    world.reshaped.set(false);
    world.stalled.set(false);
    world.has_slowed_a_drive.set(false);
    world.heals.update(|heals| heals + 1);
    world.log(format_args!("HEALED"));
    world.count("heal");
    Ok(())
}

/// Waits for the conversion and the rebuild. A pool whose drives have shrunk below its data gets
/// more. Any other must manage as it is.
pub(super) async fn wait_for_rebuild(world: &World, store: &Store) -> Result<()> {
    let mend = async || {
        store.wait_for_conversion().await?;
        store.wait_for_rebuild().await
    };
    let mut may_ask_again = true;
    while let Err(error) = in_time("the rebuild", mend()).await? {
        let status = world.status(store).await?;
        let is_given_up = |drive: &DriveStatus| {
            !in_service(&drive) && world.harmed.borrow().contains_key(name_of(drive))
        };
        let serving = status.drives.iter().filter(in_service).count();
        // The store gives a failing drive up as soon as the rebuild lets it spare one. And it may
        // have refused to fail a missing drive for lack of room, before a spare was added.
        let lacks_drives = serving < world.config.drives;
        if status.drives.iter().any(is_given_up) && (lacks_drives || may_ask_again) {
            may_ask_again &= lacks_drives;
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
    let shelf = smallest_shelf(world, &world.status(store).await?);
    let spare = new_spare(world, shelf).await?;
    world.log(format_args!("adding {spare}"));
    let call = change_drive(world, store, DriveChange::Add(spare));
    let added = in_time("add_drive", call).await?;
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
            let spare = new_spare(world, None).await?;
            let call = change_drive(world, store, DriveChange::Replace(drive.id, spare));
            let replaced = in_time("replace_drive", call).await?;
            replaced.map(|_| lacking -= 1)
        } else {
            let call = change_drive(world, store, DriveChange::Fail(drive.id));
            in_time("fail_drive", call).await?.map(drop)
        };
        // It may have been rebuilt away meanwhile, or be on its way out already.
        if let Err(error) = result {
            let kinds = [ErrorKind::NotFound, ErrorKind::ConditionFailed];
            ensure!(kinds.contains(&error.kind()), "giving up {name}: {error:?}");
            world.log(format_args!("{name} stays: {error}"));
            lacking += usize::from(lacking == 0 && error.to_string().contains(" short; "));
        }
    }
    for _ in 0..lacking {
        add_spare(world, store).await?;
    }
    Ok(())
}
