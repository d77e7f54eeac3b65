//! Comparing the catalog with the keys that the nodes have. Each node verifies its own bytes.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures::future::join_all;

use super::strays;
use crate::cluster::catalog::{NodeMode, ROWS_AT_ONCE};
use crate::cluster::format::names::{self, BlobId, ShardId};
use crate::cluster::log::{read_report, update_state};
use crate::cluster::nodes::{Member, Node};
use crate::cluster::shared::Shared;
use crate::{ErrorKind, Health, ListOptions, Page, Result};

fn shards_of(page: &Page) -> BTreeSet<ShardId> {
    let chunks = page.chunks.iter();
    chunks
        .filter_map(|chunk| names::parse_shard(&chunk.key))
        .collect()
}

/// Compares one page of one node, and says whether any was due.
pub async fn step(shared: Arc<Shared>) -> Result<bool> {
    let view = shared.view();
    let is_reachable =
        |member: &&Member| member.mode != NodeMode::Failed && member.node.probe().is_ok();
    let due = shared.catalog.scrubs_due().await?.into_iter();
    let due =
        due.filter_map(|from| Some((view.members.get(&from.node).filter(is_reachable)?, from)));
    // Gateways that choose at random seldom repeat each other's work.
    let Some((member, from)) = due.min_by_key(|_| shared.random.draw::<u32>()) else {
        return Ok(false);
    };
    let to = compare(&shared, &member.node, from.after.unwrap_or_default()).await?;
    shared.catalog.advance_scrub(from, to).await?;
    Ok(true)
}

/// Returns the blob up to which it has come, or `None` at the end.
async fn compare(shared: &Shared, node: &Node, after: BlobId) -> Result<Option<BlobId>> {
    shared.log.room_in_outbox().await;
    let link = node.link()?;
    let options = ListOptions::new()
        .prefix(shared.names.shards())
        .start_after(shared.names.after_shards_of(after));
    // The node is listed first, so that a shard which it shows has had its intent already.
    let page = node.watch(link.list(options)).await?;
    let listed = shards_of(&page);
    let known = BTreeSet::from_iter(shared.catalog.shards_on(node.id, after).await?);
    let ends = [
        listed.last().filter(|_| page.truncated),
        known.last().filter(|_| known.len() == ROWS_AT_ONCE),
    ];
    let end = ends.into_iter().flatten().map(|shard| shard.0).min();
    let is_compared = |shard: &&ShardId| end.is_none_or(|end| shard.0 <= end);

    let mut lost = Vec::new();
    for &(blob, intent) in Vec::from_iter(known.difference(&listed).filter(is_compared)) {
        // It may have been written since the listing.
        match node
            .watch(link.stat(&shared.names.shard(blob, intent)))
            .await
        {
            Err(error) if error.kind() == ErrorKind::NotFound => lost.push((blob, intent)),
            outcome => drop(outcome?),
        }
    }
    // What was seen must have come from this node's own pool.
    node.watch(link.batch(node.own_batch()?)).await?;
    shared.catalog.note_lost(node.id, &lost).await?;

    let unknown = Vec::from_iter(listed.difference(&known).filter(is_compared).copied());
    strays::settle(shared, node, &unknown).await?;
    Ok(end)
}

/// Has the shards and records repaired that their nodes list as lost.
pub async fn note_listed_losses(shared: &Shared) -> Result<()> {
    let view = shared.view();
    let nodes = view.members.values().map(|member| &*member.node);
    let damaged = nodes.filter(|node| {
        node.probe()
            .is_ok_and(|probe| probe.health == Health::DataLoss)
    });
    let outcomes = join_all(Vec::from_iter(
        damaged.map(|node| note_losses_of(shared, node)),
    ))
    .await;
    outcomes.into_iter().collect()
}

/// The log is repaired by a new snapshot.
async fn note_lost_record(shared: &Shared, node: &Node) -> Result<()> {
    let options = ListOptions::new()
        .prefix(shared.names.records())
        .lost_only(true);
    let page = node.watch(node.link()?.list(options)).await?;
    let Some((newest, _)) = page
        .chunks
        .first()
        .and_then(|chunk| names::parse_record(&chunk.key))
    else {
        return Ok(());
    };
    let server = read_report(shared).await?.at.server;
    update_state(shared, server, |state| {
        state.wanted_base = state
            .wanted_base
            .max(state.next_number().min(newest.number + 1));
    })
    .await
}

async fn note_losses_of(shared: &Shared, node: &Node) -> Result<()> {
    note_lost_record(shared, node).await?;
    let mut next = Some(
        ListOptions::new()
            .prefix(shared.names.shards())
            .lost_only(true),
    );
    while let Some(options) = next {
        let page = node.watch(node.link()?.list(options.clone())).await?;
        shared
            .catalog
            .note_lost(node.id, &Vec::from_iter(shards_of(&page)))
            .await?;
        next = page.next().map(|last| options.start_after(last));
    }
    Ok(())
}
