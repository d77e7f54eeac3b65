//! Holding `status` to its word, on a copy of the rack that is taken while the clients work.

use std::collections::BTreeSet;
use std::pin::pin;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use chunkserver::device::sim::SimRack;
use chunkserver::{DriveState, DriveStatus, Error, ErrorKind, GetOptions, Status, Store};
use tokio::time::timeout;

use super::index_limit::tools;
use super::model::{Floor, History, Marks};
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
/// key. Returns the status with which the copy opened, unless there was nothing to check.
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
    let marks = marks_of(world);
    rack.power_loss();
    let away = status.drives.iter().filter(|drive| !is_counted_on(drive));
    let names: Vec<_> = losses.into_iter().chain(away).map(name_of).collect();
    world.log(format_args!("FORK without {names:?}"));
    let drives = rack.drives().into_iter();
    drives
        .filter(|drive| names.contains(&drive.name().as_str()))
        .for_each(|drive| drive.vanish());

    let claim = || format!("in a fork without {names:?}, after {status:?}");
    let copy = open_fork(world, &rack).await.with_context(claim)?;
    let opened = copy.status().await?;
    read_fork(world, &copy, &marks).await.with_context(claim)?;
    world.count("fork_checked");
    Ok(Some(opened))
}

pub(super) fn marks_of(world: &World) -> Vec<Marks> {
    world.keys.borrow().iter().map(History::marks).collect()
}

/// Opens a copy of the rack, which only what a power loss has torn may hinder.
pub(super) async fn open_fork(world: &World, rack: &SimRack) -> Result<Store> {
    let open = || in_time("open", Store::open(rack.clone(), world.options()));
    open_past_tears(world, rack, open).await
}

/// Opens a pool, and accepts the loss of torn writes first if they give it cause to refuse.
pub(super) async fn open_past_tears<F: Future<Output = Result<chunkserver::Result<Store>>>>(
    world: &World,
    rack: &SimRack,
    open: impl Fn() -> F,
) -> Result<Store> {
    match open().await? {
        Err(error) if is_torn_beyond_judgement(world, rack, &error) => {
            accept_torn_writes(world, rack).await?;
            Ok(open().await??)
        }
        opened => Ok(opened?),
    }
}

/// Whether an open had cause to refuse: a power loss has left sectors unreadable, or drives or zones
/// are absent and others show damage. A power loss can leave such bytes, and rot stays in a zone
/// that was freed.
fn is_torn_beyond_judgement(world: &World, rack: &SimRack, error: &Error) -> bool {
    let has_torn = |rack: &SimRack| {
        let events = rack.events();
        ["GarbledTail", "TornTail", "BitRot"]
            .iter()
            .any(|event| events.contains_key(*event))
    };
    let message = error.to_string();
    let is_about_tears = ["which of the last writes", "without its newest root"]
        .iter()
        .any(|words| message.contains(words));
    let lacks_drives = ["is missing", "has failed", "is an old copy", "are absent"]
        .iter()
        .any(|words| message.contains(words));
    let lacks_zones = world.rack.events().contains_key("OfflineZone");
    let looks_like_damage = is_about_tears
        && (lacks_drives || lacks_zones)
        && (has_torn(rack) || has_torn(&world.rack));
    error.kind() == ErrorKind::Unavailable && (world.config.tears_sectors || looks_like_damage)
}

/// What a power loss has torn was never acknowledged, so accepting its loss must lose nothing.
async fn accept_torn_writes(world: &World, rack: &SimRack) -> Result<()> {
    world.count(match world.config.tears_sectors {
        true => "open_in_doubt_over_torn_sectors",
        false => "open_in_doubt_over_torn_writes",
    });
    let report = in_time("accept_loss", tools(world).accept_loss(rack.clone())).await?;
    world.stop_if_unpowered().await;
    let report = report.context("accept_loss")?;
    let is_whole =
        report.lost_chunks.is_empty() && report.lost_entries == 0 && !report.index_rebuilt;
    ensure!(is_whole, "torn writes have cost {report:?}");
    Ok(())
}

/// Reads every key of a fork that was taken at `marks`.
pub(super) async fn read_fork(world: &World, copy: &Store, marks: &[Marks]) -> Result<()> {
    for (key, &marks) in marks.iter().enumerate() {
        let name = world.key_name(key);
        let found = match in_time("get", copy.get(&name, GetOptions::new())).await? {
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            found => Some(found?),
        };
        let history = world.history(key);
        let mut states = history.candidates(marks, Floor::Durable).into_iter();
        let is_right = states.any(|state| history.content(state) == found);
        ensure!(is_right, "{name} is wrong");
    }
    Ok(())
}
