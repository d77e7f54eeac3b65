//! Rebuilding the shards that are lost, or lie on nodes that are gone or draining.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::sleep;

use crate::Result;
use crate::cluster::catalog::blobs::{self, Blob, Shard};
use crate::cluster::intent;
use crate::cluster::names::{BlobId, NodeId};
use crate::cluster::node::away;
use crate::cluster::shared::Shared;
use crate::cluster::writer::{self, Written};

const BLOBS_AT_ONCE: i64 = 1000;

const PAGE_PAUSE: Duration = Duration::from_millis(10);

/// A node that has to be emptied gets another pass now and then, for what was written meanwhile.
const NODES_TO_QUEUE: &str = "
    select id, queued_to, queued_at from nodes where queued_at is null or queued_to is not null or (
        (is_gone or state <> 'active') and queued_at < now() - make_interval(secs => $1)
        and exists (select from shards where node = nodes.id)
    )";

const ADVANCE: &str = "
    update nodes set queued_to = $4, queued_at = case when $4::uuid is null then now() else queued_at end
    where id = $1 and queued_to is not distinct from $2 and queued_at is not distinct from $3";

/// Each failure doubles the wait, so that blobs which cannot be mended leave time for the others.
const POSTPONE: &str = "
    update repairs set due = now() + make_interval(secs => $2 * 2 ^ least(failures, 10)),
        failures = failures + 1 where blob = $1";

const DONE: &str = "
    delete from repairs where blob = $1 and not exists (
        select from blobs join shards on blob = blobs.id join nodes on nodes.id = node
        where blobs.id = $1 and dead_since is null and (is_lost or is_gone or state <> 'active')
    )";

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

/// Whether no other shard of the blob $1 shares a domain with one of the shards $2.
const IS_SPREAD: &str = "
    select not exists (
        select from shards join nodes on id = node where blob = $1 group by domain having count(*) > 1
            and bool_or(shard = any($2))
    )";

/// Queues the next page of blobs for each node that has a pass.
pub async fn queue(shared: Arc<Shared>) -> Result<bool> {
    let (catalog, mut has_more) = (&shared.catalog, false);
    for row in catalog
        .run(NODES_TO_QUEUE, &[&shared.rest_seconds()])
        .await?
    {
        let (node, from, last_pass): (NodeId, Option<BlobId>, Option<SystemTime>) =
            (row.get(0), row.get(1), row.get(2));
        let sql = "select blob from shards where node = $1 and blob > $2 order by blob limit $3";
        let rows = catalog
            .run(sql, &[&node, &from.unwrap_or_default(), &BLOBS_AT_ONCE])
            .await?;
        let page: Vec<BlobId> = rows.iter().map(|row| row.get(0)).collect();
        catalog
            .run(blobs::QUEUE, &[&page, &last_pass.is_none()])
            .await?;
        let to = page.get(BLOBS_AT_ONCE as usize - 1);
        catalog
            .run(ADVANCE, &[&node, &from, &last_pass, &to])
            .await?;
        has_more |= to.is_some();
        sleep(PAGE_PAUSE).await;
    }
    Ok(has_more)
}

/// Repairs one blob.
pub async fn step(shared: Arc<Shared>) -> Result<bool> {
    let (catalog, levels) = (
        &shared.catalog,
        Vec::from_iter((0..=shared.view().parity_shards as i32).chain([-1])),
    );
    let claimed = catalog
        .run(CLAIM, &[&shared.lease_seconds(), &levels])
        .await?;
    let Some(id) = claimed.first().map(|row| row.get::<_, BlobId>(0)) else {
        return Ok(false);
    };
    let _lease = shared
        .leases
        .take([[&b"repair"[..], id.as_bytes()].concat()]);
    if let Some(blob) = blobs::find(catalog, id).await?.filter(|blob| !blob.is_dead)
        && let Err(error) = repair(&shared, &blob).await
    {
        // There may be millions, and `cluster status` says what holds them up.
        tracing::debug!(blob = %id, cause = error.to_string(), "a repair has to wait");
        catalog.run(blobs::QUEUE, &[&vec![id], &false]).await?;
        return catalog
            .run(POSTPONE, &[&id, &shared.lease_seconds()])
            .await
            .map(|_| true);
    }
    // The lock comes first, so that the check sees a shard that is being noted as lost.
    let mut session = catalog.begin().await?;
    session
        .query("select from repairs where blob = $1 for update", &[&id])
        .await?;
    session.query(DONE, &[&id]).await?;
    session.commit().await.map(|()| true)
}

async fn repair(shared: &Shared, blob: &Blob) -> Result<()> {
    let (layout, view) = (blob.layout, shared.view());
    let rows = shared.catalog.run(UNSOUND, &[&layout.blob]).await?;
    let unsound = Vec::from_iter(rows.iter().map(|row| row.get::<_, i32>(0) as usize));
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
    let indexes = match fits(&unsound) {
        true => unsound.clone(),
        false => unsound.iter().fold(Vec::new(), |chosen, &index| {
            Some([&chosen[..], &[index]].concat())
                .filter(|more| fits(more))
                .unwrap_or(chosen)
        }),
    };
    if indexes.is_empty() {
        return unsound
            .is_empty()
            .then_some(())
            .ok_or_else(|| away("no host can take a shard".into()));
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
    let indexes = Vec::from_iter(written.shards.iter().map(|shard| shard.index as i32));
    if !session.query(IS_SPREAD, &[&id, &indexes]).await?[0].get::<_, bool>(0) {
        return Err(away(format!(
            "a repair would leave two shards of blob {id} in one domain"
        )));
    }
    session.query(blobs::QUEUE, &[&vec![id], &false]).await?;
    session.commit().await
}
