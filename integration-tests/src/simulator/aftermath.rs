//! The last life of a run whose faults went beyond the promises.

use anyhow::{Context, Result, ensure};
use chunkserver::{DriveState, GetOptions, Store, ZoneUse};

use super::client::Clients;
use super::faults;
use super::forks::open_past_tears;
use super::index_limit::tools;
use super::opening::{check_recovery, open, try_open};
use super::world::{World, in_time, name_of};
use crate::payload::payload;

/// Whatever still works must give right bytes, nothing may hang, and `status` must be true.
pub(super) async fn pick_up_pieces(world: &World) -> Result<()> {
    let mut store = open(world).await?;
    if store.is_none() {
        let report = in_time("accept_loss", tools(world).accept_loss(world.rack.clone())).await?;
        store = open(world).await?;
        let opens = report.is_err() || store.is_some();
        ensure!(opens, "the pool stays shut after accepting {report:?}");
    }
    if let Some(store) = store {
        let clients = Clients::new(world, &store, 0);
        check_recovery(&clients, 1.0).await?;
        if world.dice.chance(0.5) {
            ruin_stripes(world, &store).await?;
        }
        let _ = in_time("scrub", store.scrub()).await?;
        check_recovery(&clients, 1.0).await?;
        test_tolerance(world, &store).await?;
    }
    let _ = in_time("check", tools(world).check(world.rack.clone())).await?;
    Ok(())
}

/// Garbles the same part of every data zone on more drives than parity covers.
async fn ruin_stripes(world: &World, store: &Store) -> Result<()> {
    let (dice, mut drives) = (&world.dice, world.status(store).await?.drives);
    drives.retain(|drive| drive.state == DriveState::Online);
    let offset = dice.below(world.config.zone_bytes) as u64;
    let noise = payload(dice.seed(), dice.pick(&[1, 20_000]));
    for _ in 0..drives.len().min(world.config.parity_shards + 1) {
        let drive = drives.swap_remove(dice.below(drives.len()));
        let name = name_of(&drive);
        world.log(format_args!("FAULT {name}: ruined at {offset}"));
        let map = store.zone_map(drive.id).await.unwrap_or_default();
        for (zone, usage) in (0..).zip(map) {
            if matches!(usage, ZoneUse::Data { .. }) {
                world.rack.drive(name).overwrite(zone, offset, &noise);
            }
        }
    }
    Ok(())
}

/// Closes the store. What it can read must then outlive as many drives as it claims to tolerate.
async fn test_tolerance(world: &World, store: &Store) -> Result<()> {
    // The first may have been under way, and past the damage.
    let scrubbed = in_time("scrub", store.scrub()).await?;
    let mut readable = Vec::new();
    for key in (0..world.key_count()).map(|key| world.key_name(key)) {
        let is_lost = scrubbed
            .as_ref()
            .is_ok_and(|scrub| scrub.lost_chunks.contains(&key));
        if !is_lost && let Ok(data) = in_time("get", store.get(&key, GetOptions::new())).await? {
            readable.push((key, data));
        }
    }
    let status = world.status(store).await?;
    let closed = in_time("close", store.close()).await?;
    if scrubbed.is_err() || closed.is_err() || status.failures_tolerated == 0 {
        return Ok(());
    }
    let mut drives: Vec<_> = status.drives.iter().collect();
    drives.retain(|drive| !matches!(drive.state, DriveState::Missing | DriveState::Failed));
    for _ in 0..status.failures_tolerated {
        faults::pull(
            world,
            name_of(drives.swap_remove(world.dice.below(drives.len()))),
        );
    }
    let claim = || format!("after the failures that it tolerates: {status:?}");
    let opened = open_past_tears(world, &world.rack, || try_open(world)).await;
    let store = opened.with_context(claim)?;
    for (key, data) in readable {
        let found = in_time("get", store.get(&key, GetOptions::new())).await?;
        ensure!(found.with_context(claim)? == data, "{key} has changed");
    }
    world.count("tolerance_tested");
    let _ = in_time("close", store.close()).await?;
    Ok(())
}
