//! Rebuilding the shards that are lost, or lie on nodes that are gone or draining.

use std::sync::Arc;

use crate::Result;
use crate::cluster::catalog::blobs::{self, Blob, Shard};
use crate::cluster::intent;
use crate::cluster::names::{BlobId, NodeId};
use crate::cluster::node::away;
use crate::cluster::shared::Shared;
use crate::cluster::writer::{self, Written};

const BLOBS_AT_ONCE: i64 = 1000;

/// A node whose pass has ended gets another once the queue is done, for what was written meanwhile.
const NODES_TO_QUEUE: &str = "
    select id, queued_to from nodes where (is_gone or state <> 'active')
        and (queued_to is distinct from $1 or not exists (select from repairs where spare >= 0))
        and exists (select from shards where node = nodes.id)";

/// Takes the blob with the fewest spare shards for a while. One that is too far gone comes last.
const CLAIM: &str = "
    update repairs set due = now() + make_interval(secs => $1) where blob = (
        select blob from unnest($2::integer[]) wanted (level), lateral (
            select blob from repairs where spare = level and due <= now()
                and not exists (select from leases where name = 'repair'::bytea || uuid_send(blob) and expires > now())
            order by due limit 1 for update skip locked
        ) first limit 1
    ) returning blob";

/// Which shards of a blob have to be written again.
const UNSOUND: &str = "
    select shard from shards join nodes on id = node where blob = $1 and (is_lost or is_gone or state <> 'active')
    order by not (is_lost or is_gone), shard";

const IS_SPREAD: &str =
    "select count(distinct domain) = count(*) from shards join nodes on id = node where blob = $1";

/// Queues the next page of blobs for each node that has to be emptied.
pub async fn queue(shared: Arc<Shared>) -> Result<bool> {
    let (catalog, mut has_more) = (&shared.catalog, false);
    for row in catalog.run(NODES_TO_QUEUE, &[&BlobId::max()]).await? {
        let (node, from): (NodeId, Option<BlobId>) = (row.get(0), row.get(1));
        let after = from.filter(|from| !from.is_max()).unwrap_or_default();
        let sql = "select blob from shards where node = $1 and blob > $2 order by blob limit $3";
        let page: Vec<BlobId> = catalog
            .run(sql, &[&node, &after, &BLOBS_AT_ONCE])
            .await?
            .iter()
            .map(|row| row.get(0))
            .collect();
        catalog.run(blobs::QUEUE, &[&page]).await?;
        let to = page
            .get(BLOBS_AT_ONCE as usize - 1)
            .copied()
            .unwrap_or(BlobId::max());
        catalog.run("update nodes set queued_to = $3 where id = $1 and queued_to is not distinct from $2", &[&node, &from, &to]).await?;
        has_more |= !to.is_max();
    }
    Ok(has_more)
}

/// Repairs one blob.
pub async fn step(shared: Arc<Shared>) -> Result<bool> {
    let levels = Vec::from_iter((0..=shared.view().parity_shards as i32).chain([-1]));
    let Some(id) = shared
        .catalog
        .run(CLAIM, &[&shared.lease_seconds(), &levels])
        .await?
        .first()
        .map(|row| row.get::<_, BlobId>(0))
    else {
        return Ok(false);
    };
    let _lease = shared
        .leases
        .take([[&b"repair"[..], id.as_bytes()].concat()]);
    if let Some(blob) = blobs::find(&shared.catalog, id)
        .await?
        .filter(|blob| !blob.is_dead)
    {
        let outcome = repair(&shared, &blob).await;
        if outcome.is_err() {
            shared.catalog.run(blobs::QUEUE, &[&vec![id]]).await?;
        }
        outcome?;
    }
    // A shard may have been noted as lost meanwhile.
    let done = "
        delete from repairs where blob = $1 and not exists (
            select from blobs join shards on blob = blobs.id join nodes on nodes.id = node
            where blobs.id = $1 and dead_since is null and (is_lost or is_gone or state <> 'active')
        )";
    shared.catalog.run(done, &[&id]).await.map(|_| true)
}

async fn repair(shared: &Shared, blob: &Blob) -> Result<()> {
    let (layout, view) = (blob.layout, shared.view());
    let rows = shared.catalog.run(UNSOUND, &[&layout.blob]).await?;
    let mut indexes = Vec::from_iter(rows.iter().map(|row| row.get::<_, i32>(0) as usize));
    // With too few hosts for all, as many as possible are mended.
    let fits = |indexes: &[usize]| {
        let kept = blob
            .shards
            .iter()
            .filter(|shard| !indexes.contains(&shard.index))
            .map(|shard| shard.node);
        view.place(
            indexes.len(),
            layout.length / layout.data_shards as u64,
            &Vec::from_iter(kept),
            &[],
        )
        .is_ok()
    };
    while indexes.len() > 1 && !fits(&indexes) {
        indexes.pop();
    }
    if indexes.is_empty() {
        return Ok(());
    }
    let _memory = shared.memory_for(layout.length).await;
    let mut reader = shared.reader(blob)?;
    let written = writer::rebuild(shared, blob, &mut reader, &indexes, &[], true).await;
    shared.report(&mut reader).await;
    swap(shared, blob, &written?).await
}

/// Puts new shards in the place of those that `blob` had, unless it has died or changed.
async fn swap(shared: &Shared, blob: &Blob, written: &Written) -> Result<()> {
    let (id, mut session) = (blob.layout.blob, shared.catalog.begin().await?);
    session
        .query("select from blobs where id = $1 for update", &[&id])
        .await?;
    let now = Blob::of(&session.query(blobs::FIND, &[&id]).await?).filter(|now| !now.is_dead);
    let is_unchanged =
        |now: &Blob, new: &Shard| now.shards[new.index].intent == blob.shards[new.index].intent;
    if !now.is_some_and(|now| written.shards.iter().all(|new| is_unchanged(&now, new))) {
        return session.roll_back().await;
    }
    intent::fulfil(shared, &mut session, id, &written.shards, &written.intents).await?;
    if !session.query(IS_SPREAD, &[&id]).await?[0].get::<_, bool>(0) {
        return Err(away(format!(
            "a repair would leave two shards of blob {id} in one domain"
        )));
    }
    session.query(blobs::QUEUE, &[&vec![id]]).await?;
    session.commit().await
}
