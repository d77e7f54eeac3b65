//! Ways in which a node loses its data and keeps answering.

use std::time::Duration;

use anyhow::Result;
use chunkserver::device::sim::SimRack;
use chunkserver::{Batch, Chunks, Compose, Store};
use tokio::time::timeout;

use super::hosts::Host;
use super::world::World;

/// The host's drives as a power loss would leave them now.
pub fn copy_drives(world: &World, host: &Host) -> SimRack {
    let copy = host.rack.fork(world.dice.seed());
    copy.power_loss();
    copy
}

/// Restarts a host on an earlier copy of its drives.
pub async fn roll_back(world: &World, host: &Host, copy: &SimRack) -> Result<()> {
    world
        .record
        .count("node_rolled_back", format_args!("{}", host.url));
    host.cut_power().await;
    for drive in host.rack.drives() {
        drive.restore_from(&copy.drive(&drive.name()));
    }
    Ok(host.start(world.dice.seed()).await?)
}

/// Takes two of a running host's three drives away, and lets its store notice.
pub async fn kill_pool(world: &World, host: &Host) {
    world
        .record
        .count("pool_killed", format_args!("{}", host.url));
    host.rack
        .drives()
        .iter()
        .take(2)
        .for_each(|drive| drive.vanish());
    let write = |store: Store| async move {
        Chunks::batch(&store, Batch::new().compose("touch", Compose::new())).await
    };
    let _ = timeout(Duration::from_secs(1), host.call(write)).await;
}

/// Brings the drives back, with a restart of the host.
pub async fn revive_pool(world: &World, host: &Host) -> Result<()> {
    host.cut_power().await;
    host.rack.drives().iter().for_each(|drive| drive.reappear());
    Ok(host.start(world.dice.seed()).await?)
}
