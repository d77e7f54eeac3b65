//! The one transaction that changes chunks. It takes three round trips: lock and read, store, commit.
//!
//! Keys are hashed to a few hundred advisory locks, which a transaction takes in order and keeps
//! until its commit is replicated. So transactions are serializable, also over keys that are
//! absent, and none is ever aborted for a conflict.

use std::collections::BTreeMap;

use async_trait::async_trait;
use chunkserver_ec::crc32c;

use super::blobs::{END_INTENTS, PLACE_SHARDS, ShardColumns};
use super::buckets::PendingColumns;
use super::connection::{Statement, server};
use super::rows::{basis, bounds, chunk_info, stored_chunk, text};
use super::schema::{self, SCHEMA_LOCK};
use super::session::{Postgres, Session};
use crate::api::invalid;
use crate::cluster::catalog::{
    Begun, ChunkChanges, NewRecord, Rewrite, Transaction, blob_is_missing, has_restarted,
};
use crate::cluster::format::layout::MIRRORED_BYTES_MAX;
use crate::cluster::format::names::BlobId;
use crate::cluster::format::rows::encode_attributes;
use crate::meta::{Access, Scope, Snapshot};
use crate::{ChunkInfo, Result};

const SLOTS: u32 = 512;
/// Enough for two of the longest lists.
const EXTENT_BYTES_MAX: i64 = 8 << 20;

const LOCK: &str = "
    select count(case when is_exclusive then pg_advisory_xact_lock(slot)::text
        else pg_advisory_xact_lock_shared(slot)::text end)
    from unnest($1::integer[], $2::boolean[]) wanted (slot, is_exclusive)";

/// A dump may have been restored under the connection.
const CHECK: &str = concat!(
    "select (select schema_version from cluster), ",
    server!(),
    " as server"
);

const LOAD: &str = "
    select key, version, length, crc32c, modified, attributes,
        case when sum(octet_length(extents)) over () <= $2 then extents end as extents
    from chunks where key = any($1)";

const FIRST_KEYS: &str = "
    select (select key from chunks where key >= low and key < high order by key limit 1)
    from unnest($1::bytea[], $2::bytea[]) with ordinality ranges (low, high, number) order by number";

const ADD_BLOB: &str = "
    insert into blobs (id, length, data_shards, parity_shards, dead_since, rewrite_due)
    values ($1, $2, $3, $4, now(), now() + make_interval(secs => $5))";

/// Blobs are locked in order. One of which less than half is used is due for a rewrite.
const COUNT_USES: &str = "
    update blobs set used_bytes = used_bytes + change,
        dead_since = case when used_bytes + change = 0 then now() end,
        rewrite_due = case when 2 * (used_bytes + change) < length and length > $3
            then coalesce(rewrite_due, now() + make_interval(secs => $4)) else rewrite_due end
    from (
        select id, change from unnest($1::uuid[], $2::bigint[]) changes (id, change) join blobs using (id)
        order by id for update of blobs
    ) locked where blobs.id = locked.id returning 1";

/// A chunk that keeps its version keeps its time too.
const STORE: &str = "
    with deleted as (delete from chunks where key = any($1)),
    unused as (
        delete from uses using unnest($2::uuid[], $3::bytea[]) old (blob, key) where uses.blob = old.blob
            and uses.key = old.key
    ),
    used as (insert into uses select * from unnest($4::uuid[], $5::bytea[])),
    logged as (
        insert into outbox (key, chunks, bytes, blob, bucket, bucket_size, bucket_counts)
        select * from unnest($6::bytea[], $7::bigint[], $8::bigint[], $16::uuid[], $17::bytea[], $18::bigint[], $19::bytea[])
    )
    insert into chunks
    select key, nextval('numbers'), length, crc32c, clock_timestamp(), attributes, extents,
        now() + make_interval(secs => rest)
    from unnest($9::bytea[], $10::bigint[], $11::integer[], $12::bytea[], $13::bytea[], $14::float8[])
        new (key, length, crc32c, attributes, extents, rest)
    on conflict (key) do update set length = excluded.length, crc32c = excluded.crc32c,
        attributes = excluded.attributes, extents = excluded.extents, rewrite_due = excluded.rewrite_due,
        version = case when $15 then chunks.version else excluded.version end,
        modified = case when $15 then chunks.modified else excluded.modified end
    returning key, version, length, crc32c, modified, attributes";

fn slot(key: &str) -> i32 {
    (crc32c(key.as_bytes()) % SLOTS) as i32
}

/// Each lock, and whether it is exclusive. Any key may start with a prefix, so a range takes all.
fn locks(scope: &Scope<'_>) -> (Vec<i32>, Vec<bool>) {
    let all = (0..SLOTS as i32).filter(|_| !scope.empty_ranges.is_empty());
    let mut locks = BTreeMap::from_iter(all.chain([SCHEMA_LOCK]).map(|slot| (slot, false)));
    for (key, access) in &scope.keys {
        *locks.entry(slot(key)).or_default() |= *access == Access::Change;
    }
    locks.into_iter().unzip()
}

