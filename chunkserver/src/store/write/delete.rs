//! Deleting a chunk, also in a pool that has no room left.

use std::sync::Arc;

use super::conditions::{check_condition, check_latest};
use super::waiting::{retry, wait};
use crate::store::chunk::{Change, Chunk, Entry};
use crate::store::engine::{Blocked, Engine, Run};
use crate::store::errors::no_such_key;
use crate::store::shared::Shared;
use crate::{Condition, DeleteOptions, Error, ErrorKind, Result, limits};

pub async fn delete(shared: &Arc<Shared>, key: &str, options: DeleteOptions) -> Result<()> {
    limits::check_key(key)?;
    shared.while_open(remove(shared, key, options)).await
}

async fn remove(shared: &Arc<Shared>, key: &str, options: DeleteOptions) -> Result<()> {
    let condition = options
        .if_version
        .map_or(Condition::Always, Condition::IfVersion);
    let check = |chunk: Option<&Chunk>| {
        check_condition(key, Some(chunk.ok_or_else(|| no_such_key(key))?), condition)
    };
    let with_entry = |engine: &mut Engine| {
        check_latest(engine, key, check)?;
        let entries = vec![Entry::new(Change::Delete(key.into()))];
        let number = engine.commit(&mut Run::for_deletes(), entries, false, 0)?;
        Ok(engine.durable(number))
    };
    match retry(shared, || shared.quiet_step(with_entry)).await {
        Err(error) if error.kind() == ErrorKind::PoolFull => {}
        durable => return wait(durable?).await,
    }

    // A full pool that loses drives can lose the cleaner's reserve with them, and have no zones
    // for the entry. Checkpoints have their own, so one of them records the delete.
    let without_entry = |engine: &mut Engine| {
        check_latest(engine, key, check)?;
        if !engine.journal().is_empty() {
            return Err(Blocked::Entry(engine.all_durable()));
        }
        engine.delete_without_entry(key);
        Ok(())
    };
    retry(shared, || shared.quiet_step(without_entry)).await?;
    let saved = shared.checkpoint().await;
    saved.map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string()))
}
