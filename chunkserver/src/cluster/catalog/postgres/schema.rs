//! Making the catalog's tables, and bringing them up to date.

use super::session::{Postgres, Session};
use crate::api::ruled_out;
use crate::cluster::catalog::{Identity, catalog_unavailable};
use crate::{Error, ErrorKind, Result};

/// Each makes the next version from the one before.
const MIGRATIONS: [&str; 2] = [include_str!("1.sql"), include_str!("2.sql")];
const VERSION: i32 = MIGRATIONS.len() as i32;

/// The advisory lock that a change of the schema takes. Each change of chunks shares it.
pub const SCHEMA_LOCK: i32 = -1;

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
    let mut session = catalog.transaction().await?;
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

async fn apply(mut session: Session<'_>, from: usize) -> Result<()> {
    for migration in &MIGRATIONS[from..] {
        session.connection().run_script(migration).await?;
    }
    session
        .query("update cluster set schema_version = $1", &[&VERSION])
        .await?;
    session.commit().await
}

pub async fn create(catalog: &Postgres, identity: Identity) -> Result<()> {
    let mut session = begin(catalog).await?;
    let exists = session
        .query("select to_regclass('cluster') is not null", &[])
        .await?;
    if exists[0].get(0) {
        return Err(ruled_out("the database holds a catalog already".into()));
    }
    session.connection().run_script(MIGRATIONS[0]).await?;
    let sql = "
        insert into cluster (schema_version, id, data_shards, parity_shards, home) values (1, $1, $2, $3, catalog_home())";
    let data_shards = identity.data_shards as i32;
    let parity_shards = identity.parity_shards as i32;
    session
        .query(sql, &[&identity.id, &data_shards, &parity_shards])
        .await?;
    apply(session, 1).await
}

async fn version(session: &mut Session<'_>) -> Result<usize> {
    let rows = session
        .query("select schema_version from cluster", &[])
        .await?;
    let version = rows.first().map(|row| row.get(0));
    check(version).map(|()| version.unwrap_or(VERSION) as usize)
}

pub async fn migrate(catalog: &Postgres) -> Result<()> {
    // The lock would hold up every write, so it is taken only if there is something to do.
    if version(&mut catalog.session().await?).await? == MIGRATIONS.len() {
        return Ok(());
    }
    let mut session = begin(catalog).await?;
    let from = version(&mut session).await?;
    apply(session, from).await
}
