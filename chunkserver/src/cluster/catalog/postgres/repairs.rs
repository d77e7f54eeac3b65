//! The queue of blobs that need repair.

use std::time::SystemTime;

use async_trait::async_trait;

use super::blobs::{END_INTENTS, PLACE_SHARDS, QUEUE, ShardColumns};
use super::connection::Statement;
use super::rows::count;
use super::session::Postgres;
use crate::Result;
use crate::cluster::catalog::{
    Blob, Blobs, MOVE_CANDIDATES, Move, REPLACED_TIME, ROWS_AT_ONCE, Repairs, WrittenShards,
    domain_is_taken,
};
use crate::cluster::format::names::{BlobId, NodeId};
use crate::limits::SHARDS_MAX;

/// A node that has to be emptied gets another pass for what was written meanwhile: now and then,
/// and soon after the queue has run empty.
const NODES_TO_QUEUE: &str = "
    select id, queued_to, queued_at from nodes where queued_at is null or queued_to is not null or (
        (is_gone or state <> 'active')
        and queued_at < now() - make_interval(secs => case when exists (select from repairs) then $1::float8 else 2 end)
        and exists (select from shards join blobs on blobs.id = blob where node = nodes.id and dead_since is null)
    )";

const ADVANCE: &str = "
    update nodes set queued_to = $4, queued_at = case when $4::uuid is null then now() else queued_at end
    where id = $1 and queued_to is not distinct from $2 and queued_at is not distinct from $3";

const CLAIM: &str = "
    update repairs set due = now() + make_interval(secs => $1) where blob = (
        select blob from unnest($2::integer[]) wanted (level), lateral (
            select blob from repairs where spare = level and due <= now()
                and not exists (select from leases where name = 'repair'::bytea || uuid_send(blob) and expires > now())
            order by due limit 1 for update skip locked
        ) first limit 1
    ) returning blob, move_from, move_to";

/// The moves fall due in a random order, so that all nodes that give shards gain room at one pace.
const QUEUE_MOVES: &str = "
    insert into repairs (blob, spare, due, move_from, move_to)
    select id, parity_shards, now() - random() * interval '1 minute', $1, $2 from (
        select id, parity_shards, sum(length / data_shards) over (order by id) as bytes_so_far
        from (
            (select blob from shards where node = $1 and blob >= $4 order by blob limit $5)
            union all (select blob from shards where node = $1 and blob < $4 order by blob limit $5)
            limit $5
        ) candidates join blobs on id = blob
        where dead_since is null and length / data_shards <= $3
            and not exists (select from repairs where blob = blobs.id)
            and not exists (select from shards join nodes on nodes.id = node
                where blob = blobs.id and domain = (select domain from nodes where id = $2))
    ) fitting where bytes_so_far <= $3::bigint order by id
    on conflict do nothing returning 1";

const UNSOUND: &str = "
    select shard from shards join nodes on id = node where blob = $1 and (is_lost or is_gone or state <> 'active')
    order by not (is_lost or is_gone), shard";

/// The domains in which one of the shards $2 of the blob $1 lies beside another.
const SHARED_DOMAINS: &str = "
    select from shards join nodes on id = node where blob = $1 group by domain
    having count(*) > 1 and bool_or(shard = any($2))";

const POSTPONE: &str = "
    update repairs set due = now() + make_interval(secs => $2 * 2 ^ least(failures, 10)),
        failures = failures + 1 where blob = $1";

const FINISH: &str = "
    delete from repairs where blob = $1 and not exists (
        select from blobs join shards on blob = blobs.id join nodes on nodes.id = node
        where blobs.id = $1 and dead_since is null and (is_lost or is_gone or state <> 'active')
    )";

#[async_trait]
impl Repairs for Postgres {
    async fn queue_repairs(&self) -> Result<bool> {
        let mut has_more = false;
        for row in self.run(NODES_TO_QUEUE, &[&self.rest_seconds()]).await? {
            let node: NodeId = row.get("id");
            let from: Option<BlobId> = row.get("queued_to");
            let last_pass: Option<SystemTime> = row.get("queued_at");
            let shards = self.shards_on(node, from.unwrap_or_default()).await?;
            let page = Vec::from_iter(shards.iter().map(|shard| shard.0));
            self.change(QUEUE, &[&page, &last_pass.is_none()]).await?;
            let to = page.get(ROWS_AT_ONCE - 1);
            self.change(ADVANCE, &[&node, &from, &last_pass, &to])
                .await?;
            has_more |= to.is_some();
        }
        Ok(has_more)
    }

    async fn claim_repair(&self) -> Result<Option<(BlobId, Option<Move>)>> {
        let levels = Vec::from_iter((0..SHARDS_MAX as i32).chain([-1]));
        let rows = self.run(CLAIM, &[&self.lease_seconds(), &levels]).await?;
        Ok(rows.first().map(|row| {
            let from: Option<NodeId> = row.get("move_from");
            let ends = from.zip(row.get("move_to"));
            (row.get("blob"), ends.map(|(from, to)| Move { from, to }))
        }))
    }

    async fn has_repairs(&self) -> Result<bool> {
        let sql = "select from repairs where failures < 3 limit 1";
        Ok(!self.run(sql, &[]).await?.is_empty())
    }

    async fn queue_moves(&self, of: Move, bytes: u64, start: BlobId) -> Result<usize> {
        let limit = MOVE_CANDIDATES as i64;
        let rows = self
            .run(
                QUEUE_MOVES,
                &[&of.from, &of.to, &(bytes as i64), &start, &limit],
            )
            .await?;
        Ok(rows.len())
    }

    async fn unsound_shards(&self, blob: BlobId) -> Result<Vec<usize>> {
        let rows = self.run(UNSOUND, &[&blob]).await?;
        Ok(rows.iter().map(|row| count(row, "shard")).collect())
    }

    async fn replace_shards(&self, blob: &Blob, written: &WrittenShards) -> Result<bool> {
        let id = blob.layout.blob;
        let (mut session, now) = self.lock_blob(id).await?;
        if !now.is_some_and(|now| now.can_replace(blob, &written.shards)) {
            return session.roll_back().await.map(|()| false);
        }
        let shards = ShardColumns::of(written);
        let grace = self.grace_seconds();
        let replaced_seconds = grace.min(REPLACED_TIME.as_secs_f64());
        let [placed, ended, shared_domains, _] = session
            .pipeline([
                Statement::new(PLACE_SHARDS, &shards.parameters(&id, &replaced_seconds)),
                Statement::new(END_INTENTS, &[&shards.ended_intents, &grace]),
                Statement::new(SHARED_DOMAINS, &[&id, &shards.indexes]),
                Statement::new(QUEUE, &[&vec![id], &false]),
            ])
            .await?;
        shards.check_placed(&placed, &ended)?;
        if !shared_domains.is_empty() {
            return Err(domain_is_taken(id));
        }
        session.commit().await.map(|()| true)
    }

    async fn postpone_repair(&self, blob: BlobId) -> Result<()> {
        self.change(QUEUE, &[&vec![blob], &false]).await?;
        self.change(POSTPONE, &[&blob, &self.lease_seconds()]).await
    }

    async fn finish_repair(&self, blob: BlobId) -> Result<()> {
        // The lock comes first, so that the check sees a shard that is being noted as lost.
        let mut session = self.transaction().await?;
        session
            .query("select from repairs where blob = $1 for update", &[&blob])
            .await?;
        session.query(FINISH, &[&blob]).await?;
        let resume = "update repairs set due = now() where blob = $1";
        session.query(resume, &[&blob]).await?;
        session.commit().await
    }
}
