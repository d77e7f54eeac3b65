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

/// Queues those of the live blobs $1 that need work, by how many more shards each can lose. With
/// $2, one whose repair has failed is tried again at once.
pub const QUEUE: &str = "
    insert into repairs (blob, spare)
    select id, greatest(-1, kept - data_shards) from blobs, lateral (
        select count(*) filter (where not is_lost and not is_gone) as kept,
            bool_or(is_lost or is_gone or state <> 'active') as is_unsound
        from shards join nodes on nodes.id = node where blob = blobs.id
    ) counted
    where id = any($1) and dead_since is null and (is_unsound or exists (select
        from repairs where blob = id)) order by id
    on conflict (blob) do update set spare = excluded.spare,
        due = case when $2 and repairs.failures > 0 then now() else repairs.due end,
        failures = case when $2 then 0 else repairs.failures end
    where repairs.spare <> excluded.spare or ($2 and repairs.failures > 0)";

/// After a node has changed its state, its blobs and all that wait for a host are judged again.
pub async fn queue_anew(catalog: &Catalog, node: NodeId) -> Result<()> {
    let sql = "
        update nodes set queued_to = null, queued_at = null where id in (
            select id from nodes where id = $1 or is_gone or state <> 'active' order by id for update
        )";
    catalog.run(sql, &[&node]).await.map(drop)
}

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
    session.query(QUEUE, &[&blobs, &true]).await?;
    if !blobs.is_empty() {
        tracing::warn!(node, count = blobs.len(), "a node has lost shards");
    }
    session.commit().await
}
