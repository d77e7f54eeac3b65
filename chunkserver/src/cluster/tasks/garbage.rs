//! Collecting garbage. This is the only place that deletes shards from nodes.

use std::sync::Arc;

use futures::future::join_all;
use tokio::time::timeout;

use super::survey::is_trusted;
use crate::cluster::intent;
use crate::cluster::names::{BlobId, IntentId, NodeId};
use crate::cluster::node::away;
use crate::cluster::shared::Shared;
use crate::cluster::view::{Member, Role};
use crate::{Batch, Chunks, Condition, Result};

/// One batch of a node takes this many deletes beside its check.
const ROWS_AT_ONCE: i64 = 999;

const EXPIRED_INTENTS: &str = "
    with lapsed as (delete from leases where (name, token) in (
        select name, token from leases where expires < now() - interval '1 minute' for update skip locked
    ))
    select id from intents where expires < now()
        and not exists (select from leases where name = int8send(id) and expires > now())
    order by id limit $1";

const BURY_BLOBS: &str = "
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

/// Takes rows for a while, so that gateways share the work.
const CLAIM: &str = "
    update garbage set due = now() + make_interval(secs => $3) where (node, blob, intent) in (
        select node, blob, intent from garbage where node = $1 and due < now()
            order by due limit $2 for update skip locked
    ) returning blob, intent";

const FORGET: &str = "
    delete from garbage using unnest($2::uuid[], $3::bigint[]) done (blob, intent)
    where node = $1 and garbage.blob = done.blob and garbage.intent = done.intent";

/// A node that is leaving goes once nothing names it.
const REMOVE_NODES: &str = "
    update nodes set state = 'removed' where state in ('draining', 'failed')
        and not exists (select from shards where node = nodes.id)
        and not exists (select from garbage where node = nodes.id)
        and not exists (select from intents where nodes.id = any(intents.nodes))
    returning id";

pub async fn step(shared: Arc<Shared>) -> Result<bool> {
    if !is_trusted(&shared).await? {
        return Ok(false);
    }
    let (catalog, view) = (&shared.catalog, shared.view());
    let expired: Vec<IntentId> = catalog
        .run(EXPIRED_INTENTS, &[&ROWS_AT_ONCE])
        .await?
        .iter()
        .map(|row| row.get(0))
        .collect();
    if !expired.is_empty() {
        catalog
            .run(intent::END, &[&expired, &shared.grace_seconds()])
            .await?;
    }
    let buried = catalog
        .run(BURY_BLOBS, &[&ROWS_AT_ONCE, &shared.grace_seconds()])
        .await?;
    let mut counts = vec![expired.len(), buried.len()];
    let due =
        "select id from nodes where exists (select from garbage where node = id and due < now())";
    let due = catalog.run(due, &[]).await?;
    let members = due.iter().filter_map(|row| view.members.get(&row.get(0)));
    let deleted = join_all(Vec::from_iter(
        members.map(|member| delete_from(&shared, member)),
    ))
    .await;
    counts.extend(deleted.iter().flatten());
    for row in catalog.run(REMOVE_NODES, &[]).await? {
        tracing::info!(
            node = row.get::<_, NodeId>(0),
            "a node has left the cluster"
        );
    }
    // One node's failure does not slow the others down.
    match deleted.into_iter().find_map(Result::err) {
        _ if counts.contains(&(ROWS_AT_ONCE as usize)) => Ok(true),
        failure => failure.map_or(Ok(false), Err),
    }
}

/// The garbage of a node that has failed is only forgotten.
async fn delete_from(shared: &Shared, Member { node, role, .. }: &Member) -> Result<usize> {
    let batch = node.own_batch().ok().filter(|_| *role != Role::Failed);
    if batch.is_none() && *role != Role::Failed {
        return Ok(0);
    }
    // The claim is a commit, so no failover can undo that these shards are garbage.
    let rows = shared
        .catalog
        .run(CLAIM, &[&node.id, &ROWS_AT_ONCE, &shared.lease_seconds()])
        .await?;
    let (blobs, intents): (Vec<BlobId>, Vec<IntentId>) = rows
        .iter()
        .map(|row| (row.get::<_, BlobId>(0), row.get::<_, IntentId>(1)))
        .unzip();
    if let Some(batch) = batch.filter(|_| !rows.is_empty()) {
        let delete = |batch: Batch, (blob, intent): (&BlobId, &IntentId)| {
            batch.delete(shared.names.shard(*blob, *intent), Condition::Always)
        };
        let batch = blobs.iter().zip(&intents).fold(batch, delete);
        let deleted = timeout(
            shared.options.lease_time(),
            node.watch(node.client.batch(batch)),
        )
        .await;
        deleted.map_err(|_| away(format!("node {} is slow to delete", node.id)))??;
    }
    shared
        .catalog
        .run(FORGET, &[&node.id, &blobs, &intents])
        .await
        .map(|_| rows.len())
}
