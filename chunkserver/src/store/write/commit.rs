//! Waiting out what blocks a step, and the calls that are nothing but an entry or a wait.

use std::collections::VecDeque;
use std::sync::Arc;

use crate::format::{Change, Chunk, Entry};
use crate::store::shared::{Shared, closed};
use crate::store::state::{Blocked, Durable, Lane, Run, State};
use crate::store::upkeep::checkpoint;
use crate::{Condition, DeleteOptions, Error, ErrorKind, FlushToken, Result, limits};

/// New entries wait once those that are not durable take one part in this many of the budget.
const PENDING_BUDGET_PARTS: u64 = 64;

/// Tells the cleaner that a write waits for it.
struct WaitsForSpace<'a>(&'a Arc<Shared>, u64);

impl<'a> WaitsForSpace<'a> {
    fn new(shared: &'a Arc<Shared>) -> Self {
        shared.step(|state| {
            state.count("writer_paced");
            state.changed |= state.cleaner.waiting_writers == 0;
            state.cleaner.waiting_writers += 1;
            Self(shared, state.cleaner.surrenders)
        })
    }
}

impl Drop for WaitsForSpace<'_> {
    fn drop(&mut self) {
        self.0.step(|state| state.cleaner.waiting_writers -= 1);
    }
}

/// Repeats an attempt until nothing blocks it.
pub(in crate::store) async fn retry<T>(
    shared: &Arc<Shared>,
    mut attempt: impl FnMut() -> Result<T, Blocked>,
) -> Result<T> {
    let mut waiting: Option<WaitsForSpace<'_>> = None;
    let attempts = async {
        loop {
            let changed = shared.changed.notified();
            let blocked = match attempt() {
                Ok(done) => return Ok(done),
                Err(Blocked::Refused(error)) => return Err(error),
                Err(Blocked::Entry(durable)) => {
                    // The next attempt sees what became of it.
                    let _ = durable.await;
                    continue;
                }
                Err(blocked) => blocked,
            };
            if matches!(blocked, Blocked::Space) {
                let since = waiting.get_or_insert_with(|| WaitsForSpace::new(shared)).1;
                if shared.state().cleaner.surrenders > since {
                    let message = "the pool is full: cleaning can free no more space for this \
                                   write; delete chunks, or add a drive";
                    return Err(Error::new(ErrorKind::PoolFull, message));
                }
            }
            shared
                .state()
                .checkpoints
                .stuck
                .clone()
                .map_or(Ok(()), Err)?;
            changed.await;
        }
    };
    shared.while_open(attempts).await
}

pub(super) async fn wait(shared: &Shared, durable: Durable) -> Result<()> {
    shared
        .while_open(async { durable.await.unwrap_or_else(|_| Err(closed())) })
        .await
}

pub(in crate::store) fn check_condition(
    key: &str,
    chunk: Option<&Chunk>,
    condition: Condition,
) -> Result<()> {
    let message = match (condition, chunk) {
        (Condition::IfAbsent, Some(chunk)) => {
            format!("{key:?} exists already, at version {}", chunk.version)
        }
        (Condition::IfVersion(version), Some(chunk)) if chunk.version != version.0 => {
            format!("{key:?} is at version {}, not {version}", chunk.version)
        }
        (Condition::IfVersion(version), None) => {
            format!("{key:?} does not exist, so it is not at version {version}")
        }
        _ => return Ok(()),
    };
    Err(Error::new(ErrorKind::ConditionFailed, message))
}

/// Checks that an entry for `key` can be made now, and returns the chunk that it would follow.
/// A refusal is never based on an entry that may yet be voided.
pub(super) fn check_latest(
    state: &mut State,
    key: &str,
    check: impl Fn(Option<&Chunk>) -> Result<()>,
) -> Result<Option<Chunk>, Blocked> {
    state.check_can_commit()?;
    if state.log.entry_bytes >= state.shape.memory_budget / PENDING_BUDGET_PARTS {
        return Err(Blocked::Entry(state.durable(state.log.middle())));
    }
    let latest = state.latest(key);
    match (check(latest.chunk.as_ref()), latest.unseen) {
        (Ok(()), _) => Ok(latest.chunk),
        (Err(_), Some(number)) => Err(Blocked::Entry(state.durable(number))),
        (Err(error), None) => Err(error.into()),
    }
}

pub(in crate::store) async fn delete(
    shared: &Arc<Shared>,
    key: &str,
    options: DeleteOptions,
) -> Result<()> {
    limits::check_key(key)?;
    let condition = options
        .if_version
        .map_or(Condition::Always, Condition::IfVersion);
    let check = |chunk: Option<&Chunk>| {
        let chunk = chunk.ok_or_else(|| crate::store::no_such_key(key))?;
        check_condition(key, Some(chunk), condition)
    };
    let entry = Entry {
        change: Some(Change::Delete(key.into())),
        ..Entry::default()
    };
    let logged = retry(shared, || {
        shared.step(|state| {
            check_latest(state, key, check)?;
            let mut run = Run {
                writer: 0,
                lane: Lane::Deletes,
                pieces: &mut VecDeque::new(),
                extents: &mut Vec::new(),
                segment: &mut None,
            };
            let number = state.commit(&mut run, entry.clone(), false, 0)?;
            Ok(state.durable(number))
        })
    });
    match logged.await {
        Err(error) if error.kind() == ErrorKind::PoolFull => {}
        durable => return wait(shared, durable?).await,
    }

    // A full pool that loses drives can lose the cleaner's reserve with them, and have no zones
    // for the entry. Checkpoints have their own, so one of them records the delete.
    let applied = retry(shared, || {
        shared.step(|state| {
            check_latest(state, key, check)?;
            if !state.log.is_empty() {
                return Err(Blocked::Entry(state.durable(state.log.last)));
            }
            state.apply(&entry, 0);
            state.bar_commits();
            state.count("delete_without_entry");
            Ok(())
        })
    });
    applied.await?;
    let saved = checkpoint(shared).await;
    saved.map_err(|error| Error::new(ErrorKind::Unavailable, error.to_string()))
}

pub(in crate::store) async fn flush(shared: &Arc<Shared>, token: Option<FlushToken>) -> Result<()> {
    let lost = |what: &str| {
        Error::new(
            ErrorKind::BufferedWriteLost,
            format!("{what} was lost before it became durable; write it again"),
        )
    };
    let last = shared.state().log.last;
    let number = token.map_or(last, u64::from);
    if number > last {
        return Err(crate::store::shape::invalid(format!(
            "this pool has not given out the token {number}"
        )));
    }
    let is_lost = |state: &State| token.is_some() && state.log.lost_until(number).is_some();
    retry(shared, || {
        shared.step(|state| {
            let is_pending = !is_lost(state) && state.log.has_pending_up_to(number);
            if let Some(error) = state
                .checkpoints
                .stuck
                .clone()
                .filter(|_| is_pending && state.checkpoints.bars_commits())
            {
                Err(error.into())
            } else if is_pending {
                Err(Blocked::Entry(state.durable(number)))
            } else if !(is_lost(state) || (token.is_none() && state.log.has_lost_buffered)) {
                Ok(())
            } else if state.checkpoints.bars_commits() {
                // Until a checkpoint has recorded the loss, a crash could still undo it.
                Err(Blocked::Soon)
            } else if token.is_some() {
                Err(lost("the buffered write").into())
            } else {
                Err(
                    lost("a buffered write since the store opened (flush its token to tell which)")
                        .into(),
                )
            }
        })
    })
    .await
}
