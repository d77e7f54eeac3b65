//! Moving unclaimed shards off the nodes that drain. They are copied as they are.

use std::time::Duration;

use futures::TryStreamExt;

use crate::cluster::catalog::{Leased, NodeMode, Shard, UnclaimedBlob, WrittenShards};
use crate::cluster::format::names::{BlobId, IntentId};
use crate::cluster::nodes::Node;
use crate::cluster::shared::Shared;
use crate::{Condition, ErrorKind, GetOptions, PutOptions, Result};

/// Two gateways that moved one shard would leave two copies, which does no harm.
const TURN: Duration = Duration::from_secs(2);

/// Says whether there is more to do at once.
pub async fn step(shared: &Shared) -> Result<bool> {
    let catalog = &shared.catalog;
    let view = shared.view();
    let mut outcome = Ok(false);
    for member in view
        .members
        .values()
        .filter(|member| member.mode == NodeMode::Draining)
    {
        let node = &member.node;
        let blobs = catalog.unclaimed(Some(node.id), BlobId::nil()).await?;
        if blobs.is_empty() || shared.is_sick() || !catalog.take_turn("unclaimed", TURN).await? {
            continue;
        }
        for blob in &blobs {
            catalog.take_turn("unclaimed", Duration::ZERO).await?;
            for &(_, intent) in blob.shards.iter().filter(|shard| shard.0 == node.id) {
                outcome = move_shard(shared, node, blob, intent).await.and(outcome);
            }
        }
    }
    outcome
}

async fn move_shard(
    shared: &Shared,
    from: &Node,
    blob: &UnclaimedBlob,
    intent: IntentId,
) -> Result<()> {
    let catalog = &shared.catalog;
    let old = [UnclaimedBlob {
        id: blob.id,
        shards: vec![(from.id, intent)],
    }];
    let key = shared.names.shard(blob.id, intent);
    let mut download = match from
        .watch(from.link()?.get_stream(&key, GetOptions::new()))
        .await
    {
        // The answer must have come from this node's own pool.
        Err(error) if error.kind() == ErrorKind::NotFound => {
            let is_absent = from.own_batch()?.check(&key, Condition::IfAbsent);
            from.watch(from.link()?.batch(is_absent)).await?;
            return catalog
                .discard_unclaimed(&old, &WrittenShards::default())
                .await;
        }
        download => download?,
    };
    let length = download.chunk().length;
    let view = shared.view();
    let others = blob
        .shards
        .iter()
        .map(|shard| shard.0)
        .filter(|&node| node != from.id);
    let apart = view.place(1, length, &Vec::from_iter(others), &[]);
    let to = apart
        .or_else(|_| view.place(1, length, &[], &[]))?
        .remove(0);

    let intent = catalog.begin_intent(blob.id, &[(to.id, to.pool)]).await?;
    let lease = shared.leases.take([Leased::Intent(intent)]);
    let options = PutOptions::new()
        .condition(Condition::IfAbsent)
        .batch(to.own_batch()?);
    let new_key = shared.names.shard(blob.id, intent);
    let mut upload = to.watch(to.link()?.put_stream(&new_key, options)).await?;
    while let Some(piece) = from.watch(download.try_next()).await? {
        shared.pace(piece.len()).await;
        to.watch(upload.write(piece)).await?;
    }
    to.watch(upload.finish()).await?;
    let copy = WrittenShards {
        shards: vec![Shard {
            index: 0,
            node: to.id,
            intent,
            is_lost: false,
        }],
        intents: vec![intent],
    };
    catalog.discard_unclaimed(&old, &copy).await?;
    lease.note_committed();
    Ok(())
}
