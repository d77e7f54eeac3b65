//! Ids, and the keys of the chunks that a cluster keeps on its nodes.

use uuid::Uuid;

use crate::PoolId;
use crate::runtime::random::Random;

/// A node's number in its cluster. It belongs to the node's pool, whatever its address.
pub type NodeId = i32;
pub type BlobId = Uuid;
pub type IntentId = i64;
/// Names a shard on its node.
pub type ShardId = (BlobId, IntentId);

/// What the keys of all clusters start with.
pub const ROOT: &str = "cluster/";

/// The keys of one cluster, by its random id.
#[derive(Clone, Copy, Debug, Default)]
pub struct Names(pub i64);

impl Names {
    /// What the keys of a node's tag and mark start with.
    pub fn notes(self) -> String {
        format!("{ROOT}{:016x}/n/", self.0)
    }

    /// The *tag* of a pool. Only this pool has this chunk, so a condition on it fails at any other.
    pub fn tag(self, pool: Uuid) -> String {
        format!("{}{}", self.notes(), PoolId(pool.as_u128()))
    }

    pub fn mark(self) -> String {
        self.notes() + "mark"
    }

    pub fn shards(self) -> String {
        format!("{ROOT}{:016x}/s/", self.0)
    }

    /// One intent puts at most one shard on a node.
    pub fn shard(self, blob: BlobId, intent: IntentId) -> String {
        format!("{}{}-{intent:x}", self.shards(), blob.simple())
    }

    /// Sorts after all shards of `blob`, and before those of the next.
    pub fn after_shards_of(self, blob: BlobId) -> String {
        format!("{}{}~", self.shards(), blob.simple())
    }
}

/// The blob and the intent in the key of any cluster's shard.
pub fn parse_shard(key: &str) -> Option<ShardId> {
    let (blob, intent) = key.split_once("/s/")?.1.split_once('-')?;
    Some((blob.parse().ok()?, i64::from_str_radix(intent, 16).ok()?))
}

pub fn random_id(random: &Random) -> Uuid {
    Uuid::from_u128(random.draw())
}
