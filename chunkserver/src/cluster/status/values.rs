//! The values that `status` gives.

use serde::Serialize;

use crate::cluster::format::names::NodeId;
use crate::{Advice, Clocks, Health, PoolId, Status, WorkerStatus};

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
    /// How many standbys of the catalog are streaming and have each commit before it returns.
    pub catalog_failures_tolerated: usize,
    /// The catalog is a copy, or is behind the log on the nodes, so it serves no calls.
    pub is_catalog_in_doubt: bool,
    /// The age of the oldest change that is not in the log on the nodes yet.
    pub log_lag_seconds: f64,
    /// How many gateways run.
    pub gateways: usize,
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
    /// How much more could be placed on the nodes now.
    pub writable_bytes: u64,
    /// The share of the drives' bytes that users get, after the parity of the pools and of the cluster.
    pub usable_share: Option<f64>,
    /// How many blobs wait for repair, a drain or a move. Counting stops at 100,000.
    pub repairs: u64,
    /// How many are to be rewritten in the cluster's layout. Counting stops at 100,000.
    pub conversions: u64,
    /// How many are on the nodes and not in the catalog. Counting stops at 100,000.
    pub unclaimed_blobs: u64,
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
    /// Whether any chunk still needs a shard on it, or its drain has anything else to wait for.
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
    /// It answers, but cannot read all its data, or may lack shards until a scrub has ended.
    Impaired,
    /// Still read, while its shards move to other nodes.
    Draining,
    /// Given up by the operator.
    Failed,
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
