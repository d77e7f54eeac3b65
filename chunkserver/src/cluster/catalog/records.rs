//! The values that the catalog takes and gives.

use std::time::{Duration, SystemTime};

use uuid::Uuid;

use crate::api::Basis;
use crate::cluster::format::extents::Extents;
use crate::cluster::format::layout::Layout;
use crate::cluster::format::names::{BlobId, IntentId, NodeId};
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

/// How far the catalog has come. The nodes keep it, so that an older catalog is noticed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Mark {
    pub epoch: i64,
    /// About the greatest version of that time.
    pub number: i64,
}

/// What `cluster init` has chosen.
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
    pub capacity_bytes: u64,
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

/// Counts of repairs and lost chunks stop at 100,000.
#[derive(Debug, Default)]
pub struct Summary {
    /// Why the catalog is taken for a restored one.
    pub doubt: Option<String>,
    pub has_buckets: bool,
    pub chunks: u64,
    pub live_bytes: u64,
    pub lost_chunks: u64,
    pub repairs: u64,
    /// Those that have failed three times or more.
    pub stuck_repairs: u64,
    /// If any shard is lost: how many more the worst-off blob can lose.
    pub spare_shards: Option<usize>,
    /// How many standbys must have a commit before it returns.
    pub standbys_awaited: usize,
    pub has_fsync: bool,
    /// The nodes that have a shard of a live blob.
    pub holders: Vec<NodeId>,
    pub scrubbing: Vec<NodeId>,
}
