//! Committing an upload or a batch: planning, reading the CRCs that the plan lacks, and planning again.

use futures::{StreamExt, TryStreamExt, stream};

use super::extents::Prefixes;
use super::intent;
use super::names::BlobId;
use super::plan::Draft;
use super::shared::Shared;
use super::transaction::{Scope, Transaction};
use super::writer::NewBlob;
use crate::api::{Namespace, Priority};
use crate::{Batch, ChunkInfo, Error, ErrorKind, Result};

/// An edit gives up after it has read CRCs this often, because its sources keep being replaced.
const READINGS_MAX: usize = 100;
const BLOBS_AT_ONCE: usize = 16;

/// Commits a batch, and with it any upload. Returns the upload's chunk, and then the composes'.
pub async fn commit(
    shared: &Shared,
    namespace: Namespace,
    draft: Option<&Draft<'_>>,
    blob: Option<&NewBlob>,
    batch: &Batch,
) -> Result<Vec<ChunkInfo>> {
    let (scope, mut prefixes) = (Scope::of(namespace, draft, batch), Prefixes::default());
    for _ in 0..READINGS_MAX {
        let mut transaction = Transaction::begin(shared, &scope).await?;
        let changes = match transaction.before.plan(draft, batch, &mut prefixes) {
            Ok(changes) if !changes.is_empty() => changes,
            outcome => return transaction.refuse().await.and(outcome).map(|_| Vec::new()),
        };
        if batch.priority != Priority::Freeing
            && let Err(full) = transaction.has_room(&changes).await?
        {
            return transaction.refuse().await.and(Err(full));
        }
        if !prefixes.wanted.is_empty() {
            transaction.session.roll_back().await?;
            drop(transaction);
            read_prefixes(shared, &mut prefixes).await?;
            continue;
        }
        if let Some(blob) = blob {
            transaction.add_blob(blob).await?;
        }
        let chunks = transaction.store(&changes, false).await?;
        return match (transaction.session.commit().await, blob) {
            (Err(error), Some(blob)) if !has_committed(shared, blob).await.unwrap_or(false) => {
                Err(error)
            }
            (Err(error), None) => Err(error),
            _ => Ok(chunks),
        };
    }
    Err(Error::new(
        ErrorKind::Aborted,
        "the chunks to edit keep being replaced; try again",
    ))
}

/// Settles a commit whose outcome is unknown. Once its intents have ended, it cannot happen any more.
async fn has_committed(shared: &Shared, blob: &NewBlob) -> Result<bool> {
    intent::cancel(shared, &blob.written.intents).await?;
    Ok(!shared
        .catalog
        .read("select from blobs where id = $1", &[&blob.layout.blob])
        .await?
        .is_empty())
}

/// Reads the CRCs that a plan has lacked. Each costs one cell.
async fn read_prefixes(shared: &Shared, prefixes: &mut Prefixes) -> Result<()> {
    let wanted = Vec::from_iter(std::mem::take(&mut prefixes.wanted));
    let reads = Vec::from_iter(
        wanted
            .chunk_by(|a, b| a.0 == b.0)
            .map(|offsets| read_prefixes_of_blob(shared, offsets)),
    );
    let found: Vec<_> = stream::iter(reads)
        .buffered(BLOBS_AT_ONCE)
        .try_concat()
        .await?;
    prefixes.known.extend(wanted.iter().copied().zip(found));
    Ok(())
}

async fn read_prefixes_of_blob(shared: &Shared, offsets: &[(BlobId, u64)]) -> Result<Vec<u32>> {
    let blob = shared.blob(offsets[0].0).await?;
    let _memory = shared
        .memory_for(blob.layout.length.min(blob.layout.stripe_bytes()))
        .await;
    let (mut reader, mut crcs) = (shared.reader(&blob)?, Vec::new());
    let last_bytes = Vec::from_iter(
        offsets
            .iter()
            .map(|(_, offset)| blob.layout.place(offset - 1)),
    );
    for places in last_bytes.chunk_by(|a, b| (a.stripe, a.shard) == (b.stripe, b.shard)) {
        let cells = reader
            .cells(places[0].stripe..places[0].stripe + 1, &[places[0].shard])
            .await?;
        crcs.extend(
            places
                .iter()
                .map(|place| cells[0].crc_before(place.in_cell + 1)),
        );
    }
    Ok(crcs)
}
