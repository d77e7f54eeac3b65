//! The shards that are to be deleted from their nodes.

use async_trait::async_trait;

use super::blobs::END_INTENTS;
use super::connection::Statement;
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
    select id, id < (select first_number from log) as is_from_before_start from intents where expires < now()
        and not exists (select from leases where name = int8send(id) and expires > now())
    order by id limit $1";

const FORGET_INTENTS: &str = "
    with ended as (delete from intents where id = any($1) returning nodes)
    update nodes set scrub_due = now(), scrubbed_to = null, scrub_round = scrub_round + 1
    where id in (select unnest(ended.nodes) from ended)";

const DROP_DEAD_BLOBS: &str = "
    with dead as (
        delete from blobs where id in (
            select id from blobs where dead_since < now() - make_interval(secs => $2)
                and not exists (select from leases where name = uuid_send(id) and expires > now())
            order by dead_since limit $1 for update skip locked
        ) returning id
    ),
    freed as (delete from shards using dead where blob = id returning node, blob, intent),
    queued as (insert into garbage_shards (node, blob, intent, due) select *, now() from freed on conflict do nothing)
    insert into outbox (blob) select id from dead returning blob";

const CLAIM: &str = "
    update garbage_shards set due = now() + make_interval(secs => $3) where (node, blob, intent) in (
        select node, blob, intent from garbage_shards where node = $1 and due < now()
            and record <= (select collectable from log)
            and not exists (select from leases where name = uuid_send(blob) and expires > now())
            order by due limit $2 for update skip locked
    ) returning blob, intent";

const FORGET: &str = "
    delete from garbage_shards using unnest($2::uuid[], $3::bigint[]) done (blob, intent)
    where node = $1 and garbage_shards.blob = done.blob and garbage_shards.intent = done.intent";

#[async_trait]
impl Garbage for Postgres {
    async fn expire(&self) -> Result<bool> {
        // One server must both judge the intents and end them.
        let mut session = self.session().await?;
        let expired = session.query(EXPIRED_INTENTS, &[&LIMIT]).await?;
        let ids = |is_from_before_start: bool| {
            let rows = (expired.iter()).filter(|row| row.get::<_, bool>(1) == is_from_before_start);
            Vec::from_iter(rows.map(|row| row.get::<_, IntentId>(0)))
        };
        let grace = self.grace_seconds();
        let [_, _, dropped] = session
            .pipeline([
                Statement::new(END_INTENTS, &[&ids(false), &grace]).only_if(!expired.is_empty()),
                Statement::new(FORGET_INTENTS, &[&ids(true)]).only_if(!expired.is_empty()),
                Statement::new(DROP_DEAD_BLOBS, &[&LIMIT, &grace]),
            ])
            .await?;
        Ok(expired.len().max(dropped.len()) == ROWS_AT_ONCE)
    }

    async fn has_intents_from_before_start(&self) -> Result<bool> {
        let sql = "select from intents where id < (select first_number from log) limit 1";
        Ok(!self.run(sql, &[]).await?.is_empty())
    }

    async fn nodes_with_garbage(&self) -> Result<Vec<NodeId>> {
        let sql = "select id from nodes where exists (select from garbage_shards where node = id and due < now()) order by id";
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
