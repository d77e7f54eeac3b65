//! Deleting a chunk or a prefix, also in a pool that has no room left.

use std::sync::Arc;

use super::conditions::{check_journal, check_latest, check_not_barred};
use super::waiting::{retry, wait, wait_for_checkpoint};
use crate::meta::{KeyRange, Record};
use crate::store::chunk::{Change, Chunk, Entry, entry_allowance_bytes};
use crate::store::engine::{Blocked, ClusterKeys, Durable, Engine, WriteRun};
use crate::store::errors::no_such_key;
use crate::store::journal::View;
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
    let choose = |engine: &mut Engine| check_latest(engine, key, check).map(|_| vec![key.into()]);
    let work = async { wait(remove(shared, choose).await?.durable).await };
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
            let removed = remove(shared, |engine| next_keys(engine, &rest, cluster_keys)).await?;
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
            deletion.remaining = shared.look(|engine| engine.count_unguarded(rest, cluster_keys));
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
) -> Result<Vec<String>, Blocked> {
    check_journal(engine)?;
    let mut room = engine.capacity().transaction_bytes_max() / engine.config().k;
    let range = engine.skip_guarded(range.clone(), cluster_keys);
    let chunks = engine
        .chunks_in_range(&range, View::Writers)
        .take_while(|(key, _)| engine.guarded_prefix(key, cluster_keys).is_none())
        .take(TRANSACTION_KEYS_MAX);
    let keys = chunks.map_while(|(key, _)| {
        let has_room = room > 0;
        room = room.saturating_sub(2 * key.len() + entry_allowance_bytes(0));
        has_room.then(|| key.to_owned())
    });
    Ok(keys.collect())
}

struct Removed {
    count: u64,
    last_key: Option<String>,
    durable: Durable,
}

/// Deletes the keys that `choose` gives, in one transaction.
async fn remove(
    shared: &Arc<Shared>,
    choose: impl Fn(&mut Engine) -> Result<Vec<String>, Blocked>,
) -> Result<Removed> {
    let attempt = |has_log: bool| {
        shared.quiet_step(|engine| {
            let keys = choose(engine)?;
            let count = keys.len() as u64;
            let last_key = keys.last().cloned();
            let mut entries: Vec<_> = keys
                .into_iter()
                .map(Change::Delete)
                .map(Entry::new)
                .collect();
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
    match retry(shared, || attempt(true)).await {
        Err(error) if error.kind() == ErrorKind::PoolFull => {}
        removed => return removed,
    }
    // A full pool that loses drives can lose the cleaner's reserve with them, and have no zones
    // for the entries. Checkpoints have their own, so one of them records the deletes.
    let removed = retry(shared, || attempt(false)).await?;
    wait_for_checkpoint(shared).await.map(|()| removed)
}
