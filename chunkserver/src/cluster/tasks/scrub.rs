//! Comparing the catalog with the keys that the nodes have. Each node verifies its own bytes.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;

use super::strays;
use crate::cluster::catalog::blobs;
use crate::cluster::names::{self, BlobId, IntentId};
use crate::cluster::node::Node;
use crate::cluster::shared::Shared;
use crate::cluster::view::Role;
use crate::{ErrorKind, Health, ListOptions, Page, Result, limits};

const PAGE_PAUSE: Duration = Duration::from_millis(20);
const LOSS_INTERVAL: Duration = Duration::from_secs(5);

const ADVANCE: &str = "
    update nodes set scrubbed_to = $3, scrub_due = case when $3::uuid is null then now() + interval '7 days'
        else scrub_due end
    where id = $1 and scrubbed_to is not distinct from $2";

fn shards_of(page: &Page) -> BTreeSet<(BlobId, IntentId)> {
    page.chunks
        .iter()
        .filter_map(|chunk| names::parse_shard(&chunk.key))
        .collect()
}

/// Compares one page of one node.
pub async fn step(shared: Arc<Shared>) -> Result<bool> {
    let view = shared.view();
    let due = shared
        .catalog
        .run(
            "select id, scrubbed_to from nodes where scrub_due <= now() order by random()",
            &[],
        )
        .await?;
    let reachable = |id| {
        view.members
            .get(&id)
            .filter(|member| member.role != Role::Failed && member.node.sight().is_ok())
    };
    let Some((member, from)) = due
        .iter()
        .find_map(|row| Some((reachable(row.get(0))?, row.get::<_, Option<BlobId>>(1))))
    else {
        return Ok(false);
    };
    let to = compare(&shared, &member.node, from.unwrap_or_default()).await?;
    shared
        .catalog
        .run(ADVANCE, &[&member.node.id, &from, &to])
        .await?;
    sleep(PAGE_PAUSE).await;
    Ok(true)
}

/// Returns the blob up to which it has come, or `None` at the end.
async fn compare(shared: &Shared, node: &Node, after: BlobId) -> Result<Option<BlobId>> {
    let options = ListOptions::new()
        .prefix(shared.names.shards())
        .start_after(shared.names.after_shards_of(after));
    // The node is listed first, so that a shard which it shows has had its intent already.
    let page = node.watch(node.client.list(options)).await?;
    let sql =
        "select blob, intent from shards where node = $1 and blob > $2 order by blob limit $3";
    let rows = shared
        .catalog
        .run(sql, &[&node.id, &after, &(limits::PAGE_CHUNKS_MAX as i64)])
        .await?;
    let (listed, known) = (
        shards_of(&page),
        BTreeSet::from_iter(rows.iter().map(|row| (row.get(0), row.get(1)))),
    );
    let ends = [
        listed.last().filter(|_| page.truncated),
        known
            .last()
            .filter(|_| rows.len() == limits::PAGE_CHUNKS_MAX),
    ];
    let end = ends.into_iter().flatten().map(|shard| shard.0).min();
    let is_compared = |shard: &&(BlobId, IntentId)| end.is_none_or(|end| shard.0 <= end);

    let mut lost = Vec::new();
    for &(blob, intent) in Vec::from_iter(known.difference(&listed).filter(is_compared)) {
        // It may have been written since the listing.
        match node
            .watch(node.client.stat(&shared.names.shard(blob, intent)))
            .await
        {
            Err(error) if error.kind() == ErrorKind::NotFound => lost.push((blob, intent)),
            outcome => drop(outcome?),
        }
    }
    // What was seen must have come from this node's own pool.
    node.watch(crate::Chunks::batch(&node.client, node.own_batch()?))
        .await?;
    blobs::note_lost(&shared.catalog, node.id, &lost).await?;

    strays::settle(
        shared,
        node,
        &Vec::from_iter(listed.difference(&known).filter(is_compared).copied()),
    )
    .await?;
    Ok(end)
}

/// Has the shards repaired that their nodes list as lost.
pub async fn note_listed_losses(shared: Arc<Shared>) -> Result<bool> {
    sleep(LOSS_INTERVAL).await;
    let view = shared.view();
    let members = view.members.values().filter(|member| {
        member
            .node
            .sight()
            .is_ok_and(|sight| sight.health == Health::DataLoss)
    });
    let outcomes = join_all(Vec::from_iter(
        members.map(|member| note_losses_of(&shared, &member.node)),
    ))
    .await;
    outcomes.into_iter().collect::<Result<()>>().map(|()| false)
}

async fn note_losses_of(shared: &Shared, node: &Node) -> Result<()> {
    let mut next = Some(
        ListOptions::new()
            .prefix(shared.names.shards())
            .lost_only(true),
    );
    while let Some(options) = next {
        let page = node.watch(node.client.list(options.clone())).await?;
        blobs::note_lost(&shared.catalog, node.id, &Vec::from_iter(shards_of(&page))).await?;
        next = page.next().map(|last| options.start_after(last));
    }
    Ok(())
}
