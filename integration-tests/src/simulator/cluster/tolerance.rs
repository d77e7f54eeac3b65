//! Holding `status` to its word: everything must be read without the hosts that it says may fail.

use std::collections::BTreeSet;

use anyhow::{Context, Result};
use chunkserver::cluster::NodeState;
use tokio::time::sleep;

use super::chunks::ChunkClients;
use super::disasters::await_log;
use super::harms;
use super::heal::SETTLING;
use super::switchboard::{End, Trouble};
use super::world::World;

/// Takes `status` now, cuts off as many domains as it tolerates, and reads everything. No client
/// may be running. `unseen` domains have lost shards in a way that only a read or a scrub shows.
pub async fn check(world: &World, clients: &ChunkClients<'_>, unseen: usize) -> Result<()> {
    let cluster = match world.dice.chance(0.5) {
        true => world.operator().await?,
        false => world.any_gateway().await.cluster,
    };
    let status = cluster.status().await?;
    let tolerated = status.failures_tolerated.saturating_sub(unseen);
    if tolerated == 0 {
        return Ok(());
    }
    let mut sound = status.nodes.clone();
    sound.retain(|node| matches!(node.state, NodeState::Online | NodeState::Draining));
    let mut domains = BTreeSet::new();
    while domains.len() < tolerated && !sound.is_empty() {
        domains.insert(world.dice.pick(&sound).domain);
        sound.retain(|node| !domains.contains(&node.domain));
    }
    world
        .record
        .count("read_without_hosts", format_args!("in {domains:?}"));
    let mut away = world.hosts();
    away.retain(|host| domains.contains(&host.domain));
    let ends = away.iter().map(|host| End::Node(host.number));
    let troubles =
        Vec::from_iter(ends.map(|end| world.switchboard.cause(Trouble::Refused, end, None)));
    // A gateway may not have seen the catalog, or a node, come back yet.
    let reader = world.operator().await?;
    let was_calm = world.is_calm.replace(true);
    let outcome = clients.check_through(&reader).await;
    world.is_calm.set(was_calm);
    drop(troubles);
    sleep(SETTLING).await;
    outcome.with_context(|| format!("without {domains:?}, after {status:?}"))
}

/// Harms one node of a healed cluster, and checks `status` at a random instant after that.
pub async fn check_after_harm(world: &World, clients: &ChunkClients<'_>) -> Result<()> {
    let dice = &world.dice;
    let unseen = world.garbled.borrow().len();
    if unseen >= world.parity_shards {
        return Ok(());
    }
    let host = dice.pick(&world.member_hosts());
    let copy = harms::copy_drives(world, &host);
    clients.run(4).await?;
    await_log(world).await?;
    world.is_calm.set(false);
    world.harmed.borrow_mut().insert(host.domain.clone());
    let kills_pool = dice.chance(0.5);
    match kills_pool {
        true => harms::kill_pool(world, &host).await,
        false => harms::roll_back(world, &host, &copy).await?,
    }
    sleep(dice.millis(dice.pick(&[1, 2000, 8000]))).await;
    check(world, clients, unseen).await?;
    if kills_pool {
        harms::revive_pool(world, &host).await?;
    }
    Ok(())
}
