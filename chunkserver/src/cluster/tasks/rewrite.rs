//! Copying bytes to a new blob: those of a scattered chunk, and those in a blob that is mostly
//! dead, or that was written narrow while hosts were away. The chunk keeps its version.

use std::sync::Arc;

use crate::cluster::catalog::chunks::{self, Stored};
use crate::cluster::extents::{Extent, Extents};
use crate::cluster::layout::{Footer, Run};
use crate::cluster::names::BlobId;
use crate::cluster::plan::Change;
use crate::cluster::shared::Shared;
use crate::cluster::transaction::{Scope, Transaction};
use crate::cluster::writer::{NewBlob, Writer};
use crate::{ErrorKind, Lifetime, Result};

/// Only extents that are shorter than this are copied to make a list shorter.
const SHORT_BYTES: u64 = 1 << 20;
const EXTENTS_AT_ONCE: usize = 2048;

const CLAIM_CHUNK: &str = "
    update chunks set rewrite_due = now() + make_interval(secs => $1) where key = (
        select key from chunks where rewrite_due <= now() order by rewrite_due limit 1 for update skip locked
    ) returning key";

const CLAIM_BLOB: &str = "
    update blobs set rewrite_due = now() + make_interval(secs => $1) where id = (
        select id from blobs where rewrite_due <= now() and dead_since is null
            order by rewrite_due limit 1 for update skip locked
    ) returning id, (select key from uses where blob = id limit 1)";

pub async fn step(shared: Arc<Shared>) -> Result<bool> {
    let (catalog, view, rest) = (&shared.catalog, shared.view(), shared.rest_seconds());
    // A narrow copy would have to be rewritten in turn.
    if view.width_now().ok() != Some(view.data_shards) {
        return Ok(false);
    }
    let (key, blob) = if let Some(row) = catalog.run(CLAIM_CHUNK, &[&rest]).await?.first() {
        (chunks::text(row.get(0)), None)
    } else if let Some(row) = catalog.run(CLAIM_BLOB, &[&rest]).await?.first() {
        (
            chunks::text(row.get::<_, Option<_>>(1).unwrap_or_default()),
            Some(row.get::<_, BlobId>(0)),
        )
    } else {
        return Ok(false);
    };
    let stored = match chunks::find(catalog, &key).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(true),
        stored => stored?,
    };
    let chosen = choose(&stored.extents, blob);
    if let Some(copy) = copy(&shared, &stored, &chosen).await? {
        swap(&shared, &key, &chosen, &copy).await?;
    } else if blob.is_none() {
        let sql = "update chunks set rewrite_due = null where key = $1 and version = $2";
        catalog
            .run(sql, &[&key.as_bytes(), &(stored.info.version.0 as i64)])
            .await?;
    }
    // Other chunks may use the blob too.
    if let Some(blob) = blob {
        catalog
            .run(
                "update blobs set rewrite_due = now() where id = $1",
                &[&blob],
            )
            .await?;
    }
    Ok(true)
}

/// The extents in `blob`, or else the short ones that have a short neighbour, each with its place
/// in the chunk.
fn choose(extents: &Extents, blob: Option<BlobId>) -> Vec<(u64, Extent)> {
    let (all, mut end) = (extents.as_slice(), 0);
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
    stored: &Stored,
    chosen: &[(u64, Extent)],
) -> Result<Option<NewBlob>> {
    let _lease = shared.leases.take(
        stored
            .extents
            .uses()
            .keys()
            .map(|blob| blob.as_bytes().into()),
    );
    let mut writer = Writer::new(
        shared,
        chosen.iter().map(|(_, extent)| extent.length).sum(),
        Lifetime::default(),
    );
    // One lease covers the reads too, because waiting for a second could take for ever.
    let _memory = shared.memory_for(u64::MAX).await;
    for (_, extent) in chosen {
        let Some(blob) = extent.blob else {
            writer.write(&vec![0; extent.length as usize]).await?;
            continue;
        };
        let blob = shared.blob(blob).await?;
        let (mut reader, mut left) = (
            shared.reader(&blob)?,
            extent.offset..extent.offset + extent.length,
        );
        while !left.is_empty() {
            for piece in reader.read(left.clone()).await? {
                left.start += piece.len() as u64;
                shared.pace(piece.len()).await;
                writer.write(&piece).await?;
            }
        }
    }
    let runs = chosen
        .iter()
        .map(|&(at, extent)| Run {
            at,
            length: extent.length,
        })
        .collect();
    let (key, attributes) = (stored.info.key.clone(), stored.info.attributes.clone());
    writer
        .finish(Footer {
            key,
            attributes,
            is_edit: true,
            runs,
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
        let (old, skipped) = (chosen[index].1, at - chosen[index].0);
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
        return Err(crate::Error::new(
            ErrorKind::DataLoss,
            format!("the bytes of {key:?} do not have the CRCs that the catalog gives"),
        ));
    }
    let mut transaction = Transaction::begin(shared, &Scope::changing([key])).await?;
    let Some(Stored { info, extents }) = transaction.before.chunks.get(key) else {
        return transaction.session.roll_back().await;
    };
    let content = Some((
        info.attributes.clone(),
        relocated(extents, chosen, copy.layout.blob),
    ));
    transaction.add_blob(copy).await?;
    transaction
        .store(
            &[Change {
                key: key.into(),
                content,
            }],
            true,
        )
        .await?;
    transaction.session.commit().await
}
