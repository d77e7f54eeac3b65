//! Turning rows into records, and records into parameters.

use prost::Message;
use tokio_postgres::Row;

use crate::cluster::catalog::{Blob, Shard, StoredChunk};
use crate::cluster::format::extents::Extents;
use crate::cluster::format::layout::Layout;
use crate::cluster::format::names::{BlobId, IntentId, ShardId};
use crate::cluster::format::versioned::{self, VERSION, Versioned};
use crate::meta::KeyRange;
use crate::{Attributes, ChunkInfo, Result, Version};

/// The column `attributes`. Its version is that of the chunk's whole row.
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

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into()
}

pub fn count(row: &Row, column: &str) -> usize {
    row.get::<_, i32>(column) as usize
}

pub fn number(row: &Row, column: &str) -> u64 {
    row.get::<_, i64>(column) as u64
}

/// The first column of each row.
pub fn column<T: for<'a> tokio_postgres::types::FromSql<'a>>(rows: Vec<Row>) -> Vec<T> {
    rows.iter().map(|row| row.get(0)).collect()
}

fn record_of(key: &str) -> String {
    format!("the catalog's record of {key:?}")
}

pub fn chunk_info(row: &Row) -> Result<ChunkInfo> {
    let key = text(row.get("key"));
    let list: AttributeList = versioned::decode(row.get("attributes"), || record_of(&key))?;
    Ok(ChunkInfo {
        key,
        length: number(row, "length"),
        version: Version(number(row, "version")),
        crc32c: row.get::<_, i32>("crc32c") as u32,
        modified: row.get("modified"),
        attributes: list.pairs,
    })
}

/// The chunk has no extents if that column is null.
pub fn stored_chunk(row: &Row) -> Result<StoredChunk> {
    let info = chunk_info(row)?;
    let extents = match row.get::<_, Option<&[u8]>>("extents") {
        None => Extents::default(),
        Some(bytes) => Extents::decode(bytes, info.length)
            .ok_or_else(|| versioned::damaged(&record_of(&info.key)))?,
    };
    Ok(StoredChunk { info, extents })
}

/// From `blobs` joined to `shards`, in the order of both.
pub fn blobs(rows: &[Row]) -> Vec<Blob> {
    let id = |row: &Row| row.get::<_, BlobId>("blob");
    let shard = |row: &Row| Shard {
        index: count(row, "shard"),
        node: row.get("node"),
        intent: row.get("intent"),
        is_lost: row.get("is_lost"),
    };
    let blob = |rows: &[Row]| Blob {
        layout: Layout {
            blob: id(&rows[0]),
            length: number(&rows[0], "length"),
            data_shards: count(&rows[0], "data_shards"),
            parity_shards: count(&rows[0], "parity_shards"),
        },
        shards: rows.iter().map(shard).collect(),
        is_dead: rows[0].get("is_dead"),
    };
    rows.chunk_by(|a, b| id(a) == id(b)).map(blob).collect()
}

pub fn shard_id(row: &Row) -> ShardId {
    (row.get("blob"), row.get("intent"))
}

pub fn shard_columns(shards: &[ShardId]) -> (Vec<BlobId>, Vec<IntentId>) {
    shards.iter().copied().unzip()
}

/// No text holds the byte 0xff, so that ends a range without an upper bound.
pub fn bounds(range: &KeyRange) -> (&[u8], &[u8]) {
    let end = range.end.as_ref().map_or(&[0xff][..], String::as_bytes);
    (range.start.as_bytes(), end)
}
