//! Making the catalog's tables, and bringing them up to date.

use super::{Catalog, Session};
use crate::api::ruled_out;
use crate::{Error, ErrorKind, Result};

/// Each makes the next version from the one before.
const MIGRATIONS: [&str; 2] = [include_str!("1.sql"), include_str!("2.sql")];
const VERSION: i32 = MIGRATIONS.len() as i32;

pub fn check(version: i32) -> Result<()> {
    if version <= VERSION {
        return Ok(());
    }
    let message = format!(
        "the catalog has schema version {version}, and this release knows only {VERSION}; upgrade chunkserver"
    );
    Err(Error::new(ErrorKind::NewerFormat, message))
}

/// A transaction that no other change of the schema overlaps.
async fn begin(catalog: &Catalog) -> Result<Session<'_>> {
    let mut session = catalog.begin().await?;
    session
        .query("select pg_advisory_xact_lock(-1)::text", &[])
        .await?;
    session
        .query("set local statement_timeout = 0", &[])
        .await?;
    Ok(session)
}

async fn apply(mut session: Session<'_>, from: i32) -> Result<()> {
    for migration in &MIGRATIONS[from as usize..] {
        session.connection().run_script(migration).await?;
    }
    session
        .query("update cluster set schema_version = $1", &[&VERSION])
        .await?;
    session.commit().await
}

pub async fn create(catalog: &Catalog, data_shards: i32, parity_shards: i32) -> Result<()> {
    let mut session = begin(catalog).await?;
    if session
        .query("select to_regclass('cluster') is not null", &[])
        .await?[0]
        .get(0)
    {
        return Err(ruled_out("the database holds a catalog already".into()));
    }
    session.connection().run_script(MIGRATIONS[0]).await?;
    let sql = "insert into cluster (schema_version, id, data_shards, parity_shards, home) values (1, \
        $1, $2, $3, catalog_home())";
    session
        .query(sql, &[&rand::random::<i64>(), &data_shards, &parity_shards])
        .await?;
    apply(session, 1).await
}

/// Refuses a newer schema, and changes nothing in it.
pub async fn migrate(catalog: &Catalog) -> Result<()> {
    let mut session = begin(catalog).await?;
    let rows = session
        .query("select schema_version from cluster", &[])
        .await?;
    let version = rows
        .first()
        .ok_or_else(|| super::unavailable("its table `cluster` is empty; is it being restored?"))?
        .get(0);
    check(version)?;
    match version {
        VERSION => session.roll_back().await,
        _ => apply(session, version).await,
    }
}
