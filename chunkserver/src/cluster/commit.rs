//! Committing a write: planning it, reading the CRCs that its cuts need, and planning it again.

use futures::{StreamExt, TryStreamExt, stream};

use super::blobs::{NewBlob, Reader};
use super::catalog::{Begun, ChunkChanges, StoredChunk, Transaction};
use super::format::extents::{Extent, Extents, PrefixCrcs};
use super::format::names::BlobId;
use super::shared::Shared;
use crate::api::{Priority, ruled_out};
use crate::meta::{self, Access, Content, Piece, Scope, Write};
use crate::{ChunkInfo, Condition, Error, ErrorKind, Result};

/// An edit gives up after it has read CRCs this often, because its sources keep being replaced.
const READINGS_MAX: usize = 100;
const BLOBS_AT_ONCE: usize = 16;
/// A write that would leave more extents waits for the chunk to be rewritten.
const EXTENTS_MAX: usize = 100_000;

/// `blob` has the upload's bytes, if it has any. Returns the upload's chunk, and then the composes'.
pub async fn commit(
    shared: &Shared,
    write: Write<'_>,
    blob: Option<&NewBlob>,
) -> Result<Vec<ChunkInfo>> {
    wait_for_log(shared).await?;
    let scope = write.scope();
    let mut crcs = PrefixCrcs::default();
    let mut has_recounted = false;
    for _ in 0..READINGS_MAX {
        let begun = shared.catalog.begin(&scope).await?;
        match plan(shared, &begun, write, blob, &mut crcs) {
            Ok(changes) if changes.is_empty() => {
                return begun.transaction.refuse().await.map(|()| Vec::new());
            }
            Ok(changes) if crcs.wanted.is_empty() => {
                return store(shared, begun, &changes, blob).await;
            }
            Ok(_) => begun.transaction.abandon().await?,
            // Another gateway may just have made room.
            Err(error) if error.kind() == ErrorKind::PoolFull && !has_recounted => {
                begun.transaction.abandon().await?;
                shared.live_bytes_now().await?;
                has_recounted = true;
            }
            Err(error) => return begun.transaction.refuse().await.and(Err(error)),
        }
        read_crcs(shared, &mut crcs).await?;
    }
    let message = "the chunks to edit keep being replaced; try again";
    Err(Error::new(ErrorKind::Aborted, message))
}

/// Deletes those of the keys that exist, if all of those meet the condition. Returns how many.
pub async fn delete(shared: &Shared, keys: &[String], condition: Condition) -> Result<usize> {
    wait_for_log(shared).await?;
    let mut scope = Scope::default();
    keys.iter()
        .for_each(|key| scope.add_key(key, Access::Change));
    let begun = shared.catalog.begin(&scope).await?;
    let mut changes = ChunkChanges::default();
    let mut chunks = begun.snapshot.chunks.iter();
    let checked = chunks.try_for_each(|(key, old)| {
        changes.delete(old);
        condition.check(key, Some(old.info.version))
    });
    if checked.is_err() || changes.is_empty() {
        return begun.transaction.refuse().await.and(checked).map(|()| 0);
    }
    store(shared, begun, &changes, None).await?;
    Ok(changes.deleted.len())
}

async fn wait_for_log(shared: &Shared) -> Result<()> {
    shared.check_writable()?;
    shared.log.wait(&shared.gate).await.map(drop)
}

async fn store(
    shared: &Shared,
    begun: Begun<'_>,
    changes: &ChunkChanges,
    blob: Option<&NewBlob>,
) -> Result<Vec<ChunkInfo>> {
    let chunks = commit_changes(shared, begun.transaction, changes).await?;
    if let Some(blob) = blob {
        blob.written.note_committed();
    }
    shared.log.add_live_bytes(changes.growth());
    // A commit that took long must not be acknowledged while older ones have yet to reach the nodes.
    shared
        .log
        .wait_after_commit(&shared.gate, begun.basis)
        .await?;
    Ok(chunks)
}

async fn commit_changes(
    shared: &Shared,
    mut transaction: Box<dyn Transaction + '_>,
    changes: &ChunkChanges,
) -> Result<Vec<ChunkInfo>> {
    let chunks = transaction.store(changes).await?;
    let Err(error) = transaction.commit().await else {
        return Ok(chunks);
    };
    // The commit may have happened. If it has a blob, that blob shows whether it did.
    let Some(blob) = &changes.blob else {
        return Err(error);
    };
    match shared
        .catalog
        .settle_commit(blob.layout.blob, &blob.written.intents)
        .await
    {
        Ok(true) => Ok(chunks),
        _ => Err(error),
    }
}

