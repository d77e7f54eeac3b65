//! Ids, and the keys of the chunks that a cluster keeps on its nodes.

use prost::Message;
use uuid::Uuid;

use crate::PoolId;
use crate::runtime::random::Random;

/// A node's number in its cluster. It belongs to the node's pool, whatever its address.
pub type NodeId = i32;
pub type BlobId = Uuid;
pub type IntentId = i64;
/// Names a shard on its node.
pub type ShardId = (BlobId, IntentId);

/// Names one record of the log. The number 0 stands for none.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Message)]
pub struct Position {
    #[prost(uint64, tag = "1")]
    pub number: u64,
    /// Random, so that two catalogs never give the same.
    #[prost(fixed64, tag = "2")]
    pub id: u64,
}

/// What the keys of all clusters start with.
pub const ROOT: &str = "cluster/";

/// The keys of one cluster, by its random id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Names(pub i64);

impl Names {
    /// The cluster's id as operators see it.
    pub fn id(self) -> PoolId {
        PoolId(u128::from(self.0 as u64))
    }

    /// What the keys of a node's tag, note and question start with.
    pub fn notes(self) -> String {
        format!("{ROOT}{:016x}/n/", self.0)
    }

    /// The *tag* of a pool. Only this pool has this chunk, so a condition on it fails at any other.
    pub fn tag(self, pool: Uuid) -> String {
        format!("{}{}", self.notes(), PoolId(pool.as_u128()))
    }

    pub fn note(self) -> String {
        self.notes() + "log"
    }

    /// A takeover puts this chunk, to ask whether a catalog is serving. Its gateways delete it.
    pub fn question(self) -> String {
        self.notes() + "question"
    }

    pub fn records(self) -> String {
        format!("{ROOT}{:016x}/l/", self.0)
    }

    /// A listing gives the newest record first, and shows which one comes before each.
    pub fn record(self, position: Position, previous: Position) -> String {
        format!(
            "{}{:016x}-{:x}-{:x}-{:x}",
            self.records(),
            !position.number,
            position.id,
            previous.number,
            previous.id
        )
    }

    /// Sorts after all records with this number, and before the earlier ones.
    pub fn after_record(self, number: u64) -> String {
        format!("{}{:016x}~", self.records(), !number)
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

/// The positions of a record and of the one before it, from its key.
pub fn parse_record(key: &str) -> Option<(Position, Position)> {
    let mut fields = key.split_once("/l/")?.1.split('-');
    let mut next = || u64::from_str_radix(fields.next()?, 16).ok();
    let position = Position {
        number: !next()?,
        id: next()?,
    };
    let previous = Position {
        number: next()?,
        id: next()?,
    };
    Some((position, previous))
}

/// The names of the cluster that a key, or a common prefix of keys, belongs to.
pub fn parse_cluster(key: &str) -> Option<Names> {
    let (id, _) = key.strip_prefix(ROOT)?.split_once('/')?;
    let id = u64::from_str_radix(id, 16)
        .ok()
        .filter(|_| id.len() == 16)?;
    Some(Names(id as i64))
}

pub fn random_id(random: &Random) -> Uuid {
    Uuid::from_u128(random.draw())
}