pub async fn begin<'a>(catalog: &'a Postgres, scope: &Scope<'_>) -> Result<Begun<'a>> {
    let (slots, are_exclusive) = locks(scope);
    let keys = Vec::from_iter(scope.keys.keys().map(|key| key.as_bytes()));
    let (starts, ends): (Vec<_>, Vec<_>) = scope.empty_ranges.values().map(bounds).unzip();
    let mut session = catalog.session().await?;
    let [_, _, checked, chunks, first_keys] = session
        .pipeline([
            Statement::BEGIN,
            Statement::new(LOCK, &[&slots, &are_exclusive]),
            Statement::new(CHECK, &[]),
            Statement::new(LOAD, &[&keys, &EXTENT_BYTES_MAX]),
            Statement::new(FIRST_KEYS, &[&starts, &ends]).only_if(!starts.is_empty()),
        ])
        .await?;
    schema::check(checked[0].get("schema_version"))?;
    if basis(&checked[0]) != session.basis() {
        return Err(has_restarted());
    }
    let mut snapshot = Snapshot {
        chunks: BTreeMap::new(),
        first_keys: BTreeMap::new(),
    };
    for row in &chunks {
        if row.get::<_, Option<&[u8]>>("extents").is_none() {
            return Err(invalid(format!(
                "the extents of the batch's chunks take more than {EXTENT_BYTES_MAX} bytes, the limit; split the batch"
            )));
        }
        let chunk = stored_chunk(row)?;
        snapshot.chunks.insert(chunk.info.key.clone(), chunk);
    }
    for (row, &prefix) in first_keys.iter().zip(scope.empty_ranges.keys()) {
        let key = row.get::<_, Option<_>>(0).map(text);
        snapshot
            .first_keys
            .extend(key.map(|key| (prefix.into(), key)));
    }
    Ok(Begun {
        snapshot,
        basis: session.basis(),
        transaction: Box::new(session),
    })
}

fn use_columns(uses: &[(BlobId, String)]) -> (Vec<BlobId>, Vec<&[u8]>) {
    uses.iter()
        .map(|(blob, key)| (blob, key.as_bytes()))
        .unzip()
}

fn each<'a, T>(changes: &'a ChunkChanges, value: impl Fn(&'a NewRecord) -> T) -> Vec<T> {
    changes.stored.iter().map(value).collect()
}

#[async_trait]
impl Transaction for Session<'_> {
    async fn store(&mut self, changes: &ChunkChanges) -> Result<Vec<ChunkInfo>> {
        let rest = self.catalog.rest_seconds();
        let grace = self.catalog.grace_seconds();
        let seconds_until = |rewrite| match rewrite {
            Rewrite::Never => None,
            Rewrite::AfterRest => Some(rest),
            Rewrite::AtOnce => Some(0.0),
        };
        let blob = changes.blob.as_ref();
        let layout = blob.map(|blob| blob.layout).unwrap_or_default();
        let shards = blob
            .map(|blob| ShardColumns::of(&blob.written))
            .unwrap_or_default();
        let (used_blobs, used_bytes): (Vec<BlobId>, Vec<i64>) = changes.used_bytes.iter().unzip();
        let deleted = Vec::from_iter(changes.deleted.iter().map(String::as_bytes));
        let dropped = use_columns(&changes.dropped_uses);
        let added = use_columns(&changes.added_uses);
        let counts = || changes.counts.iter();
        let pending = PendingColumns::of(&changes.counts);
        #[rustfmt::skip]
        let [_, placed, ended, counted, stored] = self.pipeline([
            Statement::new(ADD_BLOB, &[
                &layout.blob, &(layout.length as i64), &(layout.data_shards as i32),
                &(layout.parity_shards as i32), &blob.and_then(|blob| seconds_until(blob.rewrite)),
            ]).only_if(blob.is_some()),
            Statement::new(PLACE_SHARDS, &shards.parameters(&layout.blob, &grace)).only_if(blob.is_some()),
            Statement::new(END_INTENTS, &[&shards.ended_intents, &grace]).only_if(blob.is_some()),
            Statement::new(COUNT_USES, &[&used_blobs, &used_bytes, &(MIRRORED_BYTES_MAX as i64), &rest])
                .only_if(!used_blobs.is_empty()),
            Statement::new(STORE, &[
                &deleted, &dropped.0, &dropped.1, &added.0, &added.1,
                &Vec::from_iter(counts().map(|count| count.key.as_bytes())),
                &Vec::from_iter(counts().map(|count| count.totals.chunks)),
                &Vec::from_iter(counts().map(|count| count.totals.bytes)),
                &each(changes, |new| new.key.as_bytes()),
                &each(changes, |new| new.extents.length() as i64),
                &each(changes, |new| new.extents.crc32c() as i32),
                &each(changes, |new| encode_attributes(&new.attributes)),
                &each(changes, |new| new.extents.encode()),
                &each(changes, |new| seconds_until(new.rewrite)),
                &changes.keeps_versions,
                &Vec::from_iter(blob.map(|blob| blob.layout.blob)),
                &pending.buckets, &pending.sizes, &pending.counts,
            ]),
        ]).await?;
        shards.check_placed(&placed, &ended)?;
        if counted.len() != used_blobs.len() {
            return Err(blob_is_missing());
        }
        let mut made = BTreeMap::new();
        for row in &stored {
            let chunk = chunk_info(row)?;
            made.insert(chunk.key.clone(), chunk);
        }
        Ok(changes
            .stored
            .iter()
            .filter_map(|new| made.remove(&new.key))
            .collect())
    }

    async fn commit(self: Box<Self>) -> Result<()> {
        Session::commit(*self).await
    }

    async fn refuse(mut self: Box<Self>) -> Result<()> {
        self.roll_back().await?;
        self.confirm().await
    }

    async fn abandon(mut self: Box<Self>) -> Result<()> {
        self.roll_back().await
    }
}
