//! Checking a write's condition against the newest state of its key.

use crate::Result;
use crate::store::chunk::Chunk;
use crate::store::engine::{Blocked, Engine};

/// New entries wait once those that are not durable take one part in this many of the budget.
const PENDING_BUDGET_PARTS: u64 = 64;
/// They also wait at one part in this many of a table, unless that is less than this.
const PENDING_TABLE_PARTS: u64 = 4;
const PENDING_BYTES_MIN: u64 = 64 << 10;

/// Checks that entries can be made now.
pub fn check_journal(engine: &mut Engine) -> Result<(), Blocked> {
    engine.check_can_commit()?;
    let config = engine.config();
    // They will all join the index's table, whether or not that has room.
    let for_table = (config.index.table_bytes / PENDING_TABLE_PARTS).max(PENDING_BYTES_MIN);
    if engine.journal().entry_bytes() >= for_table.min(config.memory_budget / PENDING_BUDGET_PARTS)
    {
        return Err(Blocked::Entry(engine.durable(engine.journal().middle())));
    }
    Ok(())
}

/// For a call that finds nothing to change. What it has found may be a change without an entry,
/// which is not durable until the bar on commits is lifted.
pub fn check_not_barred(engine: &Engine) -> Result<(), Blocked> {
    match engine.journal().is_barred() {
        true => Err(Blocked::Soon),
        false => Ok(()),
    }
}

/// Checks that an entry for `key` can be made now, and returns the chunk that it would follow,
/// and what `check` makes of that chunk. A refusal is never based on an entry that may yet be voided.
pub fn check_latest<T>(
    engine: &mut Engine,
    key: &str,
    check: impl Fn(Option<&Chunk>) -> Result<T>,
) -> Result<(Option<Chunk>, T), Blocked> {
    check_journal(engine)?;
    let latest = engine.latest(key);
    match (check(latest.chunk.as_ref()), latest.unseen) {
        (Ok(made), _) => Ok((latest.chunk, made)),
        (Err(_), Some(number)) => Err(Blocked::Entry(engine.durable(number))),
        (Err(error), None) => Err(error.into()),
    }
}
