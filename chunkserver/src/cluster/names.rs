//! Ids, and the keys of the chunks that a cluster keeps on its nodes.

use uuid::Uuid;

use crate::PoolId;

/// A node's number in its cluster. It belongs to the node's pool, whatever its address.
pub type NodeId = i32;
pub(super) type BlobId = Uuid;
pub(super) type IntentId = i64;

/// What the keys of all clusters start with.
pub(super) const ROOT: &str = "cluster/";

/// The keys of one cluster, by its random id.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Names(pub i64);

impl Names {
    /// What the keys of a node's badge and mark start with.
    pub fn notes(self) -> String {
        format!("{ROOT}{:016x}/n/", self.0)
    }

    /// Only this pool has this chunk, so a condition on it fails at any other.
    pub fn badge(self, pool: Uuid) -> String {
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
pub(super) fn parse_shard(key: &str) -> Option<(BlobId, IntentId)> {
    let (blob, intent) = key.split_once("/s/")?.1.split_once('-')?;
    Some((blob.parse().ok()?, i64::from_str_radix(intent, 16).ok()?))
}

pub(super) fn random_id() -> Uuid {
    Uuid::from_u128(rand::random())
}
