//! Copying bytes to a new blob: those of a scattered chunk, and those in a blob that is mostly
//! dead, or whose layout is not the cluster's. The chunk keeps its version.

use std::sync::Arc;

use futures::FutureExt;

use super::jobs::Job;
use crate::cluster::blobs::{NewBlob, Reader, Writer};
use crate::cluster::catalog::{ChunkChanges, Leased, StoredChunk};
use crate::cluster::format::extents::{Extent, Extents};
use crate::cluster::format::layout::{Footer, Span};
use crate::cluster::format::names::BlobId;
use crate::cluster::shared::Shared;
use crate::meta::{Access, Scope};
use crate::private::Purpose;
use crate::{Error, ErrorKind, Lifetime, Result};

/// Only extents that are shorter than this are copied to make a list shorter.
const SHORT_BYTES: u64 = 1 << 20;
const EXTENTS_AT_ONCE: usize = 2048;

pub async fn claim(shared: Arc<Shared>) -> Result<Option<Job>> {
    let view = shared.view();
    // A narrow copy would have to be rewritten in turn.
    if view.width_now().ok() != Some(view.data_shards) {
        return Ok(None);
    }
    let claimed = shared.catalog.claim_rewrite().await?;
    Ok(claimed.map(|(key, blob)| run(shared, key, blob).boxed()))
}

/// Rewrites some of one chunk.
async fn run(shared: Arc<Shared>, key: String, blob: Option<BlobId>) -> Result<()> {
    let catalog = &shared.catalog;
    let Some(stored) = catalog
        .look_up(&[&key], Purpose::Download)
        .await?
        .chunks
        .pop()
    else {
        return Ok(());
    };
    let chosen = choose(&stored.extents, blob);
    if let Some(copy) = copy(&shared, &stored, &chosen).await? {
        swap(&shared, &key, &chosen, &copy).await?;
    } else if blob.is_none() {
        catalog.cancel_rewrite(&key, stored.info.version).await?;
    }
    if let Some(blob) = blob {
        catalog.resume_rewrite(blob).await?;
    }
    Ok(())
}

/// The extents in `blob`, or else the short ones that have a short neighbour, each with its place
/// in the chunk.
fn choose(extents: &Extents, blob: Option<BlobId>) -> Vec<(u64, Extent)> {
    let all = extents.as_slice();
    let mut end = 0;
    let is_short = |index: usize| {
        all.get(index)
            .is_some_and(|extent| extent.length < SHORT_BYTES)
    };
    let chosen = all.iter().enumerate().filter_map(|(index, &extent)| {
        end += extent.length;
        let is_chosen = match blob {
            Some(_) => extent.blob == blob,
            None => is_short(index) && (is_short(index + 1) || is_short(index.wrapping_sub(1))),
        };
        is_chosen.then_some((end - extent.length, extent))
    });
    chosen.take(EXTENTS_AT_ONCE).collect()
}

async fn copy(
    shared: &Shared,
    stored: &StoredChunk,
    chosen: &[(u64, Extent)],
) -> Result<Option<NewBlob>> {
    let _lease = shared
        .leases
        .take(stored.extents.uses().into_keys().map(Leased::Blob));
    let mut writer = Writer::new(
        shared,
        chosen.iter().map(|(_, extent)| extent.length).sum(),
        Lifetime::default(),
    );
    let _memory = shared.memory_for(u64::MAX).await;
    for (_, extent) in chosen {
        let Some(blob) = extent.blob else {
            writer.write(&vec![0; extent.length as usize]).await?;
            continue;
        };
        let blob = shared.blob(blob).await?;
        let mut reader = Reader::of(shared, &blob)?;
        let mut left = extent.offset..extent.offset + extent.length;
        while !left.is_empty() {
            for piece in reader.read(left.clone()).await? {
                left.start += piece.len() as u64;
                shared.pace(piece.len()).await;
                writer.write(&piece).await?;
            }
        }
    }
    let spans = chosen
        .iter()
        .map(|&(at, extent)| Span {
            at,
            length: extent.length,
        })
        .collect();
    writer
        .finish(Footer {
            key: stored.info.key.clone(),
            attributes: stored.info.attributes.clone(),
            is_edit: true,
            spans,
            ..Footer::default()
        })
        .await
}

/// Points at the copy all extents that still lie within what was copied. The chunk may have been
/// edited meanwhile.
fn relocated(extents: &Extents, chosen: &[(u64, Extent)], copy: BlobId) -> Extents {
    let starts = Vec::from_iter(chosen.iter().scan(0, |end, (_, old)| {
        Some(std::mem::replace(end, *end + old.length))
    }));
    let mut end = 0;
    let relocate = |&extent: &Extent| {
        let at = end;
        end += extent.length;
        let index = chosen
            .partition_point(|&(start, _)| start <= at)
            .checked_sub(1)?;
        let (start, old) = chosen[index];
        let skipped = at - start;
        let is_same = old.blob == extent.blob
            && (old.blob.is_none() || old.offset + skipped == extent.offset);
        (is_same && skipped + extent.length <= old.length).then(|| Extent {
            blob: Some(copy),
            offset: starts[index] + skipped,
            ..extent
        })
    };
    let all = extents.as_slice();
    all.iter()
        .map(relocate)
        .zip(all)
        .map(|(moved, &extent)| moved.unwrap_or(extent))
        .collect()
}

async fn swap(shared: &Shared, key: &str, chosen: &[(u64, Extent)], copy: &NewBlob) -> Result<()> {
    if copy.crc32c != Extents::from_iter(chosen.iter().map(|&(_, extent)| extent)).crc32c() {
        return Err(Error::new(
            ErrorKind::DataLoss,
            format!("the bytes of {key:?} do not have the CRCs that the catalog gives"),
        ));
    }
    let mut scope = Scope::default();
    scope.add_key(key, Access::Change);
    let mut begun = shared.catalog.begin(&scope).await?;
    let Some(old) = begun.snapshot.chunks.get(key) else {
        return begun.transaction.abandon().await;
    };
    let mut changes = ChunkChanges {
        keeps_versions: true,
        blob: Some(copy.added(shared)),
        ..ChunkChanges::default()
    };
    let extents = relocated(&old.extents, chosen, copy.layout.blob);
    changes.store(key, Some(old), old.info.attributes.clone(), extents);
    begun.transaction.store(&changes).await?;
    begun.transaction.commit().await?;
    copy.written.note_committed();
    Ok(())
}
