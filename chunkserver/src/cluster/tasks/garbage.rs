//! Collecting garbage. This is the only place that deletes shards from nodes.

use std::sync::Arc;

use futures::future::join_all;
use tokio::time::timeout;

use super::survey::is_trusted;
use crate::cluster::catalog::{NodeMode, ROWS_AT_ONCE};
use crate::cluster::nodes::{Member, unavailable};
use crate::cluster::shared::Shared;
use crate::{Condition, Result};

/// Says whether there is more to do at once.
pub async fn step(shared: Arc<Shared>) -> Result<bool> {
    if !is_trusted(&shared).await? {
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
    for node in shared.catalog.remove_emptied_nodes().await? {
        tracing::info!(node, "a node has left the cluster");
    }
    // One node's failure does not slow the others down.
    if has_more || deleted.iter().flatten().any(|&count| count == ROWS_AT_ONCE) {
        return Ok(true);
    }
    deleted
        .into_iter()
        .find_map(Result::err)
        .map_or(Ok(false), Err)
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
