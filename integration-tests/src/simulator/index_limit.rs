//! An `index_limit` that the clients reach, and what the store owes at it.

use anyhow::{Result, ensure};
use bytes::Bytes;
use chunkserver::{Error, ErrorKind, Status};

use super::client::Clients;
use super::config::AMPLE_INDEX_BYTES;
use super::world::World;

/// About what a chunk takes in the index, besides its key.
const RECORD_BYTES: usize = 100;

/// The limit for the next life. It may be lower than the index that the last life left.
pub(super) fn draw_index_limit(world: &World) -> u64 {
    if !world.config.limits_index {
        return AMPLE_INDEX_BYTES;
    }
    let keys = world.keys.borrow();
    let records = keys.iter().map(|history| history.key.len() + RECORD_BYTES);
    let all = records.sum::<usize>().max(20 * RECORD_BYTES) as u64;
    let last = world.index_bytes.get();
    let limits = [all / 2, all, 1 + last * 3 / 4, AMPLE_INDEX_BYTES];
    let limit = world.dice.pick(&limits);
    world.log(format_args!("the index may take {limit} bytes"));
    limit
}

pub(super) fn blames_index(error: &Error) -> bool {
    error.kind() == ErrorKind::PoolFull && error.to_string().contains("index_limit")
}

/// With no other write pending, a new chunk is refused for the index exactly if that is full.
pub(super) async fn check_index_limit(clients: &Clients<'_>) -> Result<()> {
    let world = clients.world;
    let absent = (0..world.key_count()).find(|&key| world.history(key).is_surely_absent());
    let Some(key) = absent.filter(|_| world.config.limits_index) else {
        return Ok(());
    };
    let is_full = |status: &Status| status.index_bytes >= status.index_bytes_max;
    let before = world.status(clients.store).await?;
    if before.index_bytes > before.index_bytes_max {
        world.count("opened_above_index_limit");
    }
    let refusals = world.index_refusals.get();
    if clients.put_durably(key, Bytes::new()).await? {
        ensure!(!is_full(&before), "a full index took a chunk: {before:?}");
    } else if world.index_refusals.get() > refusals {
        let after = world.status(clients.store).await?;
        ensure!(
            is_full(&before) || is_full(&after),
            "an index with room refused a chunk: {after:?}"
        );
    }
    Ok(())
}
