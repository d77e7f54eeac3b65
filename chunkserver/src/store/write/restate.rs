//! Logging chunks that only a checkpoint records, so that a search of the stripes finds them too.

use std::sync::Arc;

use super::conditions::check_journal;
use super::waiting::{retry, wait};
use crate::store::chunk::{Change, Entry};
use crate::store::engine::{Blocked, Engine, WriteRun};
use crate::store::pages::pin_key;
use crate::store::shared::Shared;
use crate::{Error, ErrorKind, Result};

/// Commits each chunk again as it is. Call it before clients or the cleaner run.
/// A failure is only logged, because the checkpoint has the chunks.
pub async fn restate(shared: &Arc<Shared>, keys: impl Iterator<Item = Result<String>>) {
    if let Err(error) = try_restate(shared, keys).await {
        tracing::warn!(%error, "some repaired records are only in the checkpoint");
    }
}

async fn try_restate(
    shared: &Arc<Shared>,
    keys: impl Iterator<Item = Result<String>>,
) -> Result<()> {
    for key in keys {
        let key = key?;
        let _pin = pin_key(shared, &key).await?;
        retry(shared, |_| shared.quiet_step(|engine| commit(engine, &key))).await?;
        tokio::task::consume_budget().await;
    }
    wait(shared.step(Engine::all_durable)).await
}

fn commit(engine: &mut Engine, key: &str) -> Result<(), Blocked> {
    check_journal(engine)?;
    engine.check_table_room(true)?;
    let Some(mut chunk) = engine.index().get(key).filter(|chunk| !chunk.lost) else {
        return Ok(());
    };
    chunk.grown_from = None;
    chunk.noted_in = None;
    (chunk.extents.iter_mut()).for_each(|extent| extent.noted_in = None);
    // Nothing would make room for a write that waits, and the cleaner needs its reserve.
    let no_room = || Error::new(ErrorKind::PoolFull, "the pool has no free segment").into();
    if !engine.space().has_room_for_clients() {
        return Err(no_room());
    }
    let entries = vec![Entry::new(Change::Commit(chunk))];
    match engine.commit(&mut WriteRun::for_deletes(), entries, false, 0) {
        Err(Blocked::Space) => Err(no_room()),
        outcome => outcome.map(drop),
    }
}
