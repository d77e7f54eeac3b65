//! Where the shards of blobs are, the intents that write them, and shards that nothing names.

use async_trait::async_trait;
use tokio_postgres::Row;
use tokio_postgres::types::ToSql;
use uuid::Uuid;

use super::connection::{PATIENCE_MAX, Statement};
use super::rows::{self, column, shard_columns, shard_id, text};
use super::session::{Postgres, Session};
use crate::Result;
use crate::cluster::catalog::{Blob, Blobs, ROWS_AT_ONCE, Verdict, WrittenShards, write_given_up};
use crate::cluster::format::names::{BlobId, IntentId, NodeId, ShardId};

const FIND: &str = "
    select blob, length, data_shards, parity_shards, dead_since is not null as is_dead, shard, node, intent, is_lost
    from blobs join shards on blob = id where id = $1 order by shard";

const BEGIN_INTENT: &str = "
    insert into intents (blob, nodes, expires) select $1, $2::integer[], now() + make_interval(secs => $4)
    where cardinality($2) = (select count(*) from unnest($2, $3::uuid[]) named (id, pool) join nodes using (id, pool)
        where state = 'active')
    returning id";

/// Gives a blob new shards. Those that they replace become garbage.
pub const PLACE_SHARDS: &str = "
    with replaced as (
        insert into garbage_shards (node, blob, intent, due) select node, blob, intent, now() + make_interval(secs => $5)
        from shards where blob = $1 and shard = any($2) on conflict do nothing
    )
    insert into shards (blob, shard, node, intent)
    select $1, shard, node, intent from unnest($2::integer[], $3::integer[], $4::bigint[]) new (shard, node, intent)
    join nodes on id = node where state <> 'removed'
    on conflict (blob, shard) do update set node = excluded.node, intent = excluded.intent, is_lost = false
    returning shard";

/// Ends the intents $1, and makes garbage of their shards that no blob has.
pub const END_INTENTS: &str = "
    with ended as (delete from intents where id = any($1) returning *),
    unused as (
        insert into garbage_shards (node, blob, intent, due) select written.node, blob, id, now() + make_interval(secs => $2)
        from ended, unnest(nodes) written (node)
        where not exists (select from shards where shards.blob = ended.blob and intent = id and node = written.node)
        on conflict do nothing
    )
    select id from ended";

/// Queues those of the live blobs $1 that need repair, by how many more shards each can lose. With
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

const NOTE_LOST: &str = "
    update shards set is_lost = true from unnest($2::uuid[], $3::bigint[]) lost (blob, intent)
    where node = $1 and shards.blob = lost.blob and shards.intent = lost.intent and not is_lost
    returning shards.blob";

macro_rules! at_stake_among {
    ($candidates:literal) => {
        concat!(
            "select key from (",
            $candidates,
            ") candidates join blobs on id = blob join uses using (blob)
            where dead_since is null
                and exists (select from shards where blob = blobs.id and node = $1 and not is_lost)
                and data_shards > (select count(*) from shards
                    where blob = blobs.id and node <> all($2) and not is_lost)
            limit $3"
        )
    };
}

/// One snapshot sees a shard's intent or what became of it, because one transaction ends the intent.
const STRAYS: &str = "
    select blob, intent, exists (select from blobs where id = blob)
        from unnest($2::uuid[], $3::bigint[]) listed (blob, intent)
    where not exists (select from shards where node = $1 and blob = listed.blob and intent = listed.intent)
        and not exists (select from garbage_shards where node = $1 and blob = listed.blob and intent = listed.intent)
        and not exists (select from intents where id = listed.intent)";

const DISCARD: &str = "
    insert into garbage_shards (node, blob, intent, due) select $1, *, now() + make_interval(secs => $4) from unnest($2::uuid[], $3::bigint[])
    on conflict do nothing";

const ADOPT: &str = "
    update shards set node = $3, intent = $4, is_lost = false where blob = $1 and shard = $2 and not exists (
        select from shards others join nodes on id = others.node where others.blob = $1 and others.shard <> $2
            and domain = (select domain from nodes where id = $3)
    ) and exists (select from nodes where id = $3 and state <> 'removed')";

/// Written shards, for [`PLACE_SHARDS`] and [`END_INTENTS`].
#[derive(Default)]
pub struct ShardColumns {
    pub indexes: Vec<i32>,
    pub nodes: Vec<NodeId>,
    pub intents: Vec<IntentId>,
    pub ended_intents: Vec<IntentId>,
}

impl ShardColumns {
    pub fn of(WrittenShards { shards, intents }: &WrittenShards) -> Self {
        Self {
            indexes: shards.iter().map(|shard| shard.index as i32).collect(),
            nodes: shards.iter().map(|shard| shard.node).collect(),
            intents: shards.iter().map(|shard| shard.intent).collect(),
            ended_intents: intents.clone(),
        }
    }

    pub fn parameters<'a>(
        &'a self,
        blob: &'a BlobId,
        grace_seconds: &'a f64,
    ) -> [&'a (dyn ToSql + Sync); 5] {
        [
            blob,
            &self.indexes,
            &self.nodes,
            &self.intents,
            grace_seconds,
        ]
    }

    /// Takes the rows of the two statements. After an error the transaction must not commit.
    pub fn check_placed(&self, placed: &[Row], ended: &[Row]) -> Result<()> {
        let is_whole =
            placed.len() == self.indexes.len() && ended.len() == self.ended_intents.len();
        is_whole.then_some(()).ok_or_else(write_given_up)
    }
}

