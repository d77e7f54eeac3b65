//! What a cluster reports about itself, with advice.

use std::collections::BTreeSet;

use serde::Serialize;

use super::catalog::{NodeMode, Summary};
use super::format::names::NodeId;
use super::nodes::{Member, View};
use super::shared::Shared;
use crate::{Advice, Clocks, Health, PoolId, Result, Status, WorkerStatus};

/// A snapshot of a cluster.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct ClusterStatus {
    /// The cluster's identity.
    pub cluster_id: PoolId,
    /// k: the data shards of a blob.
    pub data_shards: usize,
    /// m: its parity shards.
    pub parity_shards: usize,
    /// The state of the cluster as a whole.
    pub health: Health,
    /// How many more hosts the worst-off data can lose.
    pub failures_tolerated: usize,
    /// How many standbys must have a commit of the catalog before it returns.
    pub catalog_failures_tolerated: usize,
    /// The catalog seems to be restored from a backup, so nothing is deleted.
    pub is_catalog_in_doubt: bool,
    /// This host's clock and the store's. `None` without buckets, since only S3 goes by them.
    pub clocks: Option<Clocks>,
    /// How many chunks there are.
    pub chunks: u64,
    /// How many of them lack too many shards to be read. Counting stops at 100,000.
    pub lost_chunks: u64,
    /// The sum of their lengths.
    pub live_bytes: u64,
    /// What users can store.
    pub capacity_bytes: u64,
    /// How many blobs wait for repair or for a drain. Counting stops at 100,000.
    pub repairs: u64,
    /// What is wrong and what to do about it, the most urgent first.
    pub advice: Vec<Advice>,
    /// Every node, by id.
    pub nodes: Vec<NodeStatus>,
    /// The background work of this process alone. JSON leaves it out.
    #[serde(skip)]
    pub workers: Vec<WorkerStatus>,
}

/// A snapshot of one node.
#[derive(Clone, Debug, PartialEq, Serialize)]
#[non_exhaustive]
pub struct NodeStatus {
    /// Its number in the cluster.
    pub id: NodeId,
    /// The identity of its pool.
    pub pool_id: PoolId,
    /// Its address.
    pub url: String,
    /// Its failure domain.
    pub domain: String,
    /// Its state.
    pub state: NodeState,
    /// Whether any chunk still needs a shard on it.
    pub holds_shards: bool,
    /// Whether it is being compared with the catalog, or is due for that.
    pub is_scrubbing: bool,
    /// The capacity of its pool.
    pub capacity_bytes: u64,
    /// How much of that is free, if it answers.
    pub writable_bytes: Option<u64>,
}

/// The state of one node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum NodeState {
    /// In full use.
    Online,
    /// It does not answer. It is taken back when it returns.
    Away,
    /// Still read, while its shards move to other nodes.
    Draining,
    /// Given up by the operator.
    Failed,
}

fn describe(member: &Member, summary: &Summary) -> NodeStatus {
    let id = member.node.id;
    let probe = member.node.probe().ok();
    NodeStatus {
        id,
        pool_id: PoolId(member.node.pool.as_u128()),
        url: member.node.url.clone(),
        domain: member.domain.clone(),
        state: match (member.mode, probe) {
            (NodeMode::Failed, _) => NodeState::Failed,
            (_, None) => NodeState::Away,
            (NodeMode::Draining, _) => NodeState::Draining,
            (NodeMode::Active, _) => NodeState::Online,
        },
        holds_shards: summary.holders.contains(&id),
        is_scrubbing: summary.scrubbing.contains(&id),
        capacity_bytes: member.capacity_bytes,
        writable_bytes: probe.map(|probe| probe.writable_bytes),
    }
}

pub(super) async fn read(shared: &Shared) -> Result<ClusterStatus> {
    let view = shared.view();
    let summary = shared.catalog.summary().await?;
    let nodes = Vec::from_iter(
        view.members
            .values()
            .map(|member| describe(member, &summary)),
    );
    let missed = nodes.iter().filter(|node| {
        node.holds_shards && matches!(node.state, NodeState::Away | NodeState::Failed)
    });
    let spare = summary.spare_shards.unwrap_or(view.parity_shards);
    let mut status = ClusterStatus {
        cluster_id: PoolId(u128::from(shared.names.0 as u64)),
        data_shards: view.data_shards,
        parity_shards: view.parity_shards,
        health: Health::Ok,
        failures_tolerated: spare
            .saturating_sub(BTreeSet::from_iter(missed.map(|node| &node.domain)).len()),
        catalog_failures_tolerated: summary.standbys_awaited,
        is_catalog_in_doubt: summary.doubt.is_some(),
        clocks: summary.has_buckets.then(|| shared.clock.read()),
        chunks: summary.chunks,
        lost_chunks: summary.lost_chunks,
        live_bytes: summary.live_bytes,
        capacity_bytes: view.capacity_bytes(),
        repairs: summary.repairs,
        advice: Vec::new(),
        nodes,
        workers: shared.workers.statuses(),
    };
    let is_short = status.failures_tolerated < view.parity_shards
        || status
            .nodes
            .iter()
            .any(|node| node.state == NodeState::Away);
    status.health = match view.width_now() {
        _ if status.lost_chunks > 0 => Health::DataLoss,
        Err(_) => Health::ReadOnly,
        Ok(width) if is_short || width < view.data_shards => Health::Degraded,
        Ok(_) => Health::Ok,
    };
    status.advice = advise(&status, &view, &summary);
    status
        .advice
        .extend(status.clocks.and_then(|_| shared.clock.advice()));
    Ok(status)
}

