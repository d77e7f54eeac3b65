//! Deleting the parts of an object once nothing needs them.
//!
//! A batch is too small for 10,000 parts. So the batch that drops an object or an upload writes a
//! *garbage record*, and the parts are deleted after it, or after a restart. A download *holds*
//! the parts that it reads, which keeps them. A recovery can bring back an old garbage record, so
//! parts that a version lists are kept whatever such a record says.

use std::collections::BTreeSet;

use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::Backend;
use super::cursor::Cursor;
use super::names::{self, Kind, ObjectName};
use super::parts::PartDigests;
use super::record::{decode, holding};
use super::version::Stored;
use crate::api::Priority;
use crate::s3::error::Result;
use crate::{Batch, ChunkInfo, Compose, Condition, ErrorKind};

/// The background collects this many uploads of one key together.
const UPLOADS_AT_ONCE: usize = 256;

/// A request leaves the parts of a key with more versions than this to the background.
const VERSIONS_IN_REQUEST_MAX: usize = 256;

/// The key of a garbage record says all that there is to say.
#[derive(Serialize, Deserialize)]
struct Garbage {}

/// Fails if a newer release has written this garbage record. Older ones wrote no attribute.
pub fn check_known(record: &ChunkInfo) -> Result<()> {
    if !record.attributes.is_empty() {
        decode::<Garbage>(record)?;
    }
    Ok(())
}

/// Adds to a batch that the parts of the upload `id` are to be deleted.
pub fn mark(batch: Batch, name: &ObjectName, id: &str) -> Batch {
    let record = holding(Compose::new(), &Garbage {});
    batch.compose(name.with_id(Kind::Garbage, id), record)
}

/// Whether the parts of the upload `id` are garbage and not held. No copy can commit them then.
async fn claim(backend: &Backend, name: &ObjectName, id: &str) -> Result<bool> {
    let record = name.with_id(Kind::Garbage, id);
    let parts = name.parts(id);
    if backend.is_held(&parts).await? {
        return Ok(false);
    }
    // Until a copy commits, its parts are garbage and held. If it has lost its hold, a new version
    // of the record fails its commit. If it has committed, there is no record.
    let rewrite = Batch::new().compose(&record, Compose::new().source(&record));
    match backend.batch(rewrite.priority(Priority::Freeing)).await {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(false),
        outcome => drop(outcome?),
    }
    // The copy may have committed, and been deleted under a download.
    Ok(!backend.is_held(&parts).await?)
}

/// Those of the uploads `ids` whose parts a version of the object lists. `None` if the object has
/// more than `versions_max` older versions. A version of a newer release may list any, so it is an
/// error.
async fn listed<'a>(
    backend: &Backend,
    name: &ObjectName,
    ids: &BTreeSet<&'a str>,
    versions_max: usize,
) -> Result<Option<BTreeSet<&'a str>>> {
    let mut listed = BTreeSet::new();
    let mut note = |stored: Option<Stored>| -> Result<()> {
        stored.iter().try_for_each(Stored::check_known)?;
        let parts = stored.and_then(|stored| stored.value.parts);
        listed.extend(parts.and_then(|parts| ids.get(&*parts.id).copied()));
        Ok(())
    };
    note(Stored::read(backend, &name.current()).await?)?;
    let mut older = Cursor::all(backend, name.head());
    let mut count = 0;
    while let Some(chunk) = older.next_chunk().await? {
        if count > versions_max {
            return Ok(None);
        }
        count += 1;
        let is_head = names::split_id(&chunk.key).1.is_empty();
        if !is_head {
            note(Some(Stored::of(chunk)?))?;
        }
    }
    // An older version may have become the current one meanwhile.
    note(Stored::read(backend, &name.current()).await?)?;
    Ok(Some(listed))
}

async fn discard(backend: &Backend, name: &ObjectName, id: &str, is_listed: bool) -> Result<()> {
    if is_listed {
        let object = names::describe(&name.current());
        tracing::warn!(
            object,
            id,
            "an old garbage record names parts that are in use, so they stay"
        );
    } else {
        let mut parts = Cursor::all(backend, name.parts(id));
        while let Some(part) = parts.next_chunk().await? {
            decode::<PartDigests>(&part)?;
        }
        backend.delete_prefix(&name.parts(id)).await?;
    }
    let record = name.with_id(Kind::Garbage, id);
    backend
        .batch(Batch::new().delete(record, Condition::Always))
        .await?;
    Ok(())
}

/// Deletes the parts of one object's garbage uploads, unless they are held or listed. The uploads
/// go at once, and share their flushes.
async fn collect(
    backend: &Backend,
    name: &ObjectName,
    ids: &[String],
    versions_max: usize,
) -> Result<()> {
    let claims = Vec::from_iter(ids.iter().map(|id| claim(backend, name, id)));
    let mut claimed = BTreeSet::new();
    for (id, is_claimed) in ids.iter().zip(join_all(claims).await) {
        claimed.extend(is_claimed?.then_some(id.as_str()));
    }
    if claimed.is_empty() {
        return Ok(());
    }
    let Some(listed) = listed(backend, name, &claimed, versions_max).await? else {
        return Ok(());
    };
    let mut discards = Vec::new();
    for id in claimed {
        discards.push(discard(backend, name, id, listed.contains(id)));
    }
    join_all(discards).await.into_iter().collect()
}

/// Frees the space before the request that wrote the garbage records returns, if it can.
pub async fn collect_soon(backend: &Backend, name: &ObjectName, ids: &[String]) {
    if let Err(error) = collect(backend, name, ids, VERSIONS_IN_REQUEST_MAX).await {
        tracing::debug!(%error, "the parts of a deleted object stay for now");
    }
}

/// Deletes all garbage parts that are not held. An object that fails holds up no other.
pub async fn collect_all(backend: &Backend) -> Result<()> {
    let mut records = Cursor::all(backend, Kind::Garbage.prefix());
    let mut ids = Vec::new();
    let mut outcome = Ok(());
    while let Some(record) = records.next_chunk().await? {
        let Some((_, name, id)) = ObjectName::parse(&record.key) else {
            continue;
        };
        outcome = outcome.and(check_known(&record).map(|()| ids.push(id)));
        let next = records.peek().await?;
        let object = names::without_id(&record.key[Kind::Garbage.prefix().len()..]);
        let has_more = next.is_some_and(|next| names::without_id(&next.name) == object);
        if !has_more || ids.len() == UPLOADS_AT_ONCE {
            outcome = outcome.and(collect(backend, &name, &ids, usize::MAX).await);
            ids.clear();
        }
    }
    outcome
}
