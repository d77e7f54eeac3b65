//! What the operator does once the faults are over, and what the cluster then owes.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use chunkserver::cluster::{ClusterStatus, NodeId, NodeState};
use chunkserver::{Chunks, Cluster, Compose, Health, ListOptions, OnLoss, Store};
use tokio::time::{Instant, sleep};

use super::faults::{node_of, shard_keys};
use super::world::World;

/// Every gateway has probed every node after this long, and renewed its view.
pub const SETTLING: Duration = Duration::from_secs(2);
/// A repair that has failed several times waits for minutes.
const PATIENCE: Duration = Duration::from_secs(600);
/// The snapshot of an empty catalog, and the records that make the next one due.
const RECORDS_MAX: usize = 48;
const POLL: Duration = Duration::from_millis(500);

/// Takes the hosts out that are to leave, adds the others, and waits for full protection.
pub async fn heal(world: &World) -> Result<()> {
    sleep(SETTLING).await;
    let operator = world.operator().await?;
    for host in world.member_hosts() {
        operator.add_node(&host.url, Some(&host.domain)).await?;
    }
    for host in world.hosts() {
        if !world.members.borrow().contains(&host.number)
            && let Some(node) = node_of(&operator, &host).await?
        {
            let outcome = match host.is_running() {
                true => operator.drain_node(node).await,
                false => fail_dead_node(&operator, node).await,
            };
            // It may just have left.
            if node_of(&operator, &host).await?.is_some() && outcome.is_err() {
                sleep(SETTLING).await;
                if node_of(&operator, &host).await?.is_some() {
                    outcome.context("a host cannot be taken out")?;
                }
            }
        }
    }
    drop(operator);
    sleep(SETTLING).await;
    let cluster = world.any_gateway().await.cluster;
    let deadline = Instant::now() + PATIENCE;
    loop {
        let status = cluster.status().await?;
        ensure!(
            !status.is_catalog_in_doubt,
            "the catalog is refused: {status:?}"
        );
        if is_whole(&status) {
            break;
        }
        ensure!(
            Instant::now() < deadline,
            "the cluster does not heal: {status:?}"
        );
        sleep(POLL).await;
    }
    world.harmed.take();
    world.unseen.take();
    world.is_calm.set(true);
    world.record.count("healed", format_args!(""));
    world
        .catalog
        .audit()
        .map_err(|cause| anyhow!("in the catalog, {cause}"))
}

/// The node may have held the only shard of an upload that was cut off.
async fn fail_dead_node(operator: &Cluster, node: NodeId) -> chunkserver::Result<()> {
    match operator.fail_node(node).await {
        Err(error) if error.to_string().contains("give up unclaimed blobs") => {
            operator.give_up_node(node, OnLoss::Accept).await
        }
        outcome => outcome,
    }
}

fn is_whole(status: &ClusterStatus) -> bool {
    let is_done = |node: &chunkserver::cluster::NodeStatus| match node.state {
        NodeState::Online => !node.is_scrubbing,
        _ => !node.holds_shards,
    };
    let is_log_whole = status.advice.iter().all(|advice| advice.subject != "log");
    status.health == Health::Ok
        && is_log_whole
        && status.repairs + status.conversions == 0
        && status.nodes.iter().all(is_done)
}

/// A healed cluster must tolerate all that it has promised.
pub async fn check_protection(world: &World) -> Result<()> {
    let status = world.any_gateway().await.cluster.status().await?;
    // Reads may have found garbled shards.
    let promised = world.parity_shards - world.garbled.borrow().len();
    ensure!(
        status.failures_tolerated >= promised,
        "a healed cluster says {status:?}"
    );
    Ok(())
}

async fn record_keys(store: Store) -> chunkserver::Result<Vec<String>> {
    let page = Chunks::list(&store, ListOptions::new()).await?;
    let keys = page.chunks.into_iter().map(|chunk| chunk.key);
    Ok(keys.filter(|key| key.contains("/l/")).collect())
}

/// Once all chunks are deleted, only unclaimed blobs and a short log may stay.
pub async fn wait_until_empty(world: &World) -> Result<()> {
    let cluster = world.any_gateway().await.cluster;
    let deadline = Instant::now() + PATIENCE;
    loop {
        sleep(world.garbage_grace / 2).await;
        let mut shards = Vec::new();
        let mut records = Vec::new();
        for host in world.member_hosts() {
            shards.extend(host.call(shard_keys).await?);
            records = std::cmp::max_by_key(records, host.call(record_keys).await?, Vec::len);
            let violations = host.rack.violations();
            ensure!(
                violations.is_empty(),
                "a zone rule is broken: {violations:?}"
            );
        }
        let rows = world.catalog.rows();
        if rows.is_empty() && shards.is_empty() && records.len() <= RECORDS_MAX {
            return Ok(());
        }
        ensure!(
            Instant::now() < deadline,
            "{rows:?}, {shards:?} and the records {records:?} stay: {:?}",
            cluster.status().await?
        );
        // The last snapshot may be of a catalog that was full of garbage. Changes bring the next.
        if rows.is_empty() && shards.is_empty() {
            world
                .record
                .count("long_snapshot_outlived", format_args!(""));
            cluster.compose("empty", Compose::new()).await?;
            cluster.delete_prefix("empty").await?;
        }
        if rows.is_empty() && !shards.is_empty() {
            cluster.start_scrub().await?;
            let unclaimed = cluster.unclaimed().await?;
            let count = unclaimed.count();
            world
                .record
                .count("unclaimed_deleted", format_args!("{count}"));
            ensure!(
                count == 0
                    || cluster
                        .delete_unclaimed(&unclaimed, OnLoss::Refuse)
                        .await
                        .is_err()
            );
            cluster.delete_unclaimed(&unclaimed, OnLoss::Accept).await?;
        }
    }
}
