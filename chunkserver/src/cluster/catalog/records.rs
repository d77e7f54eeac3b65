//! The values that the catalog takes and gives.

use std::time::{Duration, SystemTime};

use uuid::Uuid;

use crate::api::Basis;
use crate::cluster::format::extents::Extents;
use crate::cluster::format::layout::Layout;
use crate::cluster::format::names::{BlobId, IntentId, NodeId};
use crate::cluster::format::rows::{BlobRow, NodeRow, ShardRow, uuid};
use crate::meta::Record;
use crate::{Attributes, ChunkInfo, Clocks, Version};

/// How long the catalog lets things last that one gateway has begun.
#[derive(Clone, Copy)]
pub struct Terms {
    /// For intents, leases and claims of work.
    pub lease: Duration,
    /// From when nothing needs a shard until it is deleted.
    pub garbage_grace: Duration,
    /// From when a node stops answering until it is written off.
    pub repair_grace: Duration,
}

impl Terms {
    /// How long a chunk or a blob is left alone before it is rewritten.
    pub fn rest(self) -> Duration {
        5 * self.lease
    }
}

/// The cluster's id, and the layout of new blobs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    pub id: i64,
    pub data_shards: usize,
    pub parity_shards: usize,
}

/// What the operator has decided about a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NodeMode {
    Active,
    Draining,
    Failed,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NodeRecord {
    pub id: NodeId,
    pub pool: Uuid,
    pub url: String,
    pub domain: String,
    pub mode: NodeMode,
    /// It has failed, or has been away for longer than the repair grace.
    pub is_written_off: bool,
    /// It may lack shards that the catalog names, until its scrub has ended.
    pub is_suspect: bool,
    pub capacity_bytes: u64,
}

impl From<&NodeRecord> for NodeRow {
    fn from(node: &NodeRecord) -> Self {
        Self {
            id: node.id,
            pool: node.pool.as_bytes().into(),
            url: node.url.clone(),
            domain: node.domain.clone(),
            is_draining: node.mode == NodeMode::Draining,
            is_failed: node.mode == NodeMode::Failed,
            is_suspect: node.is_suspect,
            capacity_bytes: node.capacity_bytes,
        }
    }
}

impl From<&NodeRow> for NodeRecord {
    fn from(row: &NodeRow) -> Self {
        Self {
            id: row.id,
            pool: uuid(&row.pool),
            url: row.url.clone(),
            domain: row.domain.clone(),
            mode: match (row.is_failed, row.is_draining) {
                (true, _) => NodeMode::Failed,
                (false, true) => NodeMode::Draining,
                (false, false) => NodeMode::Active,
            },
            is_written_off: row.is_failed,
            is_suspect: row.is_suspect,
            capacity_bytes: row.capacity_bytes,
        }
    }
}

/// How far the scrub of a node has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScrubCursor {
    pub node: NodeId,
    /// It grows whenever the scrub starts anew.
    pub round: i32,
    pub after: Option<BlobId>,
}

/// What a gateway says about itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct GatewayReport {
    pub id: i64,
    pub host_name: String,
    /// The nodes that it can use, by id.
    pub reached: Vec<NodeId>,
    /// Why it cannot use one of the others.
    pub problem: String,
}

impl GatewayReport {
    /// Whether another gateway can use all nodes that this one can, and more.
    pub fn is_sick(&self, others: &[Self]) -> bool {
        others.iter().any(|other| {
            other.reached.len() > self.reached.len()
                && self.reached.iter().all(|node| other.reached.contains(node))
        })
    }
}

/// A shard that is to go to another node, to even out the free space.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Move {
    pub from: NodeId,
    pub to: NodeId,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct UnclaimedBlob {
    pub id: BlobId,
    pub shards: Vec<(NodeId, IntentId)>,
}

pub struct NewNode<'a> {
    pub pool: Uuid,
    pub url: &'a str,
    /// Without one, a known node keeps its domain, and a new node gets `host`.
    pub domain: Option<&'a str>,
    pub host: &'a str,
    pub capacity_bytes: u64,
}

#[derive(Clone, Debug)]
pub struct StoredChunk {
    pub info: ChunkInfo,
    pub extents: Extents,
}

impl Record for StoredChunk {
    fn version(&self) -> Version {
        self.info.version
    }

    fn length(&self) -> u64 {
        self.info.length
    }

    fn attributes(&self) -> &Attributes {
        &self.info.attributes
    }
}

