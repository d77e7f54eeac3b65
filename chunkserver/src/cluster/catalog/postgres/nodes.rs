//! The table of nodes.

use async_trait::async_trait;
use tokio_postgres::Row;

use super::rows::{column, number};
use super::session::Postgres;
use crate::Result;
use crate::cluster::catalog::{NewNode, NodeMode, NodeRecord, Nodes, ScrubCursor};
use crate::cluster::format::names::{BlobId, NodeId};

pub const NODES: &str = "select * from nodes where state <> 'removed' order by id";

const ADD: &str = "
    insert into nodes (pool, url, domain, capacity_bytes) values ($1, $2, coalesce($3, $4), $5)
    on conflict (pool) do update set url = $2, domain = coalesce($3, nodes.domain), capacity_bytes = $5,
        state = 'active', away_since = null, is_overdue = false, scrubbed_to = null, scrub_due = now(),
        scrub_round = nodes.scrub_round + 1
    where coalesce($3, nodes.domain) = nodes.domain or nodes.state = 'removed' or (
        not exists (select from shards where node = nodes.id) and not exists (select from intents
            where nodes.id = any(intents.nodes))
    )
    returning id";

const QUEUE_ANEW: &str = "
    update nodes set queued_to = null, queued_at = null where id in (
        select id from nodes where id = $1 or is_gone or state <> 'active' order by id for update
    )";

const NOTE_PROBES: &str = "
    update nodes set away_since = case when capacity is null then coalesce(away_since, now()) end,
        is_overdue = capacity is null and coalesce(away_since, now()) <= now() - make_interval(secs => $3),
        capacity_bytes = coalesce(capacity, capacity_bytes)
    from (
        select id, capacity, is_overdue as was_overdue
            from unnest($1::integer[], $2::bigint[]) seen (id, capacity) join nodes using (id)
        where case when capacity is null
            then away_since is null or (not is_overdue and away_since <= now() - make_interval(secs => $3))
            else away_since is not null or capacity <> capacity_bytes end
        for update of nodes skip locked
    ) changed where nodes.id = changed.id
    returning nodes.id, is_overdue <> was_overdue";

const REMOVE: &str = "
    with forgotten as (delete from garbage_shards where node in (select id from nodes where state = 'removed')),
    given_up as (delete from unclaimed where node in (select id from nodes where state = 'removed'))
    update nodes set state = 'removed' where state in ('draining', 'failed')
        and not exists (select from shards where node = nodes.id)
        and not exists (select from garbage_shards where node = nodes.id)
        and not exists (select from intents where nodes.id = any(intents.nodes))
        and (is_gone or (scrub_due > now() and id <> all($1) and not exists (select from unclaimed where node = nodes.id)))
    returning id";

/// Starts the scrub of the node $1 anew, or of all.
const START_SCRUB: &str = "
    update nodes set scrub_due = now(), scrubbed_to = null, scrub_round = scrub_round + 1, is_suspect = is_suspect or $2
    where id in (select id from nodes where id = $1 or $1 is null order by id for update)";

const ADVANCE_SCRUB: &str = "
    update nodes set scrubbed_to = $3, scrub_due = case when $3::uuid is null then now() + interval '7 days'
        else scrub_due end, is_suspect = is_suspect and $3 is not null
    where id = $1 and scrubbed_to is not distinct from $2 and scrub_round = $4";

pub fn state_name(mode: NodeMode) -> &'static str {
    match mode {
        NodeMode::Active => "active",
        NodeMode::Draining => "draining",
        NodeMode::Failed => "failed",
    }
}

pub fn node_record(row: &Row) -> NodeRecord {
    NodeRecord {
        id: row.get("id"),
        pool: row.get("pool"),
        url: row.get("url"),
        domain: row.get("domain"),
        mode: match row.get("state") {
            "active" => NodeMode::Active,
            "draining" => NodeMode::Draining,
            _ => NodeMode::Failed,
        },
        is_written_off: row.get("is_gone"),
        // The nodes are also read before a migration.
        is_suspect: row.try_get("is_suspect").unwrap_or(false),
        capacity_bytes: number(row, "capacity_bytes"),
    }
}

impl Postgres {
    /// Takes the row of a node whose state has changed, if there is one.
    async fn queue_anew(&self, row: Option<&Row>) -> Result<Option<NodeId>> {
        let Some(node) = row.map(|row| row.get(0)) else {
            return Ok(None);
        };
        self.change(QUEUE_ANEW, &[&node]).await.map(|()| Some(node))
    }
}

#[async_trait]
impl Nodes for Postgres {
    async fn nodes(&self) -> Result<Vec<NodeRecord>> {
        let rows = self.run_ungated(NODES, &[]).await?;
        Ok(rows.iter().map(node_record).collect())
    }

    async fn add_node(&self, node: NewNode<'_>) -> Result<Option<NodeId>> {
        let capacity_bytes = node.capacity_bytes as i64;
        let rows = self
            .run(
                ADD,
                &[
                    &node.pool,
                    &node.url,
                    &node.domain,
                    &node.host,
                    &capacity_bytes,
                ],
            )
            .await?;
        self.queue_anew(rows.first()).await
    }

    async fn set_mode(&self, node: NodeId, mode: NodeMode) -> Result<bool> {
        if mode == NodeMode::Draining {
            self.change(START_SCRUB, &[&node, &false]).await?;
        }
        let sql = "update nodes set state = $2 where id = $1 and state <> 'removed' returning id";
        let rows = self.run(sql, &[&node, &state_name(mode)]).await?;
        Ok(self.queue_anew(rows.first()).await?.is_some())
    }

    async fn note_probes(&self, capacities: &[(NodeId, Option<u64>)]) -> Result<()> {
        let ids = Vec::from_iter(capacities.iter().map(|probe| probe.0));
        let bytes = Vec::from_iter(
            capacities
                .iter()
                .map(|probe| probe.1.map(|bytes| bytes as i64)),
        );
        let grace = self.terms.repair_grace.as_secs_f64();
        for row in self.run(NOTE_PROBES, &[&ids, &bytes, &grace]).await? {
            self.queue_anew(Some(&row).filter(|row| row.get(1))).await?;
        }
        Ok(())
    }

    async fn remove_emptied_nodes(&self, needed: &[NodeId]) -> Result<Vec<NodeId>> {
        self.run(REMOVE, &[&needed]).await.map(column)
    }

    async fn suspect_node(&self, node: NodeId) -> Result<()> {
        self.change(START_SCRUB, &[&node, &true]).await
    }

    async fn start_scrub(&self) -> Result<()> {
        self.change(START_SCRUB, &[&None::<NodeId>, &false]).await
    }

    async fn scrubs_due(&self) -> Result<Vec<ScrubCursor>> {
        let sql =
            "select id, scrub_round, scrubbed_to from nodes where scrub_due <= now() order by id";
        let cursor = |row: &Row| ScrubCursor {
            node: row.get(0),
            round: row.get(1),
            after: row.get(2),
        };
        Ok(self.run(sql, &[]).await?.iter().map(cursor).collect())
    }

    async fn advance_scrub(&self, from: ScrubCursor, to: Option<BlobId>) -> Result<()> {
        self.change(ADVANCE_SCRUB, &[&from.node, &from.after, &to, &from.round])
            .await
    }
}
