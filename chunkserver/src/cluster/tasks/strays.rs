//! Shards that a node has, and that the catalog does not name.
//!
//! Most are garbage. But a restored catalog may name an old place of a shard that has moved since,
//! and then the stray is the only copy.

use super::survey::is_trusted;
use crate::cluster::catalog::blobs::{self, Blob, Shard};
use crate::cluster::names::{BlobId, IntentId};
use crate::cluster::node::Node;
use crate::cluster::reader::{Reader, Source};
use crate::cluster::shared::Shared;
use crate::{ErrorKind, Result};

/// Those of the shards $2, $3 on the node $1 that nothing names, and whether their blobs exist. One
/// snapshot sees a shard's intent or what became of it, because one transaction ends the intent.
const STRAYS: &str = "
    select blob, intent, exists (select from blobs where id = blob)
        from unnest($2::uuid[], $3::bigint[]) listed (blob, intent)
    where not exists (select from shards where node = $1 and blob = listed.blob and intent = listed.intent)
        and not exists (select from garbage where node = $1 and blob = listed.blob and intent = listed.intent)
        and not exists (select from intents where id = listed.intent)";

const CONDEMN: &str = "
    insert into garbage select $1, *, now() + make_interval(secs => $4) from unnest($2::uuid[], $3::bigint[])
    on conflict do nothing";

/// The shards must have been listed before this call.
pub async fn settle(shared: &Shared, node: &Node, listed: &[(BlobId, IntentId)]) -> Result<()> {
    if listed.is_empty() {
        return Ok(());
    }
    let (blobs, intents): (Vec<_>, Vec<_>) = listed.iter().copied().unzip();
    let (rows, may_delete) = (
        shared
            .catalog
            .read(STRAYS, &[&node.id, &blobs, &intents])
            .await?,
        is_trusted(shared).await?,
    );
    let (mut blobs, mut intents) = (Vec::<BlobId>::new(), Vec::<IntentId>::new());
    for row in rows {
        if row.get(2) {
            adopt_or_condemn(shared, node, row.get(0), row.get(1), may_delete).await?;
        } else if may_delete {
            blobs.push(row.get(0));
            intents.push(row.get(1));
        }
    }
    shared
        .catalog
        .run(
            CONDEMN,
            &[&node.id, &blobs, &intents, &shared.grace_seconds()],
        )
        .await
        .map(drop)
}

/// The shard that a stray could stand in for, unless the stray is damaged or that shard is there.
async fn absent_twin(
    shared: &Shared,
    blob: &Blob,
    node: &Node,
    key: String,
) -> Result<Option<Shard>> {
    let view = shared.view();
    let source = view
        .members
        .get(&node.id)
        .map(|member| Source::new(0, member.node.clone(), key, false));
    let twin = match Reader::new(blob.layout, source.into_iter().collect())?
        .footer()
        .await
    {
        Ok(footer) => blob
            .shards
            .get(footer.shard as usize)
            .filter(|_| footer.layout() == blob.layout),
        Err(error) if error.kind() == ErrorKind::DataLoss => None,
        Err(error) => return Err(error),
    };
    let Some((twin, member)) = twin.and_then(|twin| Some((twin, view.members.get(&twin.node)?)))
    else {
        return Ok(twin.copied());
    };
    let (holder, key) = (
        &member.node,
        shared.names.shard(blob.layout.blob, twin.intent),
    );
    let is_there = !twin.is_lost
        && !member.is_gone
        && holder.sight().is_ok()
        && holder.watch(holder.client.stat(&key)).await.is_ok();
    Ok((!is_there).then_some(*twin))
}

/// Gateways may judge one stray differently, so each decides under its blob's lock.
async fn adopt_or_condemn(
    shared: &Shared,
    node: &Node,
    id: BlobId,
    intent: IntentId,
    may_delete: bool,
) -> Result<()> {
    let Some(blob) = blobs::find(&shared.catalog, id).await? else {
        return Ok(());
    };
    let (key, blobs, intents) = (shared.names.shard(id, intent), vec![id], vec![intent]);
    let twin = absent_twin(shared, &blob, node, key.clone()).await?;
    let mut session = shared.catalog.begin().await?;
    session
        .query("select from blobs where id = $1 for update", &[&id])
        .await?;
    let is_unchanged =
        Blob::of(&session.query(blobs::FIND, &[&id]).await?).is_some_and(|now| now == blob);
    if !is_unchanged
        || session
            .query(STRAYS, &[&node.id, &blobs, &intents])
            .await?
            .is_empty()
    {
        return session.roll_back().await;
    }
    if let Some(twin) = twin {
        // It may have been condemned and deleted since the listing. The twin becomes a stray itself.
        node.watch(node.client.stat(&key)).await?;
        let sql = "update shards set node = $3, intent = $4, is_lost = false where blob = $1 and shard = $2";
        session
            .query(sql, &[&id, &(twin.index as i32), &node.id, &intent])
            .await?;
        session.query(blobs::QUEUE, &[&blobs, &true]).await?;
    } else if may_delete {
        session
            .query(
                CONDEMN,
                &[&node.id, &blobs, &intents, &shared.grace_seconds()],
            )
            .await?;
    }
    session.commit().await
}