fn advise(status: &ClusterStatus, view: &View, summary: &Summary) -> Vec<Advice> {
    let mut all = Vec::new();
    let mut add = |subject: &str, problem: String, action: &str| {
        all.push(Advice {
            subject: subject.into(),
            problem,
            action: action.into(),
        })
    };
    if let Some(doubt) = &summary.doubt {
        let action = "restore a newer backup if there is one; otherwise save what was written since \
            with `cluster salvage`, and run `cluster accept-catalog`";
        add(
            "catalog",
            format!("it seems to be restored from a backup, so no shard is deleted: {doubt}"),
            action,
        );
    }
    if status.lost_chunks > 0 {
        let action = "bring back the nodes that are away; otherwise list the chunks with `chunkserver \
            ls --lost`, and put them again or remove them";
        add(
            "chunks",
            format!("{} lack too many shards to be read", status.lost_chunks),
            action,
        );
    }
    for (node, member) in status.nodes.iter().zip(view.members.values()) {
        let id = node.id;
        let subject = format!("node {id} ({})", node.url);
        match (node.state, member.node.probe()) {
            (NodeState::Away, Err(error)) => add(
                &subject,
                error.to_string(),
                &format!("bring it back, or give it up with `cluster fail {id}`"),
            ),
            (NodeState::Failed | NodeState::Draining, _) if node.holds_shards => add(
                &subject,
                "its shards are still to move".into(),
                "keep a gateway running",
            ),
            (NodeState::Online, Ok(probe)) if probe.health != Health::Ok => add(
                &subject,
                "its own pool is not healthy".into(),
                "run `chunkserver status` against it",
            ),
            (NodeState::Online, Ok(probe)) if probe.writable_bytes < node.capacity_bytes / 10 => {
                add(
                    &subject,
                    "it is over 90% full".into(),
                    "add drives or nodes, or delete chunks",
                )
            }
            _ => {}
        }
    }
    let online = status
        .nodes
        .iter()
        .filter(|node| node.state == NodeState::Online);
    let domains = BTreeSet::from_iter(online.map(|node| &node.domain)).len();
    let width = view.data_shards + view.parity_shards;
    if domains < width {
        let effect = if domains > view.parity_shards {
            "new data takes more space, and repairs wait"
        } else {
            "writes fail"
        };
        add(
            "hosts",
            format!("{domains} of the {width} that a blob needs are online, so {effect}"),
            "bring nodes back, or add some with `cluster add`",
        );
    }
    if let stuck @ 1.. = summary.stuck_repairs {
        let action = "see that other hosts have room; a gateway logs each cause at the debug level";
        add(
            "repairs",
            format!("those of {stuck} blobs keep failing"),
            action,
        );
    }
    let standbys = status.catalog_failures_tolerated;
    let parity = view.parity_shards;
    if !summary.has_fsync {
        add(
            "catalog",
            "PostgreSQL runs without fsync, so a power loss can destroy it".into(),
            "set fsync = on",
        );
    } else if standbys < parity {
        let action = format!(
            "turn on strict synchronous replication, with synchronous_node_count = {parity}"
        );
        add(
            "catalog",
            format!(
                "it is less safe than the data: a commit waits for {standbys} standbys, and the data \
                 survives {parity} hosts"
            ),
            &action,
        );
    }
    all
}

/// For clients that take a gateway for a node.
impl From<ClusterStatus> for Status {
    fn from(cluster: ClusterStatus) -> Self {
        Self {
            pool_id: cluster.cluster_id,
            data_shards: cluster.data_shards,
            parity_shards: cluster.parity_shards,
            allocator: "cluster".into(),
            health: cluster.health,
            failures_tolerated: cluster.failures_tolerated,
            advice: cluster.advice,
            clocks: cluster.clocks,
            chunks: cluster.chunks,
            lost_chunks: cluster.lost_chunks,
            live_bytes: cluster.live_bytes,
            used_bytes: cluster.live_bytes,
            capacity_bytes: cluster.capacity_bytes,
            workers: cluster.workers,
            ..Self::default()
        }
    }
}
