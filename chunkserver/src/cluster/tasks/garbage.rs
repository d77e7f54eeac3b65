//! Collecting garbage. This is the only place that deletes shards from nodes.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;

use crate::cluster::catalog::{LogReport, NodeMode, ROWS_AT_ONCE};
use crate::cluster::format::names::NodeId;
use crate::cluster::nodes::{Member, unavailable};
use crate::cluster::shared::Shared;
use crate::{Condition, Result};

/// After a break of the catalog, the gateways get this long to renew their leases.
const RENEWAL_TIME: Duration = Duration::from_secs(10);
/// Collecting pauses while more records than this are not settled.
const UNSETTLED_MAX: u64 = 60;

/// Says whether there is more to do at once.
pub async fn step(shared: Arc<Shared>) -> Result<bool> {
    shared.log.room_in_outbox().await;
    if shared.log.steady_time() < RENEWAL_TIME.min(shared.options.terms().lease / 2) {
        return Ok(false);
    }
    for node in remove_emptied_nodes(&shared).await? {
        tracing::info!(node, "a node has left the cluster");
    }
    // Each search would pass over all the garbage that may not be deleted yet.
    let is_settling = |report: Arc<LogReport>| {
        let state = &report.state;
        state.collectable() > 0 && state.head.position.number <= state.settled + UNSETTLED_MAX
    };
    if !shared.log.last_report().is_some_and(is_settling) {
        return Ok(false);
    }
    let view = shared.view();
    let has_more = shared.catalog.expire().await?;
    let due = shared.catalog.nodes_with_garbage().await?;
    let members = due.iter().filter_map(|id| view.members.get(id));
    let deleted = join_all(Vec::from_iter(
        members.map(|member| delete_from(&shared, member)),
    ))
    .await;
    // One node's failure does not slow the others down.
    if has_more || deleted.iter().flatten().any(|&count| count == ROWS_AT_ONCE) {
        return Ok(true);
    }
    deleted
        .into_iter()
        .find_map(Result::err)
        .map_or(Ok(false), Err)
}

async fn remove_emptied_nodes(shared: &Shared) -> Result<Vec<NodeId>> {
    let report = shared
        .log
        .last_report()
        .filter(|report| report.totals.chunks > 0);
    let needed = report.map(|report| Vec::from_iter(report.state.needed_nodes()));
    shared
        .catalog
        .remove_emptied_nodes(&needed.unwrap_or_default())
        .await
}

/// The garbage of a node that has failed is only forgotten.
async fn delete_from(shared: &Shared, Member { node, mode, .. }: &Member) -> Result<usize> {
    let batch = match (mode, node.own_batch()) {
        (NodeMode::Failed, _) => None,
        (_, Ok(batch)) => Some(batch),
        (_, Err(_)) => return Ok(0),
    };
    let shards = shared.catalog.claim_garbage(node.id).await?;
    if let Some(mut batch) = batch.filter(|_| !shards.is_empty()) {
        for &(blob, intent) in &shards {
            batch = batch.delete(shared.names.shard(blob, intent), Condition::Always);
        }
        let deleted = timeout(
            shared.options.terms().lease,
            node.watch(node.link()?.batch(batch)),
        )
        .await;
        deleted.map_err(|_| unavailable(format!("node {} is slow to delete", node.id)))??;
    }
    shared.catalog.forget_garbage(node.id, &shards).await?;
    Ok(shards.len())
}
