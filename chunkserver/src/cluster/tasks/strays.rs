//! Shards that a node has, and that the catalog does not name.
//!
//! One whose blob does not exist is *unclaimed*, and stays. One whose blob exists is a *spare*. It
//! may be the only good copy, so it goes only once the blob's own shards have been read back.

use futures::{FutureExt, TryFutureExt};

use crate::cluster::blobs::Source;
use crate::cluster::catalog::{Blob, Verdict};
use crate::cluster::format::names::{IntentId, NodeId, ShardId};
use crate::cluster::nodes::{Node, unavailable};
use crate::cluster::shared::Shared;
use crate::{ErrorKind, Result};

/// The shards must have been listed before this call.
pub async fn settle(shared: &Shared, node: &Node, listed: &[ShardId]) -> Result<()> {
    if listed.is_empty() {
        return Ok(());
    }
    let mut unclaimed = Vec::new();
    for (stray, has_blob) in shared.catalog.strays(node.id, listed).await? {
        match has_blob {
            true => settle_spare(shared, node, stray).await?,
            false => unclaimed.push(stray),
        }
    }
    if unclaimed.is_empty() {
        return Ok(());
    }
    shared.catalog.note_unclaimed(node.id, &unclaimed).await
}

/// Reads a whole shard, and returns its number in the blob. `None` if it is missing or damaged.
async fn read_back(
    shared: &Shared,
    blob: &Blob,
    node: NodeId,
    intent: IntentId,
) -> Result<Option<usize>> {
    let layout = blob.layout;
    let view = shared.view();
    let member = (view.members.get(&node))
        .ok_or_else(|| unavailable(format!("node {node} is not known")))?;
    member.node.probe()?;
    let source = |index| {
        Source::new(
            index,
            member.node.clone(),
            shared.names.shard(layout.blob, intent),
            false,
        )
    };
    let footer = match source(0).footer(layout).await {
        Ok(footer) if footer.layout() == layout && (footer.shard as usize) < layout.width() => {
            footer
        }
        Err(error) if !Source::is_damage(&error) => return Err(error),
        _ => return Ok(None),
    };
    let index = footer.shard as usize;
    let _memory = shared
        .memory_for(layout.length / layout.data_shards as u64)
        .await;
    let mut source = source(index);
    for stripe in 0..layout.stripes() {
        match source.cell(layout, stripe..layout.stripes()).await {
            Ok(cell) => shared.pace(cell.0.len()).await,
            Err(error) if Source::is_damage(&error) => return Ok(None),
            Err(error) => return Err(error),
        }
    }
    Ok(Some(index))
}

/// The numbers of the blob's own shards that could not be read back.
async fn doubtful_shards(shared: &Shared, blob: &Blob) -> Result<Vec<usize>> {
    let mut doubtful = Vec::new();
    for shard in &blob.shards {
        match read_back(shared, blob, shard.node, shard.intent).await {
            Ok(Some(index)) if index == shard.index => continue,
            Ok(_) => {
                (shared
                    .catalog
                    .note_lost(shard.node, &[(blob.layout.blob, shard.intent)]))
                .await?
            }
            Err(_) => {}
        }
        doubtful.push(shard.index);
    }
    Ok(doubtful)
}

async fn settle_spare(shared: &Shared, node: &Node, (id, intent): ShardId) -> Result<()> {
    let catalog = &shared.catalog;
    let Some(blob) = catalog.blob(id).await? else {
        return Ok(());
    };
    let doubtful = match blob.is_dead {
        true => Vec::new(),
        false => doubtful_shards(shared, &blob).await?,
    };
    if doubtful.is_empty() {
        return catalog
            .settle_stray(&blob, node.id, intent, Verdict::Discard)
            .await;
    }
    let index = read_back(shared, &blob, node.id, intent).await?;
    let Some(index) = index.filter(|index| doubtful.contains(index)) else {
        return Ok(());
    };
    // Shards that were found bad have been marked, and any other change leaves the spare for the next scrub.
    let is_same = |now: &Blob| now.shards[index].intent == blob.shards[index].intent;
    let Some(blob) = catalog.blob(id).await?.filter(is_same) else {
        return Ok(());
    };
    // The spare may have been discarded and deleted since the listing.
    let key = shared.names.shard(id, intent);
    let link = node.link()?;
    let is_there = node.watch(link.stat(&key)).map_ok(drop).boxed();
    match catalog
        .settle_stray(&blob, node.id, intent, Verdict::Adopt(index, is_there))
        .await
    {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