/// What a lookup has found.
pub struct FoundChunks {
    /// Those that exist, in any order. They have their extents only for a download.
    pub chunks: Vec<StoredChunk>,
    /// For a download, the blobs that the chunks start with.
    pub blobs: Vec<Blob>,
    pub basis: Basis,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shard {
    /// Its number in the blob.
    pub index: usize,
    pub node: NodeId,
    pub intent: IntentId,
    /// Its node was found to lack it, or to have it wrong.
    pub is_lost: bool,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Blob {
    pub layout: Layout,
    /// In their order.
    pub shards: Vec<Shard>,
    /// No chunk uses it.
    pub is_dead: bool,
}

impl Blob {
    /// The nodes of its shards, but for those with these numbers.
    pub fn nodes_beside(&self, indexes: &[usize]) -> Vec<NodeId> {
        let others = self
            .shards
            .iter()
            .filter(|shard| !indexes.contains(&shard.index));
        others.map(|shard| shard.node).collect()
    }

    /// Whether the shards that `new` are to replace are still those of `earlier`.
    pub fn can_replace(&self, earlier: &Self, new: &[Shard]) -> bool {
        let is_same =
            |new: &Shard| self.shards[new.index].intent == earlier.shards[new.index].intent;
        !self.is_dead && new.iter().all(is_same)
    }
}

impl From<&Blob> for BlobRow {
    fn from(blob: &Blob) -> Self {
        let shard = |shard: &Shard| ShardRow {
            node: shard.node,
            intent: shard.intent,
            is_lost: shard.is_lost,
        };
        Self {
            id: blob.layout.blob.as_bytes().into(),
            length: blob.layout.length,
            data_shards: blob.layout.data_shards as u32,
            shards: blob.shards.iter().map(shard).collect(),
        }
    }
}

impl From<&BlobRow> for Blob {
    fn from(row: &BlobRow) -> Self {
        let shard = |(index, row): (usize, &ShardRow)| Shard {
            index,
            node: row.node,
            intent: row.intent,
            is_lost: row.is_lost,
        };
        let data_shards = row.data_shards as usize;
        Self {
            layout: Layout {
                blob: uuid(&row.id),
                length: row.length,
                data_shards,
                parity_shards: row.shards.len().saturating_sub(data_shards),
            },
            shards: row.shards.iter().enumerate().map(shard).collect(),
            is_dead: false,
        }
    }
}

/// Shards that are durable on their nodes, and the intents that they were written under.
#[derive(Clone, Default)]
pub struct WrittenShards {
    pub shards: Vec<Shard>,
    pub intents: Vec<IntentId>,
}

/// What a lease keeps.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Leased {
    Intent(IntentId),
    /// The blob is being read.
    Blob(BlobId),
    Repair(BlobId),
    Name(String),
}

#[derive(Default)]
pub struct SavedClock {
    /// `None` until a gateway starts the clock.
    pub time: Option<SystemTime>,
    pub wrong_host: Option<WrongHost>,
}

/// The last gateway whose host disagreed with the store's clock, and what both clocks said then.
#[derive(Clone)]
pub struct WrongHost {
    pub name: String,
    pub clocks: Clocks,
}

/// Counts of blobs and of lost chunks stop at 100,000.
#[derive(Debug, Default)]
pub struct Summary {
    pub has_buckets: bool,
    pub lost_chunks: u64,
    pub repairs: u64,
    /// Those that have failed three times or more.
    pub stuck_repairs: u64,
    /// If any shard is lost: how many more the worst-off blob can lose.
    pub spare_shards: Option<usize>,
    /// The least parity shards that a live blob was written with.
    pub parity_shards_min: Option<usize>,
    /// The live blobs whose layout is not the cluster's.
    pub conversions: u64,
    pub unclaimed_blobs: u64,
    /// How many standbys must have a commit before it returns, and how many are receiving them.
    pub standbys_awaited: usize,
    pub standbys_streaming: usize,
    /// The replication slots that no standby is using.
    pub idle_slots: Vec<String>,
    pub gateways: Vec<GatewayReport>,
    pub has_fsync: bool,
    /// The nodes that have a shard of a live blob.
    pub holders: Vec<NodeId>,
    pub scrubbing: Vec<NodeId>,
    pub suspects: Vec<NodeId>,
    /// The draining nodes that have an intent, an unclaimed shard or a scrub to wait for.
    pub unfinished_drains: Vec<NodeId>,
}
