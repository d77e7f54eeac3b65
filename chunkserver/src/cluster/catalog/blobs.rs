//! Where the shards of a blob are, and which blobs need repair.

use tokio_postgres::Row;

use super::Catalog;
use crate::Result;
use crate::cluster::layout::Layout;
use crate::cluster::names::{BlobId, IntentId, NodeId};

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
    pub is_dead: bool,
}

pub const FIND: &str = "
    select blob, length, data_shards, parity_shards, dead_since is not null as is_dead, shard, node, intent, is_lost
    from blobs join shards on blob = id where id = $1 order by shard";

impl Blob {
    /// From the rows of [`FIND`].
    pub fn of(rows: &[Row]) -> Option<Self> {
        let (first, count) = (rows.first()?, |row: &Row, name| {
            row.get::<_, i32>(name) as usize
        });
        let shard = |row: &Row| Shard {
            index: count(row, "shard"),
            node: row.get("node"),
            intent: row.get("intent"),
            is_lost: row.get("is_lost"),
        };
        let layout = Layout {
            blob: first.get("blob"),
            length: first.get::<_, i64>("length") as u64,
            data_shards: count(first, "data_shards"),
            parity_shards: count(first, "parity_shards"),
        };
        Some(Self {
            layout,
            shards: rows.iter().map(shard).collect(),
            is_dead: first.get("is_dead"),
        })
    }
}

pub async fn find(catalog: &Catalog, id: BlobId) -> Result<Option<Blob>> {
    Ok(Blob::of(&catalog.run(FIND, &[&id]).await?))
}

/// Queues the live ones of some blobs, by how many more shards each can lose.
pub const QUEUE: &str = "
    insert into repairs (blob, spare)
    select id, greatest(-1, (select count(*) from shards join nodes on nodes.id = node
        where blob = blobs.id and not is_lost and not is_gone) - data_shards)
    from blobs where id = any($1) and dead_since is null order by id
    on conflict (blob) do update set spare = excluded.spare where repairs.spare <> excluded.spare";

/// Notes that a node lacks these shards, and queues their blobs.
pub async fn note_lost(
    catalog: &Catalog,
    node: NodeId,
    shards: &[(BlobId, IntentId)],
) -> Result<()> {
    if shards.is_empty() {
        return Ok(());
    }
    let (blobs, intents): (Vec<_>, Vec<_>) = shards.iter().copied().unzip();
    let sql = "
        update shards set is_lost = true from unnest($2::uuid[], $3::bigint[]) lost (blob, intent)
        where node = $1 and shards.blob = lost.blob and shards.intent = lost.intent and not is_lost
        returning shards.blob";
    let mut session = catalog.begin().await?;
    let blobs: Vec<BlobId> = session
        .query(sql, &[&node, &blobs, &intents])
        .await?
        .iter()
        .map(|row| row.get(0))
        .collect();
    session.query(QUEUE, &[&blobs]).await?;
    if !blobs.is_empty() {
        tracing::warn!(node, count = blobs.len(), "a node has lost shards");
    }
    session.commit().await
}
