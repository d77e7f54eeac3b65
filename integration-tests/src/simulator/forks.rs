//! Holding `status` to its word, on a copy of the rack that is taken while the clients work.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use chunkserver::{DriveState, DriveStatus, ErrorKind, GetOptions, Status, Store};
use tokio::time::timeout;

use super::model::{Floor, History};
use super::world::{Harm, World, in_time, name_of};

fn is_counted_on(drive: &&DriveStatus) -> bool {
    !matches!(drive.state, DriveState::Missing | DriveState::Failed)
}

/// The drives that `status` lets go, besides those that it does not count on. `None` if faults that
/// the store may not have noticed are more than it tolerates.
fn choose_losses<'a>(world: &World, status: &'a Status) -> Option<Vec<&'a DriveStatus>> {
    let dice = &world.dice;
    let is_in_doubt = |drive: &&DriveStatus| {
        let name = name_of(drive);
        world.pulled.borrow().contains(name)
            || world.harmed.borrow().get(name) >= Some(&Harm::Faulty)
    };
    let (mut losses, mut sound): (Vec<_>, Vec<_>) = status
        .drives
        .iter()
        .filter(is_counted_on)
        .partition(is_in_doubt);
    let domains = status.domain_failures_tolerated.unwrap_or(0);
    if losses.is_empty() && domains > 0 && dice.chance(0.5) {
        world.count("fork_lost_domains");
        let labels: BTreeSet<_> = (0..domains).map(|_| &dice.pick(&sound).domain).collect();
        sound.retain(|drive| !drive.domain.is_empty() && labels.contains(&drive.domain));
        return Some(sound);
    }
    for _ in 0..status.failures_tolerated.checked_sub(losses.len())? {
        losses.push(sound.swap_remove(dice.below(sound.len())));
    }
    // A pool that tolerates nothing may be beyond that already, until its drives return.
    (status.failures_tolerated > 0).then_some(losses)
}

/// Cuts the power of a copy of the rack, takes away all that `status` tolerates, and reads every
/// key. Returns the copy's status, unless there was nothing to check.
pub(super) async fn check_tolerance(world: &World, store: &Store) -> Result<Option<Status>> {
    check_fork(world, world.status(store).await?).await
}

/// Awaits a durable write. Returns its outcome, and whether it was answered while a slow drive's
/// members were short, which only a fork can show to be harmless.
pub(super) async fn watch_parity<T>(
    world: &World,
    store: &Store,
    write: impl Future<Output = T>,
) -> Result<(T, bool)> {
    let mut write = pin!(write);
    let ended = |status: &Status| status.events.get("member_ended").copied();
    while world.worst_harm() == Some(Harm::Slowed) {
        let before = world.status(store).await?;
        if let Ok(outcome) = timeout(Duration::from_millis(5), &mut write).await {
            // Members that were ended at the very instant of the answer say nothing about it.
            let after = world.status(store).await?;
            let is_short = after.failures_tolerated < after.parity_shards;
            return Ok((
                outcome,
                is_short && ended(&before) == ended(&after) && world.last_whole.get().is_some(),
            ));
        }
    }
    Ok((write.await, false))
}

/// Like [`check_tolerance`], with m drives taken away whatever `status` says.
pub(super) async fn check_full_parity(world: &World, store: &Store) -> Result<()> {
    let mut status = world.status(store).await?;
    status.failures_tolerated = status.parity_shards;
    let checked = check_fork(world, status).await;
    checked
        .map(drop)
        .context("a write was acknowledged around a slow drive")
}

async fn check_fork(world: &World, status: Status) -> Result<Option<Status>> {
    let Some(losses) = choose_losses(world, &status).filter(|_| !world.reckless.get()) else {
        return Ok(None);
    };
    let rack = world.rack.fork(world.dice.seed());
    let marks: Vec<_> = world.keys.borrow().iter().map(History::marks).collect();
    rack.power_loss();
    let away = status.drives.iter().filter(|drive| !is_counted_on(drive));
    let names: Vec<_> = losses.into_iter().chain(away).map(name_of).collect();
    world.log(format_args!("FORK without {names:?}"));
    let drives = rack.drives().into_iter();
    drives
        .filter(|drive| names.contains(&drive.name().as_str()))
        .for_each(|drive| drive.vanish());

    let claim = || format!("in a fork without {names:?}, after {status:?}");
    let copy = match in_time("open", Store::open(rack, world.config.options(&world.dice))).await? {
        Err(error) if world.config.tears_sectors && error.kind() == ErrorKind::Unavailable => {
            return Ok(None);
        }
        opened => opened.with_context(claim)?,
    };
    for (key, marks) in marks.into_iter().enumerate() {
        let name = world.key_name(key);
        let found = match in_time("get", copy.get(&name, GetOptions::new())).await? {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found.with_context(claim)?),
        };
        let history = world.history(key);
        let mut states = history.candidates(marks, Floor::Durable).into_iter();
        ensure!(
            states.any(|state| history.content(state) == found),
            "{name} is wrong {}",
            claim()
        );
    }
    world.count("fork_checked");
    Ok(Some(copy.status().await?))
}
