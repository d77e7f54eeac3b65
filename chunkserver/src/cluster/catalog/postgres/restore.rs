//! Filling an empty database from the log, in one transaction.

use std::time::SystemTime;

use async_trait::async_trait;

use super::connection::Statement;
use super::nodes::state_name;
use super::rows::{GarbageColumns, number};
use super::session::{Postgres, Session};
use super::start::{START, StartColumns};
use super::{buckets, schema};
use crate::Result;
use crate::api::clock::{from_micros, to_micros};
use crate::cluster::catalog::{Restoring, SLICE_ROWS, Setup, Start};
use crate::cluster::format::log::LogState;
use crate::cluster::format::rows::{BlobRow, ChunkRow, Rows, ShardRow, uuid};
use crate::meta::Totals;

const STAGE_CHUNKS: &str = "
    insert into staged_chunks select $1, * from unnest($2::bytea[], $3::bigint[], $4::bigint[], $5::integer[],
        $6::timestamptz[], $7::bytea[], $8::bytea[])";

const STAGE_BLOBS: &str = "
    insert into staged_blobs select $1, id, length, data_shards, nodes::integer[], intents::bigint[], lost::boolean[]
    from unnest($2::uuid[], $3::bigint[], $4::integer[], $5::text[], $6::text[], $7::text[])
        staged (id, length, data_shards, nodes, intents, lost)";

const STAGE_OTHERS: &str = "
    with deleted as (insert into staged_chunks (rank, key) select $1, unnest($2::bytea[])),
    dropped as (insert into staged_blobs (rank, id) select $1, unnest($3::uuid[]))
    insert into staged_garbage select * from unnest($4::integer[], $5::uuid[], $6::bigint[])";

/// Without `queued_at`, the gateways go through its shards, and queue the blobs that need repair.
const ADD_NODE: &str = "
    insert into nodes (id, pool, url, domain, state, is_suspect, capacity_bytes, queued_at)
    values ($1, $2, $3, $4, $5, $6, $7, null)";

const SET_UP: &str = "
    with settings as (insert into expected_totals values ($1, $6)),
    named as (update cluster set id = $2, data_shards = $3, parity_shards = $4),
    timed as (update clock set micros = $5)
    select setval(pg_get_serial_sequence('nodes', 'id'), coalesce(max(id), 1)) from nodes";

pub struct Restore<'a> {
    session: Session<'a>,
    rank: i64,
}

pub async fn begin(catalog: &Postgres) -> Result<Restore<'_>> {
    let mut session = schema::begin_creation(catalog).await?;
    let script = include_str!("staging.sql");
    session.connection().run_script(script).await?;
    Ok(Restore { session, rank: 0 })
}

/// One value of each shard of each blob, as the text of an array for each blob.
fn arrays<T: ToString>(blobs: &[BlobRow], value: impl Fn(&ShardRow) -> T) -> Vec<String> {
    let array = |blob: &BlobRow| {
        let values = blob.shards.iter().map(|shard| value(shard).to_string());
        format!("{{{}}}", Vec::from_iter(values).join(","))
    };
    blobs.iter().map(array).collect()
}

fn each<'a, R, T>(rows: &'a [R], value: impl Fn(&'a R) -> T) -> Vec<T> {
    rows.iter().map(value).collect()
}

impl Restore<'_> {
    async fn stage_chunks(&mut self, chunks: &[ChunkRow]) -> Result<()> {
        let modified: Vec<SystemTime> = each(chunks, |row| from_micros(row.modified_micros));
        #[rustfmt::skip]
        self.session.query(STAGE_CHUNKS, &[
            &self.rank, &each(chunks, |row| row.key.as_bytes()), &each(chunks, |row| row.version as i64),
            &each(chunks, |row| row.length as i64), &each(chunks, |row| row.crc32c as i32), &modified,
            &each(chunks, |row| &row.attributes), &each(chunks, |row| &row.extents),
        ]).await?;
        Ok(())
    }

    async fn stage_blobs(&mut self, blobs: &[BlobRow]) -> Result<()> {
        #[rustfmt::skip]
        self.session.query(STAGE_BLOBS, &[
            &self.rank, &each(blobs, |row| uuid(&row.id)), &each(blobs, |row| row.length as i64),
            &each(blobs, |row| row.data_shards as i32), &arrays(blobs, |shard| shard.node),
            &arrays(blobs, |shard| shard.intent), &arrays(blobs, |shard| shard.is_lost),
        ]).await?;
        Ok(())
    }
}

#[async_trait]
impl Restoring for Restore<'_> {
    async fn load(&mut self, rows: &Rows) -> Result<()> {
        self.rank += 1;
        for chunks in rows.chunks.chunks(SLICE_ROWS) {
            self.stage_chunks(chunks).await?;
        }
        for blobs in rows.blobs.chunks(SLICE_ROWS) {
            self.stage_blobs(blobs).await?;
        }
        let garbage = GarbageColumns::of(&rows.garbage);
        #[rustfmt::skip]
        self.session.query(STAGE_OTHERS, &[
            &self.rank, &each(&rows.deleted_keys, String::as_bytes), &each(&rows.dropped_blobs, |id| uuid(id)),
            &garbage.nodes, &garbage.blobs, &garbage.intents,
        ]).await?;
        Ok(())
    }

    async fn assemble(&mut self, setup: &Setup, expected: Option<Totals>) -> Result<Totals> {
        let session = &mut self.session;
        for node in &setup.nodes {
            #[rustfmt::skip]
            session.query(ADD_NODE, &[
                &node.id, &node.pool, &node.url, &node.domain, &state_name(node.mode), &node.is_suspect,
                &(node.capacity_bytes as i64),
            ]).await?;
        }
        let identity = setup.identity;
        #[rustfmt::skip]
        session.query(SET_UP, &[
            &expected.map(|totals| totals.chunks), &identity.id, &(identity.data_shards as i32), &(identity.parity_shards as i32),
            &setup.clock.map(|time| to_micros(time) as i64), &expected.map(|totals| totals.bytes),
        ]).await?;
        let script = include_str!("assembly.sql");
        session.connection().run_script(script).await?;
        buckets::count(session).await?;
        let rows = session.query("select * from found_totals", &[]).await?;
        Ok(Totals {
            chunks: number(&rows[0], "chunks") as i64,
            bytes: number(&rows[0], "bytes") as i64,
        })
    }

    async fn commit(mut self: Box<Self>, state: &LogState, start: Option<Start>) -> Result<()> {
        let columns = StartColumns::new(self.session.catalog, state, start);
        let disown = "update log set tables = null, server = null";
        self.session
            .pipeline([
                Statement::new(START, &columns.parameters()),
                Statement::new(disown, &[]).only_if(start.is_none()),
            ])
            .await?;
        schema::commit_creation(self.session).await
    }
}
