//! An intent names shards before they are written, so that a crash leaves none that is unknown.
//!
//! It ends in one of two ways, which exclude each other because both delete its row. A commit
//! makes its shards part of a blob. A cancellation makes them garbage.

use std::sync::Arc;

use super::catalog::Session;
use super::catalog::blobs::Shard;
use super::leases::Lease;
use super::names::{BlobId, IntentId};
use super::node::Node;
use super::shared::Shared;
use crate::{Error, ErrorKind, Result};

/// Left alone, it expires some time after it is dropped.
pub struct Intent {
    pub id: IntentId,
    _lease: Lease,
}

/// Ends the intents $1, and makes garbage of their shards that no blob has. The number that it
/// draws shows that the catalog has changed.
pub const END: &str = "
    with ended as (delete from intents where id = any($1) returning *),
    unused as (
        insert into garbage select written.node, blob, id, now() + make_interval(secs => $2)
        from ended, unnest(nodes) written (node)
        where not exists (select from shards where shards.blob = ended.blob and intent = id and node = written.node)
        on conflict do nothing
    )
    select nextval('numbers') from ended";

impl Intent {
    pub async fn begin(shared: &Shared, blob: BlobId, nodes: &[Arc<Node>]) -> Result<Self> {
        let sql = "insert into intents (blob, nodes, expires) values ($1, $2, now() + \
            make_interval(secs => $3)) returning id";
        let nodes = Vec::from_iter(nodes.iter().map(|node| node.id));
        let id: IntentId = shared
            .catalog
            .run(sql, &[&blob, &nodes, &shared.lease_seconds()])
            .await?[0]
            .get(0);
        Ok(Self {
            id,
            _lease: shared.leases.take([id.to_be_bytes().into()]),
        })
    }
}

/// Gives a blob these shards, which `intents` have written. Those that they replace become
/// garbage. After an error the transaction must not commit.
pub async fn fulfil(
    shared: &Shared,
    session: &mut Session<'_>,
    blob: BlobId,
    shards: &[Shard],
    intents: &[Intent],
) -> Result<()> {
    let sql = "
        with replaced as (
            insert into garbage select node, blob, intent, now() + make_interval(secs => $5)
            from shards where blob = $1 and shard = any($2) on conflict do nothing
        )
        insert into shards (blob, shard, node, intent)
        select $1, shard, node, intent from unnest($2::integer[], $3::integer[], $4::bigint[]) new (shard, node, intent)
        join nodes on id = node where state <> 'removed'
        on conflict (blob, shard) do update set node = excluded.node, intent = excluded.intent, is_lost = false
        returning shard";
    let (indexes, nodes, writers): (Vec<_>, Vec<_>, Vec<_>) = shards
        .iter()
        .map(|shard| (shard.index as i32, shard.node, shard.intent))
        .collect();
    let stored = session
        .query(
            sql,
            &[&blob, &indexes, &nodes, &writers, &shared.grace_seconds()],
        )
        .await?;
    let ids = Vec::from_iter(intents.iter().map(|intent| intent.id));
    if stored.len() != shards.len()
        || session
            .query(END, &[&ids, &shared.grace_seconds()])
            .await?
            .len()
            != ids.len()
    {
        let message = "the write was given up, because its gateway was silent for too long or a node \
            has left; start it again";
        return Err(Error::new(ErrorKind::Aborted, message));
    }
    Ok(())
}

/// Cancels those of the intents that have not been fulfilled. It waits for a commit that is under way.
pub async fn cancel(shared: &Shared, intents: &[Intent]) -> Result<()> {
    let ids = Vec::from_iter(intents.iter().map(|intent| intent.id));
    shared
        .catalog
        .run(END, &[&ids, &shared.grace_seconds()])
        .await
        .map(drop)
}
