//! Making the catalog's tables, and bringing them up to date.

use std::time::Duration;

use tokio::time::sleep;

use super::connection::{PATIENCE_MAX, Statement};
use super::session::{Postgres, Session};
use crate::cluster::catalog::{catalog_unavailable, has_catalog};
use crate::{Error, ErrorKind, Result};

/// Each makes the next version from the one before.
const MIGRATIONS: [&str; 3] = [
    include_str!("1.sql"),
    include_str!("2.sql"),
    include_str!("3.sql"),
];
const VERSION: i32 = MIGRATIONS.len() as i32;

/// The advisory lock that a change of the schema takes. Each change of chunks shares it.
pub const SCHEMA_LOCK: i32 = -1;
/// The advisory lock of the process that builds [`SHAPE_INDEX`].
const INDEX_LOCK: i32 = -2;

/// A blob's layout as one number, whatever k is for a blob so short that it is mirrored. It and its
/// index belong to the third version, and are made apart because the index takes long to build.
const SHAPE: &str = "
    create or replace function shape(length bigint, data_shards integer, parity_shards integer) returns integer
    language sql immutable as $$ select 100 * parity_shards + case when length > 131072 then data_shards else 0 end $$";
const SHAPE_INDEX: &str =
    "blobs_shape on blobs (shape(length, data_shards, parity_shards)) where dead_since is null";

pub fn empty() -> Error {
    catalog_unavailable("it is empty; is it being restored?")
}

/// Refuses a schema that is newer, or that has no row in `cluster`.
pub fn check(version: Option<i32>) -> Result<()> {
    let version = version.ok_or_else(empty)?;
    if version <= VERSION {
        return Ok(());
    }
    let message = format!(
        "the catalog has schema version {version}, and this release knows only {VERSION}; upgrade chunkserver"
    );
    Err(Error::new(ErrorKind::NewerFormat, message))
}

/// A transaction that no change of the schema or of chunks overlaps.
async fn begin(catalog: &Postgres) -> Result<Session<'_>> {
    let mut session = catalog.ungated_session().await?;
    session.pipeline([Statement::BEGIN]).await?;
    session
        .query(
            "select pg_advisory_xact_lock($1::integer)::text",
            &[&SCHEMA_LOCK],
        )
        .await?;
    session
        .query("set local statement_timeout = 0", &[])
        .await?;
    Ok(session)
}

async fn apply(session: &mut Session<'_>, from: usize) -> Result<()> {
    for migration in &MIGRATIONS[from..] {
        session.connection().run_script(migration).await?;
    }
    session
        .query("update cluster set schema_version = $1", &[&VERSION])
        .await
        .map(drop)
}

/// A transaction that has made the tables in an empty database. The row in `cluster` has no values yet.
pub async fn begin_creation(catalog: &Postgres) -> Result<Session<'_>> {
    let mut session = begin(catalog).await?;
    let exists = session
        .query("select to_regclass('cluster') is not null", &[])
        .await?;
    if exists[0].get(0) {
        return Err(has_catalog());
    }
    session.connection().run_script(MIGRATIONS[0]).await?;
    let sql = "
        insert into cluster (schema_version, id, data_shards, parity_shards, home) values (1, 0, 0, 0, catalog_home())";
    session.query(sql, &[]).await?;
    let index = format!("{SHAPE}; create index {SHAPE_INDEX}");
    session.connection().run_script(&index).await?;
    apply(&mut session, 1).await.map(|()| session)
}

/// Writing a large catalog out may take longer than a statement may.
pub async fn commit_creation(mut session: Session<'_>) -> Result<()> {
    session.connection().run_script("commit").await
}

async fn version(session: &mut Session<'_>) -> Result<usize> {
    let rows = session
        .query("select schema_version from cluster", &[])
        .await?;
    let version = rows.first().map(|row| row.get(0));
    check(version).map(|()| version.unwrap_or(VERSION) as usize)
}

pub async fn migration_bytes(catalog: &Postgres) -> Result<Option<u64>> {
    let mut session = catalog.ungated_session().await?;
    if version(&mut session).await? == MIGRATIONS.len() {
        return Ok(None);
    }
    let sql = "select pg_table_size('chunks') + pg_table_size('blobs') + pg_table_size('shards')";
    let rows = session.query(sql, &[]).await?;
    Ok(Some(rows[0].get::<_, i64>(0) as u64))
}

/// Builds the index of shapes while the older gateways serve.
async fn build_index(catalog: &Postgres) -> Result<()> {
    let mut session = catalog.ungated_session().await?;
    session.connection().allow(PATIENCE_MAX).await?;
    // The build would wait for a statement that waits for this lock.
    let lock = "select pg_try_advisory_lock($1::integer)";
    while !session.query(lock, &[&INDEX_LOCK]).await?[0].get::<_, bool>(0) {
        sleep(Duration::from_secs(1)).await;
    }
    let is_built =
        "select from pg_index where indexrelid = to_regclass('blobs_shape') and indisvalid";
    if session.query(is_built, &[]).await?.is_empty() {
        for script in [
            "drop index concurrently if exists blobs_shape",
            SHAPE,
            &format!("create index concurrently {SHAPE_INDEX}"),
        ] {
            session.connection().run_script(script).await?;
        }
    }
    Ok(())
}

pub async fn migrate(catalog: &Postgres) -> Result<()> {
    build_index(catalog).await?;
    let mut session = begin(catalog).await?;
    // All gateways wait from here on, so this must not wait for a dump.
    session.query("set local lock_timeout = '2s'", &[]).await?;
    let from = version(&mut session).await?;
    apply(&mut session, from).await?;
    session.commit().await
}