fn plan(
    shared: &Shared,
    begun: &Begun<'_>,
    write: Write<'_>,
    blob: Option<&NewBlob>,
    crcs: &mut PrefixCrcs,
) -> Result<ChunkChanges> {
    if write.batch.basis.is_some_and(|basis| basis != begun.basis) {
        return Err(ruled_out(
            "the catalog has restarted or failed over since the write was prepared".into(),
        ));
    }
    let mut changes = ChunkChanges {
        blob: blob.map(|blob| blob.added(shared)),
        ..ChunkChanges::default()
    };
    let mut gathered = 0;
    for meta::Change {
        key,
        operation,
        old,
        new,
    } in begun.snapshot.plan(write)?
    {
        let Some(new) = new else {
            changes.delete(old.expect("only a chunk that exists is deleted"));
            continue;
        };
        let extents = match new.content {
            Content::Uploaded { base, range } => overwritten(key, base, range.start, blob, crcs),
            Content::Joined(pieces) => joined(pieces, &mut gathered, crcs),
        };
        let extents = extents.map_err(|error| error.in_operation(operation))?;
        changes.store(key, old, new.attributes, extents);
    }
    if write.batch.priority != Priority::Freeing {
        check_room(shared, changes.growth())?;
    }
    Ok(changes)
}

/// The extents of `base`, with those of `blob` over them from `start` on.
fn overwritten(
    key: &str,
    base: Option<&StoredChunk>,
    start: u64,
    blob: Option<&NewBlob>,
    crcs: &mut PrefixCrcs,
) -> Result<Extents> {
    let none = Extents::default();
    let base = base.map_or(&none, |base| &base.extents);
    let extents = base.overwritten(start, blob.map_or(Extent::zeros(0), NewBlob::extent), crcs);
    if extents.as_slice().len() > EXTENTS_MAX {
        let message = format!(
            "{key:?} lies in {EXTENTS_MAX} extents, the limit; try again once it has been rewritten, or put it whole"
        );
        return Err(Error::new(ErrorKind::Aborted, message));
    }
    Ok(extents)
}

/// `gathered` counts the extents of all composes of a batch.
fn joined(
    pieces: Vec<Piece<'_, StoredChunk>>,
    gathered: &mut usize,
    crcs: &mut PrefixCrcs,
) -> Result<Extents> {
    let mut extents = Extents::default();
    for piece in pieces {
        match piece {
            Piece::Zeros(length) => extents.push(Extent::zeros(length)),
            Piece::Range(source, range) => extents.push_range(&source.extents, range, crcs),
        }
        meta::check_gathered_extents(*gathered + extents.as_slice().len())?;
    }
    *gathered += extents.as_slice().len();
    Ok(extents)
}

/// Copies and zeros count in full, because a rewrite may give a copy bytes of its own.
fn check_room(shared: &Shared, growth: i64) -> Result<()> {
    let capacity = shared.view().capacity_bytes();
    let left = capacity.saturating_sub(shared.log.live_bytes());
    if growth <= left as i64 {
        return Ok(());
    }
    let message = format!(
        "the pool is full: the write needs {growth} bytes, and {left} of {capacity} are left; \
         delete chunks, or add a node"
    );
    Err(Error::new(ErrorKind::PoolFull, message))
}

/// Reads the CRCs that a plan has lacked. Each costs one cell.
async fn read_crcs(shared: &Shared, crcs: &mut PrefixCrcs) -> Result<()> {
    let wanted = Vec::from_iter(std::mem::take(&mut crcs.wanted));
    let by_blob = wanted.chunk_by(|a, b| a.0 == b.0);
    let reads = Vec::from_iter(by_blob.map(|offsets| read_crcs_of_blob(shared, offsets)));
    let found: Vec<_> = stream::iter(reads)
        .buffered(BLOBS_AT_ONCE)
        .try_concat()
        .await?;
    crcs.known.extend(wanted.iter().copied().zip(found));
    Ok(())
}

async fn read_crcs_of_blob(shared: &Shared, offsets: &[(BlobId, u64)]) -> Result<Vec<u32>> {
    let blob = shared.blob(offsets[0].0).await?;
    let layout = blob.layout;
    let _memory = shared
        .memory_for(layout.length.min(layout.stripe_bytes()))
        .await;
    let mut reader = Reader::of(shared, &blob)?;
    let mut crcs = Vec::new();
    let last_bytes = Vec::from_iter(offsets.iter().map(|(_, offset)| layout.place(offset - 1)));
    for places in last_bytes.chunk_by(|a, b| (a.stripe, a.shard) == (b.stripe, b.shard)) {
        let stripe = places[0].stripe;
        let cells = reader.cells(stripe..stripe + 1, &[places[0].shard]).await?;
        crcs.extend(
            places
                .iter()
                .map(|place| cells[0].crc_before(place.in_cell + 1)),
        );
    }
    Ok(crcs)
}
