//! What the cases of the suite share.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::sleep;
use uuid::Uuid;

use crate::cluster::catalog::{
    AddedBlob, Blob, BucketUpdate, Catalog, ChunkChanges, Gate, NewNode, Recount, Rewrite, Shard,
    WrittenShards,
};
use crate::cluster::format::extents::{Extent, Extents};
use crate::cluster::format::layout::Layout;
use crate::cluster::format::log::{LogState, Position, Record};
use crate::cluster::format::names::{BlobId, NodeId, ShardId};
use crate::cluster::format::rows::Rows;
use crate::meta::{Access, Scope};
use crate::{Attributes, ChunkInfo, ErrorKind, Result};

pub const BLOB_BYTES: u64 = 1 << 20;
pub const TOKEN: Uuid = Uuid::from_u128(7);

pub struct Suite {
    pub patient: Arc<dyn Catalog>,
    pub hasty: Arc<dyn Catalog>,
    pub gate: Arc<Gate>,
    /// Each is in a domain of its own, but for the last, which shares that of the first.
    pub nodes: Vec<NodeId>,
}

/// Lets what was due "now" become overdue.
pub async fn tick() {
    sleep(Duration::from_millis(2)).await;
}

pub fn kind<T>(outcome: Result<T>) -> Option<ErrorKind> {
    outcome.err().map(|error| error.kind())
}

pub fn changing(key: &str) -> Scope<'_> {
    let mut scope = Scope::default();
    scope.add_key(key, Access::Change);
    scope
}

pub fn new_node(number: u128, domain: Option<&str>) -> NewNode<'_> {
    NewNode {
        pool: Uuid::from_u128(number),
        url: "http://node:7420",
        domain,
        host: "node",
        capacity_bytes: 1 << 30,
    }
}

/// Begins an intent for the shards of `blob` from the number `first` on.
pub async fn write(
    catalog: &dyn Catalog,
    blob: BlobId,
    first: usize,
    nodes: &[NodeId],
) -> Result<WrittenShards> {
    let records = catalog.nodes().await?;
    // A node that has left has no record, and the first is the only one that leaves.
    let pool = |id| {
        records
            .iter()
            .find(|node| node.id == id)
            .map_or(Uuid::from_u128(1), |node| node.pool)
    };
    let named = Vec::from_iter(nodes.iter().map(|&id| (id, pool(id))));
    let intent = catalog.begin_intent(blob, &named).await?;
    let shard = |(&node, index)| Shard {
        index,
        node,
        intent,
        is_lost: false,
    };
    Ok(WrittenShards {
        shards: nodes.iter().zip(first..).map(shard).collect(),
        intents: vec![intent],
    })
}

/// Stores a chunk of the first `length` bytes of a 2+1 blob, which is new if it is `written`.
pub async fn store(
    catalog: &dyn Catalog,
    key: &str,
    blob: BlobId,
    length: u64,
    written: Option<WrittenShards>,
) -> Result<ChunkInfo> {
    let mut begun = catalog.begin(&changing(key)).await?;
    let layout = Layout {
        blob,
        length: BLOB_BYTES,
        data_shards: 2,
        parity_shards: 1,
    };
    let mut changes = ChunkChanges {
        blob: written.map(|written| AddedBlob {
            layout,
            written,
            rewrite: Rewrite::Never,
        }),
        ..ChunkChanges::default()
    };
    let extents = Extents::from_iter([Extent {
        blob: Some(blob),
        offset: 0,
        length,
        crc32c: 5,
    }]);
    let attributes = Attributes::from([("a".into(), "b".into())]);
    changes.store(key, begun.snapshot.chunks.get(key), attributes, extents);
    let mut made = begun.transaction.store(&changes).await?;
    begun.transaction.commit().await.map(|()| made.remove(0))
}

impl Suite {
    pub async fn put(&self, key: &str, id: u128) -> Result<Blob> {
        let id = BlobId::from_u128(id);
        let written = write(&*self.patient, id, 0, &self.nodes[..3]).await?;
        store(&*self.patient, key, id, BLOB_BYTES, Some(written)).await?;
        self.blob(id).await
    }

    pub async fn blob(&self, id: BlobId) -> Result<Blob> {
        Ok(self.patient.blob(id).await?.expect("the blob exists"))
    }

    pub async fn delete(&self, key: &str) -> Result<()> {
        let mut begun = self.patient.begin(&changing(key)).await?;
        let mut changes = ChunkChanges::default();
        changes.delete(&begun.snapshot.chunks[key]);
        begun.transaction.store(&changes).await?;
        begun.transaction.commit().await
    }

    /// Takes all shards that are to be deleted by now, without any grace.
    pub async fn collect(&self) -> Result<Vec<(NodeId, ShardId)>> {
        tick().await;
        self.hasty.expire().await?;
        self.settle().await?;
        self.claim_garbage().await
    }

    /// Opens the gate to the server that answers.
    pub async fn admit(&self) -> Result<()> {
        let server = self.patient.log_report(&[]).await?.at.server;
        self.gate.decide(server, Ok(()));
        self.hasty.log_report(&[]).await.map(drop)
    }

    /// Seals the changes so far, and returns their rows.
    pub async fn seal(&self) -> Result<Rows> {
        self.seal_with(None).await
    }

    pub async fn seal_with(&self, recount: Option<Recount>) -> Result<Rows> {
        let mut state = self.patient.log_report(&[]).await?.state;
        let changes = self.patient.read_changes(None).await?;
        let number = state.next_number();
        state.head.position = Position {
            number,
            id: !number,
        };
        let mut buckets = BucketUpdate {
            recount,
            ..BucketUpdate::default()
        };
        for count in changes.counts {
            state.head.chunks += count.totals.chunks;
            state.head.bytes += count.totals.bytes;
            buckets.added.extend(count.bucket);
        }
        let record = Record {
            head: state.head.clone(),
            rows: changes.rows,
            ..Record::default()
        };
        let seal = || self.patient.seal(&changes.taken, &state, &record, &buckets);
        assert!(seal().await?);
        assert!(!seal().await?);
        Ok(record.rows)
    }

    /// Seals the changes so far, and takes them to be settled.
    pub async fn settle(&self) -> Result<()> {
        self.seal().await?;
        let report = self.patient.log_report(&[]).await?;
        let last = report.state.head.position.number;
        let new = LogState {
            copied: last,
            published: last,
            settled: last,
            settled_base: 1,
            ..report.state.clone()
        };
        assert!(
            self.patient
                .save_log(report.at, &report.state, &new)
                .await?
        );
        assert!(
            !self
                .patient
                .save_log(report.at, &report.state, &new)
                .await?
        );
        Ok(())
    }

    pub async fn claim_garbage(&self) -> Result<Vec<(NodeId, ShardId)>> {
        tick().await;
        let mut all = Vec::new();
        for node in self.patient.nodes_with_garbage().await? {
            let shards = self.patient.claim_garbage(node).await?;
            assert_eq!(self.patient.claim_garbage(node).await?, []);
            self.patient.forget_garbage(node, &shards).await?;
            all.extend(shards.into_iter().map(|shard| (node, shard)));
        }
        Ok(all)
    }
}
