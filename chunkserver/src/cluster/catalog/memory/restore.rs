//! Filling an empty database from the log.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use tokio::time::Instant;

use super::server::Connection;
use super::tables::{BlobRow, ChunkRow, GarbageRow, NodeRow, Tables};
use crate::Result;
use crate::cluster::catalog::{Blob, Restoring, Setup, Start, StoredChunk, has_catalog};
use crate::cluster::format::log::LogState;
use crate::cluster::format::names::{BlobId, NodeId, ShardId};
use crate::cluster::format::rows::{Rows, uuid};
use crate::meta::Totals;

pub struct Restore<'a> {
    connection: &'a Connection,
    /// `None` for a row that has been deleted.
    chunks: BTreeMap<String, Option<StoredChunk>>,
    blobs: BTreeMap<BlobId, Option<Blob>>,
    garbage: BTreeSet<(NodeId, ShardId)>,
    tables: Tables,
}

impl<'a> Restore<'a> {
    pub fn new(connection: &'a Connection) -> Self {
        Self {
            connection,
            chunks: BTreeMap::new(),
            blobs: BTreeMap::new(),
            garbage: BTreeSet::new(),
            tables: Tables::default(),
        }
    }
}

#[async_trait]
impl Restoring for Restore<'_> {
    async fn load(&mut self, rows: &Rows) -> Result<()> {
        for row in &rows.chunks {
            let chunk = StoredChunk {
                info: row.info()?,
                extents: row.extent_list()?,
            };
            self.chunks.entry(row.key.clone()).or_insert(Some(chunk));
        }
        for key in &rows.deleted_keys {
            self.chunks.entry(key.clone()).or_default();
        }
        for row in &rows.blobs {
            self.blobs.entry(uuid(&row.id)).or_insert(Some(row.into()));
        }
        for id in &rows.dropped_blobs {
            self.blobs.entry(uuid(id)).or_default();
        }
        (self.garbage).extend(rows.garbage.iter().map(|row| (row.node, row.shard())));
        self.connection.wire.cross().await
    }

    async fn assemble(&mut self, setup: &Setup, expected: Option<Totals>) -> Result<Totals> {
        let now = Instant::now();
        let tables = &mut self.tables;
        tables.identity = Some(setup.identity);
        tables.clock = setup.clock;
        let nodes = setup.nodes.iter();
        (tables.nodes).extend(nodes.map(|node| (node.id, NodeRow::new(node, now))));
        for blob in std::mem::take(&mut self.blobs).into_values().flatten() {
            tables
                .blobs
                .insert(blob.layout.blob, BlobRow::unused(blob, now));
        }
        let mut totals = Totals::default();
        for chunk in std::mem::take(&mut self.chunks).into_values().flatten() {
            let uses = chunk.extents.uses();
            if !uses.keys().all(|id| tables.blobs.contains_key(id)) {
                continue;
            }
            for (id, bytes) in uses {
                let row = tables.blobs.get_mut(&id).expect("it was just found");
                row.used_bytes += bytes;
                row.users.insert(chunk.info.key.clone());
                row.blob.is_dead = false;
            }
            totals.note(None, Some(chunk.info.length));
            let rewrite_due = chunk.extents.is_scattered().then_some(now);
            (tables.chunks).insert(chunk.info.key.clone(), ChunkRow { chunk, rewrite_due });
        }
        tables.buckets.totals = tables.count_buckets();
        let is_complete = expected == Some(totals);
        tables
            .blobs
            .retain(|_, row| is_complete || !row.blob.is_dead);
        for &(node, shard) in &self.garbage {
            if is_complete && tables.nodes.contains_key(&node) && !tables.has_shard(node, shard) {
                let row = GarbageRow {
                    due: now,
                    record: Some(0),
                };
                tables.garbage.insert((node, shard), row);
            }
        }
        self.connection.wire.cross().await.map(|()| totals)
    }

    async fn commit(self: Box<Self>, state: &LogState, start: Option<Start>) -> Result<()> {
        let Self {
            connection,
            mut tables,
            ..
        } = *self;
        tables.log.state = state.clone();
        tables.log.has_other_tables = true;
        connection
            .call_ungated(|step| {
                if step.identity.is_some() {
                    return Err(has_catalog());
                }
                *step.edit() = tables;
                start.into_iter().for_each(|start| step.start(state, start));
                Ok(())
            })
            .await
    }
}
