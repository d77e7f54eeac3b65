//! The catalog's rows as the log stores them.

use prost::Message;
use uuid::Uuid;

use super::extents::Extents;
use super::names::{NodeId, ShardId};
use super::versioned::{self, VERSION, Versioned};
use crate::api::clock::{from_micros, to_micros};
use crate::meta::{BucketChange, Counts};
use crate::{Attributes, ChunkInfo, Result, Version};

/// Whole values of rows, and the names of rows that no longer exist.
#[derive(Clone, PartialEq, Message)]
pub struct Rows {
    #[prost(message, repeated, tag = "1")]
    pub chunks: Vec<ChunkRow>,
    #[prost(string, repeated, tag = "2")]
    pub deleted_keys: Vec<String>,
    #[prost(message, repeated, tag = "3")]
    pub blobs: Vec<BlobRow>,
    #[prost(bytes = "vec", repeated, tag = "4")]
    pub dropped_blobs: Vec<Vec<u8>>,
    /// The end of such a row is not logged, because deleting a shard twice does no harm.
    #[prost(message, repeated, tag = "5")]
    pub garbage: Vec<GarbageRow>,
}

/// Its attributes and extents stay encoded, so that the log also keeps a row that is newer or damaged.
#[derive(Clone, PartialEq, Message)]
pub struct ChunkRow {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(uint64, tag = "2")]
    pub version: u64,
    #[prost(uint64, tag = "3")]
    pub length: u64,
    #[prost(fixed32, tag = "4")]
    pub crc32c: u32,
    #[prost(uint64, tag = "5")]
    pub modified_micros: u64,
    #[prost(bytes = "vec", tag = "6")]
    pub attributes: Vec<u8>,
    #[prost(bytes = "vec", tag = "7")]
    pub extents: Vec<u8>,
}

#[derive(Clone, PartialEq, Message)]
pub struct BlobRow {
    #[prost(bytes = "vec", tag = "1")]
    pub id: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub length: u64,
    #[prost(uint32, tag = "3")]
    pub data_shards: u32,
    /// In their order.
    #[prost(message, repeated, tag = "4")]
    pub shards: Vec<ShardRow>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub struct ShardRow {
    #[prost(int32, tag = "1")]
    pub node: i32,
    #[prost(int64, tag = "2")]
    pub intent: i64,
    #[prost(bool, tag = "3")]
    pub is_lost: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct GarbageRow {
    #[prost(int32, tag = "1")]
    pub node: i32,
    #[prost(bytes = "vec", tag = "2")]
    pub blob: Vec<u8>,
    #[prost(int64, tag = "3")]
    pub intent: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct NodeRow {
    #[prost(int32, tag = "1")]
    pub id: i32,
    #[prost(bytes = "vec", tag = "2")]
    pub pool: Vec<u8>,
    #[prost(string, tag = "3")]
    pub url: String,
    #[prost(string, tag = "4")]
    pub domain: String,
    #[prost(bool, tag = "5")]
    pub is_draining: bool,
    #[prost(bool, tag = "6")]
    pub is_failed: bool,
    #[prost(bool, tag = "7")]
    pub is_suspect: bool,
    #[prost(uint64, tag = "8")]
    pub capacity_bytes: u64,
}

/// A chunk's attributes. Its version is that of the chunk's whole row.
#[derive(Message)]
struct AttributeList {
    #[prost(btree_map = "string, string", tag = "1")]
    pairs: Attributes,
    #[prost(uint32, tag = "2")]
    version: u32,
}

impl Versioned for AttributeList {
    fn version(&self) -> u32 {
        self.version
    }
}

pub fn encode_attributes(pairs: &Attributes) -> Vec<u8> {
    let list = AttributeList {
        pairs: pairs.clone(),
        version: VERSION,
    };
    list.encode_to_vec()
}

/// What a change in the outbox adds to the sums of its bucket.
#[derive(Message)]
pub struct CountList {
    #[prost(btree_map = "sint32, sint64", tag = "1")]
    pub counts: Counts,
}

/// No bytes give the nil id.
pub fn uuid(bytes: &[u8]) -> Uuid {
    Uuid::from_slice(bytes).unwrap_or_default()
}

impl Rows {
    pub fn add(&mut self, other: Self) {
        self.chunks.extend(other.chunks);
        self.deleted_keys.extend(other.deleted_keys);
        self.blobs.extend(other.blobs);
        self.dropped_blobs.extend(other.dropped_blobs);
        self.garbage.extend(other.garbage);
    }
}

impl ChunkRow {
    #[cfg_attr(not(feature = "testing"), expect(dead_code))]
    pub fn new(info: &ChunkInfo, extents: &Extents) -> Self {
        Self {
            key: info.key.clone(),
            version: info.version.0,
            length: info.length,
            crc32c: info.crc32c,
            modified_micros: to_micros(info.modified),
            attributes: encode_attributes(&info.attributes),
            extents: extents.encode(),
        }
    }

    fn name(&self) -> String {
        format!("the catalog's record of {:?}", self.key)
    }

    pub fn info(&self) -> Result<ChunkInfo> {
        let list: AttributeList = versioned::decode(&self.attributes, || self.name())?;
        Ok(ChunkInfo {
            attributes: list.pairs,
            ..self.info_without_attributes()
        })
    }

    pub fn info_without_attributes(&self) -> ChunkInfo {
        ChunkInfo {
            key: self.key.clone(),
            length: self.length,
            version: Version(self.version),
            crc32c: self.crc32c,
            modified: from_micros(self.modified_micros),
            attributes: Default::default(),
        }
    }

    /// What the chunk adds to the sums of its bucket. A row that is newer or damaged counts too.
    pub fn bucket_change(&self) -> Option<BucketChange> {
        let list = AttributeList::decode(&*self.attributes).unwrap_or_default();
        BucketChange::of(&self.key, None, Some((self.length, &list.pairs)))
    }

    pub fn extent_list(&self) -> Result<Extents> {
        Extents::decode(&self.extents, self.length).ok_or_else(|| versioned::damaged(&self.name()))
    }
}

impl GarbageRow {
    pub fn new(node: NodeId, (blob, intent): ShardId) -> Self {
        Self {
            node,
            blob: blob.as_bytes().into(),
            intent,
        }
    }

    pub fn shard(&self) -> ShardId {
        (uuid(&self.blob), self.intent)
    }
}
