//! Turning rows into records, and records into parameters.

use prost::Message;
use tokio_postgres::Row;

use crate::api::Basis;
use crate::api::clock::to_micros;
use crate::cluster::catalog::{Blob, Shard, StoredChunk};
use crate::cluster::format::extents::Extents;
use crate::cluster::format::layout::Layout;
use crate::cluster::format::log::LogState;
use crate::cluster::format::names::{BlobId, IntentId, NodeId, ShardId};
use crate::cluster::format::rows::{ChunkRow, GarbageRow, uuid};
use crate::cluster::format::versioned;
use crate::meta::KeyRange;
use crate::{ChunkInfo, Result};

pub struct GarbageColumns {
    pub nodes: Vec<NodeId>,
    pub blobs: Vec<BlobId>,
    pub intents: Vec<IntentId>,
}

impl GarbageColumns {
    pub fn of(rows: &[GarbageRow]) -> Self {
        Self {
            nodes: rows.iter().map(|row| row.node).collect(),
            blobs: rows.iter().map(|row| uuid(&row.blob)).collect(),
            intents: rows.iter().map(|row| row.intent).collect(),
        }
    }
}

/// From the column `server`.
pub fn basis(row: &Row) -> Basis {
    Basis(number(row, "server"))
}

/// From the column `state`.
pub fn log_state(row: &Row) -> Result<LogState> {
    LogState::decode(row.get::<_, &[u8]>("state"))
        .map_err(|error| versioned::damaged("the catalog's table `log`").caused_by(error))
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

pub fn without_extents(row: &Row) -> ChunkRow {
    ChunkRow {
        key: text(row.get("key")),
        version: number(row, "version"),
        length: number(row, "length"),
        crc32c: row.get::<_, i32>("crc32c") as u32,
        modified_micros: to_micros(row.get("modified")),
        attributes: row.get("attributes"),
        extents: Vec::new(),
    }
}

pub fn chunk_row(row: &Row) -> ChunkRow {
    ChunkRow {
        extents: row.get("extents"),
        ..without_extents(row)
    }
}

pub fn chunk_info(row: &Row) -> Result<ChunkInfo> {
    without_extents(row).info()
}

/// The chunk has no extents if that column is null.
pub fn stored_chunk(row: &Row) -> Result<StoredChunk> {
    let mut chunk = without_extents(row);
    let info = chunk.info()?;
    let Some(bytes) = row.get("extents") else {
        let extents = Extents::default();
        return Ok(StoredChunk { info, extents });
    };
    chunk.extents = bytes;
    let extents = chunk.extent_list()?;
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
