//! Deleting a chunk or a prefix, also in a pool that has no room left.

use std::sync::Arc;

use super::conditions::{check_journal, check_latest, check_not_barred};
use super::waiting::{retry, wait, wait_for_checkpoint};
use crate::meta::{KeyRange, Record};
use crate::store::chunk::{Change, Chunk, Entry, entry_allowance_bytes};
use crate::store::engine::{Blocked, ClusterKeys, Durable, Engine, Found, WriteRun};
use crate::store::errors::no_such_key;
use crate::store::index::{Fetched, KeyPin};
use crate::store::journal::View;
use crate::store::pages::{estimate_keys, pin_key};
use crate::store::shared::Shared;
use crate::{Condition, DeleteOptions, Deletion, ErrorKind, Result};

/// One step of deleting a prefix makes this many transactions, which share a flush.
const STEP_TRANSACTIONS: usize = 32;
/// Each deletes this many keys at most, to hold the lock briefly.
const TRANSACTION_KEYS_MAX: usize = 512;

pub async fn delete(shared: &Arc<Shared>, key: &str, options: DeleteOptions) -> Result<()> {
    let condition = Condition::at(options.if_version);
    let check = |chunk: Option<&Chunk>| {
        let chunk = chunk.ok_or_else(|| no_such_key(key))?;
        condition.check(key, Some(chunk.version()))
    };
    let work = async {
        let pin = pin_key(shared, key).await?;
        let choose = |engine: &mut Engine, _: &Fetched| {
            check_latest(engine, key, check).map(|_| vec![(key.into(), pin.clone())])
        };
        wait(remove(shared, choose).await?.durable).await
    };
    shared.while_open(work).await
}

pub async fn delete_some(
    shared: &Arc<Shared>,
    range: KeyRange,
    cluster_keys: ClusterKeys,
    after: Option<&str>,
) -> Result<Deletion> {
    let work = async {
        let mut deletion = Deletion::default();
        let mut waits = Vec::new();
        deletion.next = after.map(Into::into);
        for _ in 0..STEP_TRANSACTIONS {
            let rest = range.clone().after(deletion.next.as_deref());
            let removed = remove(shared, |engine, fetched| {
                next_keys(engine, &rest, cluster_keys, fetched)
            })
            .await?;
            waits.push(removed.durable);
            deletion.deleted += removed.count;
            deletion.next = removed.last_key;
            if deletion.next.is_none() {
                break;
            }
            tokio::task::yield_now().await;
        }
        futures::future::try_join_all(waits.into_iter().map(wait)).await?;
        if let Some(last) = &deletion.next {
            let rest = range.after(Some(last));
            for range in shared.look(|engine| engine.unguarded_ranges(rest, cluster_keys)) {
                // The deletes are done, so a count that fails must not fail the call.
                deletion.remaining += estimate_keys(shared, &range).await.unwrap_or(0);
            }
        }
        Ok(deletion)
    };
    shared.while_open(work).await
}

/// As many keys as fit the narrowest stripe, up to the next that are guarded.
fn next_keys(
    engine: &mut Engine,
    range: &KeyRange,
    cluster_keys: ClusterKeys,
    fetched: &Fetched,
) -> Result<Vec<(String, KeyPin)>, Blocked> {
    check_journal(engine)?;
    let mut room = engine.capacity().transaction_bytes_max() / engine.config().k();
    let range = engine.skip_guarded(range.clone(), cluster_keys, fetched)?;
    let mut chosen = Vec::new();
    for found in (engine.chunks_in_range(&range, View::Writers, fetched)).take(TRANSACTION_KEYS_MAX)
    {
        let found = found?;
        let key = found.key().to_owned();
        if room == 0 || engine.guarded_prefix(&key, cluster_keys).is_some() {
            break;
        }
        room = room.saturating_sub(2 * key.len() + entry_allowance_bytes(0));
        chosen.push(match found {
            Found::Durable(chunk) => (key, Some(chunk)),
            Found::Pending(_) => (key, None),
        });
    }
    let pinned = chosen.into_iter().map(|(key, durable)| {
        let pin = match durable {
            Some(chunk) => engine.pin_listed(chunk),
            None => engine.pin(&key),
        };
        (key, pin)
    });
    Ok(pinned.collect())
}

struct Removed {
    count: u64,
    last_key: Option<String>,
    durable: Durable,
}

/// Deletes the keys that `choose` gives, in one transaction.
async fn remove(
    shared: &Arc<Shared>,
    choose: impl Fn(&mut Engine, &Fetched) -> Result<Vec<(String, KeyPin)>, Blocked>,
) -> Result<Removed> {
    let attempt = |has_log: bool, fetched: &Fetched| {
        shared.quiet_step(|engine| {
            let (keys, _pins): (Vec<_>, Vec<_>) = choose(engine, fetched)?.into_iter().unzip();
            let count = keys.len() as u64;
            let last_key = keys.last().cloned();
            let mut entries: Vec<_> = keys
                .into_iter()
                .map(Change::Delete)
                .map(Entry::new)
                .collect();
            engine.check_table_room(true)?;
            if count == 0 {
                check_not_barred(engine)?;
            } else if has_log {
                engine.commit(&mut WriteRun::for_deletes(), entries, false, 0)?;
            } else {
                engine.commit_without_log(&mut entries)?;
            }
            let durable = engine.all_durable();
            Ok(Removed {
                count,
                last_key,
                durable,
            })
        })
    };
    match retry(shared, |fetched| attempt(true, fetched)).await {
        Err(error) if error.kind() == ErrorKind::PoolFull => {}
        removed => return removed,
    }
    // A full pool that loses drives can lose the cleaner's reserve with them, and have no zones
    // for the entries. Checkpoints have their own, so one of them records the deletes.
    let removed = retry(shared, |fetched| attempt(false, fetched)).await?;
    wait_for_checkpoint(shared).await.map(|()| removed)
}
