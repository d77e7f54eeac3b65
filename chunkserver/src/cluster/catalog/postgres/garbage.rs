//! The shards that are to be deleted from their nodes.

use async_trait::async_trait;

use super::blobs::END_INTENTS;
use super::rows::{column, shard_columns, shard_id};
use super::session::Postgres;
use crate::Result;
use crate::cluster::catalog::{Garbage, ROWS_AT_ONCE};
use crate::cluster::format::names::{IntentId, NodeId, ShardId};

const LIMIT: i64 = ROWS_AT_ONCE as i64;

const EXPIRED_INTENTS: &str = "
    with lapsed as (delete from leases where (name, token) in (
        select name, token from leases where expires < now() - interval '1 minute' for update skip locked
    ))
    select id from intents where expires < now()
        and not exists (select from leases where name = int8send(id) and expires > now())
    order by id limit $1";

const DROP_DEAD_BLOBS: &str = "
    with dead as (
        delete from blobs where id in (
            select id from blobs where dead_since < now() - make_interval(secs => $2)
                and not exists (select from leases where name = uuid_send(id) and expires > now())
            order by dead_since limit $1 for update skip locked
        ) returning id
    ),
    freed as (delete from shards using dead where blob = id returning node, blob, intent),
    queued as (insert into garbage select *, now() from freed on conflict do nothing)
    select id from dead";

const CLAIM: &str = "
    update garbage set due = now() + make_interval(secs => $3) where (node, blob, intent) in (
        select node, blob, intent from garbage where node = $1 and due < now()
            order by due limit $2 for update skip locked
    ) returning blob, intent";

const FORGET: &str = "
    delete from garbage using unnest($2::uuid[], $3::bigint[]) done (blob, intent)
    where node = $1 and garbage.blob = done.blob and garbage.intent = done.intent";

#[async_trait]
impl Garbage for Postgres {
    async fn expire(&self) -> Result<bool> {
        let expired: Vec<IntentId> = column(self.run(EXPIRED_INTENTS, &[&LIMIT]).await?);
        if !expired.is_empty() {
            self.change(END_INTENTS, &[&expired, &self.grace_seconds()])
                .await?;
        }
        let dropped = self
            .run(DROP_DEAD_BLOBS, &[&LIMIT, &self.grace_seconds()])
            .await?;
        Ok(expired.len().max(dropped.len()) == ROWS_AT_ONCE)
    }

    async fn nodes_with_garbage(&self) -> Result<Vec<NodeId>> {
        let sql = "select id from nodes where exists (select from garbage where node = id and due < now()) order by id";
        self.run(sql, &[]).await.map(column)
    }

    async fn claim_garbage(&self, node: NodeId) -> Result<Vec<ShardId>> {
        let rows = self
            .run(CLAIM, &[&node, &LIMIT, &self.lease_seconds()])
            .await?;
        Ok(rows.iter().map(shard_id).collect())
    }

    async fn forget_garbage(&self, node: NodeId, shards: &[ShardId]) -> Result<()> {
        let (blobs, intents) = shard_columns(shards);
        self.change(FORGET, &[&node, &blobs, &intents]).await
    }
}
