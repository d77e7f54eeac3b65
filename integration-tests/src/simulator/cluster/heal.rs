//! What the operator does once the faults are over, and what the cluster then owes.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use chunkserver::Health;
use chunkserver::cluster::{ClusterStatus, NodeState};
use tokio::time::{Instant, sleep};

use super::faults::{node_of, shard_keys};
use super::switchboard::{End, Trouble};
use super::world::World;

/// Every gateway has probed every node after this long, and renewed its view.
const SETTLING: Duration = Duration::from_secs(2);
/// A repair that has failed several times waits for minutes.
const PATIENCE: Duration = Duration::from_secs(600);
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
                false => operator.fail_node(node).await,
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
            "a catalog that was never restored is in doubt"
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
    world.is_calm.set(true);
    world.record.count("healed", format_args!(""));
    world
        .catalog
        .audit()
        .map_err(|cause| anyhow!("in the catalog, {cause}"))
}

fn is_whole(status: &ClusterStatus) -> bool {
    let is_done = |node: &chunkserver::cluster::NodeStatus| match node.state {
        NodeState::Online => !node.is_scrubbing,
        _ => !node.holds_shards,
    };
    status.health == Health::Ok && status.repairs == 0 && status.nodes.iter().all(is_done)
}

/// Runs `reads` while as many domains are cut off as `status` says that the cluster can lose.
pub async fn without_tolerated_hosts(
    world: &World,
    reads: impl Future<Output = Result<()>>,
) -> Result<()> {
    let tolerated = world
        .any_gateway()
        .await
        .cluster
        .status()
        .await?
        .failures_tolerated;
    // The reads may have found garbled shards.
    let promised = world.parity_shards - world.garbled.borrow().len();
    ensure!(
        tolerated >= promised,
        "a healed cluster tolerates {tolerated} failures"
    );
    let hosts = world.member_hosts();
    let mut domains = BTreeSet::new();
    while domains.len() < promised {
        domains.insert(world.dice.pick(&hosts).domain.clone());
    }
    world
        .record
        .count("read_without_hosts", format_args!("in {domains:?}"));
    let away = hosts.iter().filter(|host| domains.contains(&host.domain));
    let _troubles = Vec::from_iter(
        away.map(|host| (world.switchboard).cause(Trouble::Refused, End::Node(host.number), None)),
    );
    reads.await.with_context(|| format!("without {domains:?}"))
}

/// Once all chunks are deleted, no shard and no row may stay.
pub async fn wait_until_empty(world: &World) -> Result<()> {
    let cluster = world.any_gateway().await.cluster;
    let deadline = Instant::now() + PATIENCE;
    loop {
        sleep(world.garbage_grace / 2).await;
        let mut shards = Vec::new();
        for host in world.member_hosts() {
            shards.extend(host.call(shard_keys).await?);
            let violations = host.rack.violations();
            ensure!(
                violations.is_empty(),
                "a zone rule is broken: {violations:?}"
            );
        }
        let rows = world.catalog.rows();
        if rows.is_empty() && shards.is_empty() {
            return Ok(());
        }
        ensure!(Instant::now() < deadline, "{rows:?} and {shards:?} stay");
        // Only a scrub finds a shard that arrived after its intent had been collected.
        if rows.is_empty() {
            cluster.start_scrub().await?;
        }
    }
}
