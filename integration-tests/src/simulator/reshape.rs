//! An operator's changes of drives, and the causes for which the store may refuse them.

use anyhow::{Context, Result, bail, ensure};
use chunkserver::{
    DriveChange, DriveId, DriveState, DriveStatus, Error, ErrorKind, FormatOptions, OnLoss, Status,
    Store,
};

use super::forks::check_tolerance;
use super::world::{World, in_time, name_of};

pub(super) fn in_service(drive: &&DriveStatus) -> bool {
    matches!(drive.state, DriveState::Online | DriveState::Slow)
}

/// The shelf with the fewest zones in service, in a pool that has shelves.
pub(super) fn smallest_shelf(world: &World, status: &Status) -> Option<String> {
    let zones = |shelf: &String| {
        let drives = status.drives.iter().filter(in_service);
        drives
            .filter(|drive| drive.domain == *shelf)
            .map(|drive| drive.zones)
            .sum::<u32>()
    };
    (0..world.config.shelves)
        .map(|shelf| format!("shelf{shelf}"))
        .min_by_key(zones)
}

pub(super) async fn new_spare(world: &World, shelf: Option<String>) -> Result<String> {
    let name = world.add_blank_drive();
    let options = FormatOptions::new()
        .seed(world.dice.seed())
        .domain(&name, shelf.unwrap_or_default());
    let format = Store::format_spare(world.rack.only([&name]), options);
    let formatted = in_time("format_spare", format).await?;
    world.stop_if_unpowered().await;
    formatted.context("format_spare")?;
    Ok(name)
}

/// Makes a change as an operator does who gives up the domain limit when asked, and no data.
pub(super) async fn change_drive(
    world: &World,
    store: &Store,
    change: DriveChange,
) -> chunkserver::Result<DriveId> {
    match store.change_drive(change.clone(), OnLoss::Refuse).await {
        Err(error) if error.needs_accept_loss() && error.to_string().contains("no domain may") => {
            world.count("domain_limit_given_up");
            store.change_drive(change, OnLoss::Accept).await
        }
        outcome => outcome,
    }
}

/// Whether the pool's state is a reason to refuse `what` for the drive that was `old`.
fn explains_refusal(status: &Status, what: &str, old: &DriveStatus, error: &Error) -> bool {
    let Some(drive) = status.drives.iter().find(|drive| drive.id == old.id) else {
        return error.kind() == ErrorKind::NotFound;
    };
    let is_active =
        |other: &&DriveStatus| !matches!(other.state, DriveState::Draining | DriveState::Failed);
    let others = status.drives.iter().filter(|other| other.id != drive.id);
    let sure_to_stay = others
        .filter(is_active)
        .filter(|other| other.state != DriveState::Missing)
        .count();
    let is_short =
        error.to_string().contains(" short; ") && 4 * status.used_bytes > status.capacity_bytes;
    let has_cause = match what {
        "drain_drive" => is_short || sure_to_stay < status.data_shards + status.parity_shards,
        "fail_drive" => is_short || status.failures_tolerated == 0,
        "cancel_drain" => {
            drive.state == DriveState::Failed
                || drive.bad_zones > 0
                || drive.free_zones == drive.zones
                || error.to_string().contains("is empty")
        }
        _ => is_short,
    };
    has_cause && error.kind() == ErrorKind::ConditionFailed
}

/// Makes a change about `drive` that the pool's state may rule out. Says whether it was made.
pub(super) async fn administer<T>(
    world: &World,
    store: &Store,
    what: &str,
    drive: &DriveStatus,
    call: impl Future<Output = chunkserver::Result<T>>,
) -> Result<bool> {
    world.reshaped.set(true);
    let result = in_time(what, call).await?;
    let outcome = result.as_ref().map(drop).map_err(Error::kind);
    world.log(format_args!("{what}: {outcome:?}"));
    let Err(error) = result else {
        world.count(what);
        return Ok(true);
    };
    let status = world.status(store).await?;
    let is_at_risk = error.kind() == ErrorKind::Unavailable && world.writes_at_risk();
    if !(is_at_risk || world.anything_goes() || explains_refusal(&status, what, drive, &error)) {
        bail!("{what} failed without cause: {error:?}, in {status:?}");
    }
    Ok(false)
}

/// Adds, replaces, drains or relabels a drive, and does not wait for the data to move.
pub(super) async fn reshape(world: &World, store: &Store, status: &Status) -> Result<()> {
    let drive = &world.dice.pick(&status.drives);
    let shelf = smallest_shelf(world, status);
    world.log(format_args!("RESHAPE around {}", name_of(drive)));
    match (world.dice.below(10), shelf) {
        (0..3, _) => {
            let is_draining = administer(
                world,
                store,
                "drain_drive",
                drive,
                change_drive(world, store, DriveChange::Drain(drive.id)),
            )
            .await?;
            if is_draining && world.dice.chance(0.3) {
                administer(
                    world,
                    store,
                    "cancel_drain",
                    drive,
                    change_drive(world, store, DriveChange::Cancel(drive.id)),
                )
                .await?;
            }
        }
        (3..6, _) => {
            let spare = new_spare(world, None).await?;
            let call = change_drive(world, store, DriveChange::Replace(drive.id, spare));
            administer(world, store, "replace_drive", drive, call).await?;
        }
        (6, Some(shelf)) => {
            administer(
                world,
                store,
                "label_drive",
                drive,
                change_drive(world, store, DriveChange::Label(drive.id, shelf)),
            )
            .await?;
        }
        (_, shelf) => {
            let spare = new_spare(world, shelf).await?;
            let call = change_drive(world, store, DriveChange::Add(spare.clone()));
            let is_added = administer(world, store, "add_drive", drive, call).await?;
            // Only a root says that the drive has joined, so this shows whether that root is durable.
            if is_added
                && world.dice.chance(0.5)
                && let Some(fork) = check_tolerance(world, store).await?
            {
                ensure!(
                    fork.drives.iter().any(|drive| name_of(drive) == spare),
                    "a crash undoes the adding of {spare}"
                );
            }
        }
    }
    Ok(())
}
