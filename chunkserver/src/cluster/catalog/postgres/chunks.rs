//! Looking chunks up, and finding those to delete or to rewrite.

use async_trait::async_trait;

use super::connection::Statement;
use super::listing;
use super::rows::{self, bounds, stored_chunk, text};
use super::session::Postgres;
use super::summary::unconverted;
use super::transaction;
use crate::api::Namespace;
use crate::cluster::catalog::{Begun, ChunkTable, EXTENTS_LOCATED, FoundChunks};
use crate::cluster::format::names::BlobId;
use crate::meta::{KeyRange, Scope};
use crate::private::Purpose;
use crate::{ListOptions, Page, Result, Version};

/// Deleting takes most locks, so it is kept short.
const DELETES_AT_ONCE: i64 = 1000;
const DELETED_EXTENT_BYTES: i64 = 256 << 10;
/// The keys that are left to delete are counted up to this many.
const REMAINING_MAX: i64 = 50_000;

const LOOK_UP: &str = "
    select key, version, length, crc32c, modified, attributes, case when $2 then extents end as extents
    from chunks where key = any($1)";

/// An extent has 36 bytes, and starts with the id of its blob.
const FIRST_BLOBS: &str = "
    select blob, length, data_shards, parity_shards, dead_since is not null as is_dead, shard, node, intent, is_lost
    from blobs join shards on blob = id where id = any(array(
        select encode(substring(extents from 36 * number + 1 for 16), 'hex')::uuid
        from chunks, generate_series(0, least(octet_length(extents) / 36, $2) - 1) number where key = any($1)
    )) order by blob, shard";

const KEYS_TO_DELETE: &str = "
    select array(
        select key from (
            select key, sum(octet_length(extents)) over (order by key) - octet_length(extents) as before
            from (select * from chunks where key >= $1 and key < $2 order by key limit $3) page
        ) sized where before < $5 order by key
    ),
    (select count(*) from (select from chunks where key >= $1 and key < $2 order by key limit $4) counted)";

const CLAIM_CHUNK: &str = "
    update chunks set rewrite_due = now() + make_interval(secs => $1) where key = (
        select key from chunks where rewrite_due <= now() order by rewrite_due limit 1 for update skip locked
    ) returning key, null::uuid";

const CLAIM_BLOB: &str = "
    update blobs set rewrite_due = now() + make_interval(secs => $1) where id = (
        select id from blobs where rewrite_due <= now() and dead_since is null
            order by rewrite_due limit 1 for update skip locked
    ) returning (select key from uses where blob = id limit 1), id";

/// It adds to the queue only while that is short, so the search passes over few blobs.
const QUEUE_CONVERSIONS: &str = concat!(
    "update blobs set rewrite_due = now() where id = any(array(
        select id from blobs where id = any(array(",
    unconverted!(999, "rewrite_due is null"),
    ")) for update skip locked
    )) and not exists (select from blobs where rewrite_due <= now() and dead_since is null offset 999)"
);

#[async_trait]
impl ChunkTable for Postgres {
    async fn look_up(&self, keys: &[&str], purpose: Purpose) -> Result<FoundChunks> {
        let keys = Vec::from_iter(keys.iter().map(|key| key.as_bytes()));
        let is_download = purpose == Purpose::Download;
        let mut session = self.session().await?;
        let [chunks, blobs] = session
            .pipeline([
                Statement::new(LOOK_UP, &[&keys, &is_download]),
                Statement::new(FIRST_BLOBS, &[&keys, &(EXTENTS_LOCATED as i32)])
                    .only_if(is_download),
            ])
            .await?;
        let basis = session.basis();
        if purpose != Purpose::Prepare {
            session.confirm().await?;
        }
        Ok(FoundChunks {
            chunks: chunks.iter().map(stored_chunk).collect::<Result<_>>()?,
            blobs: rows::blobs(&blobs),
            basis,
        })
    }

    async fn list(&self, namespace: Namespace, listings: &[ListOptions]) -> Result<Vec<Page>> {
        listing::list(self, namespace, listings).await
    }

    async fn keys_to_delete(&self, range: &KeyRange) -> Result<(Vec<String>, u64)> {
        let (start, end) = bounds(range);
        let rows = self
            .read(
                KEYS_TO_DELETE,
                &[
                    &start,
                    &end,
                    &DELETES_AT_ONCE,
                    &REMAINING_MAX,
                    &DELETED_EXTENT_BYTES,
                ],
            )
            .await?;
        let keys: Vec<&[u8]> = rows[0].get(0);
        let remaining = rows[0].get::<_, i64>(1) as u64 - keys.len() as u64;
        Ok((keys.into_iter().map(text).collect(), remaining))
    }

    async fn begin<'a>(&'a self, scope: &Scope<'_>) -> Result<Begun<'a>> {
        transaction::begin(self, scope).await
    }

    async fn claim_rewrite(&self) -> Result<Option<(String, Option<BlobId>)>> {
        for claim in [CLAIM_CHUNK, CLAIM_BLOB] {
            if let Some(row) = self.run(claim, &[&self.rest_seconds()]).await?.first() {
                return Ok(row
                    .get::<_, Option<_>>(0)
                    .map(|key| (text(key), row.get(1))));
            }
        }
        Ok(None)
    }

    async fn cancel_rewrite(&self, key: &str, version: Version) -> Result<()> {
        let sql = "update chunks set rewrite_due = null where key = $1 and version = $2";
        self.change(sql, &[&key.as_bytes(), &(version.0 as i64)])
            .await
    }

    async fn queue_conversions(&self) -> Result<()> {
        self.change(QUEUE_CONVERSIONS, &[]).await
    }

    async fn resume_rewrite(&self, blob: BlobId) -> Result<()> {
        self.change(
            "update blobs set rewrite_due = now() where id = $1",
            &[&blob],
        )
        .await
    }
}