impl Postgres {
    /// Starts a transaction in which nobody else changes a blob's shards, and reads those.
    pub(super) async fn lock_blob(&self, id: BlobId) -> Result<(Session<'_>, Option<Blob>)> {
        let mut session = self.session().await?;
        let [_, _, found] = session
            .pipeline([
                Statement::BEGIN,
                Statement::new("select from blobs where id = $1 for update", &[&id]),
                Statement::new(FIND, &[&id]),
            ])
            .await?;
        Ok((session, rows::blobs(&found).pop()))
    }
}

#[async_trait]
impl Blobs for Postgres {
    async fn blob(&self, id: BlobId) -> Result<Option<Blob>> {
        Ok(rows::blobs(&self.run(FIND, &[&id]).await?).pop())
    }

    async fn begin_intent(&self, blob: BlobId, nodes: &[(NodeId, Uuid)]) -> Result<IntentId> {
        let (ids, pools): (Vec<_>, Vec<_>) = nodes.iter().copied().unzip();
        let rows = self
            .run(BEGIN_INTENT, &[&blob, &ids, &pools, &self.lease_seconds()])
            .await?;
        column(rows).pop().ok_or_else(write_given_up)
    }

    async fn cancel_intents(&self, intents: &[IntentId]) -> Result<()> {
        self.change(END_INTENTS, &[&intents, &self.grace_seconds()])
            .await
    }

    async fn settle_commit(&self, blob: BlobId, intents: &[IntentId]) -> Result<bool> {
        let mut session = self.session().await?;
        // The first waits for a commit that is under way, which has locked the intents' rows.
        let [_, found] = session
            .pipeline([
                Statement::new(END_INTENTS, &[&intents, &self.grace_seconds()]),
                Statement::new("select from blobs where id = $1", &[&blob]),
            ])
            .await?;
        session.confirm().await.map(|()| !found.is_empty())
    }

    async fn shards_on(&self, node: NodeId, after: BlobId) -> Result<Vec<ShardId>> {
        let sql =
            "select blob, intent from shards where node = $1 and blob > $2 order by blob limit $3";
        let rows = self
            .run(sql, &[&node, &after, &(ROWS_AT_ONCE as i64)])
            .await?;
        Ok(rows.iter().map(shard_id).collect())
    }

    async fn note_lost(&self, node: NodeId, shards: &[ShardId]) -> Result<()> {
        if shards.is_empty() {
            return Ok(());
        }
        let (blobs, intents) = shard_columns(shards);
        let mut session = self.transaction().await?;
        let blobs: Vec<BlobId> =
            column(session.query(NOTE_LOST, &[&node, &blobs, &intents]).await?);
        session.query(QUEUE, &[&blobs, &true]).await?;
        if !blobs.is_empty() {
            tracing::warn!(node, count = blobs.len(), "a node has lost shards");
        }
        session.commit().await
    }

    async fn keys_at_stake(
        &self,
        node: NodeId,
        absent: &[NodeId],
        only_damaged: bool,
        limit: usize,
    ) -> Result<Vec<String>> {
        let sql = match only_damaged {
            true => at_stake_among!("select distinct blob from shards where is_lost"),
            false => at_stake_among!("select blob from shards where node = $1"),
        };
        let mut session = self.session().await?;
        session.connection().allow(PATIENCE_MAX).await?;
        let rows = session
            .query(sql, &[&node, &absent, &(limit as i64)])
            .await?;
        Ok(rows.iter().map(|row| text(row.get(0))).collect())
    }

    async fn strays(&self, node: NodeId, listed: &[ShardId]) -> Result<Vec<(ShardId, bool)>> {
        let (blobs, intents) = shard_columns(listed);
        let rows = self.read(STRAYS, &[&node, &blobs, &intents]).await?;
        Ok(rows.iter().map(|row| (shard_id(row), row.get(2))).collect())
    }

    async fn settle_stray(
        &self,
        blob: &Blob,
        node: NodeId,
        intent: IntentId,
        verdict: Verdict<'_>,
    ) -> Result<()> {
        let id = blob.layout.blob;
        let (blobs, intents) = shard_columns(&[(id, intent)]);
        let (mut session, now) = self.lock_blob(id).await?;
        if now.as_ref() != Some(blob)
            || session
                .query(STRAYS, &[&node, &blobs, &intents])
                .await?
                .is_empty()
        {
            return session.roll_back().await;
        }
        match verdict {
            Verdict::Discard => {
                session
                    .query(DISCARD, &[&node, &blobs, &intents, &self.grace_seconds()])
                    .await?;
            }
            Verdict::Adopt(index, check_is_there) => {
                check_is_there.await?;
                session
                    .query(ADOPT, &[&id, &(index as i32), &node, &intent])
                    .await?;
                session.query(QUEUE, &[&blobs, &true]).await?;
            }
        }
        session.commit().await
    }
}
