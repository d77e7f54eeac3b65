//! The parts of an object: their list, and deleting them once nothing needs them.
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
use super::history::Stored;
use super::names::{self, Kind, ObjectName};
use super::record::Record;
use crate::api::Priority;
use crate::s3::checksum::Checksum;
use crate::s3::error::Result;
use crate::{Batch, Compose, Condition, ErrorKind, GetOptions};

/// The background collects this many uploads of one key together.
const UPLOADS_AT_ONCE: usize = 256;

/// A request leaves the parts of a key with more versions than this to the background.
const VERSIONS_IN_REQUEST_MAX: usize = 256;

pub type Part = Record<PartDigests>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PartDigests {
    #[serde(rename = "e")]
    pub etag: String,
    #[serde(rename = "c", default, skip_serializing_if = "Vec::is_empty")]
    pub checksums: Vec<Checksum>,
}

/// Runs of parts with consecutive numbers and one size: the first number, the count and the size.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PartList(Vec<(u32, u32, u64)>);

impl PartList {
    pub fn push(&mut self, number: u32, size: u64) {
        match self.0.last_mut() {
            Some((first, count, same)) if (*first + *count, *same) == (number, size) => *count += 1,
            _ => self.0.push((number, 1, size)),
        }
    }

    /// The number and the size of each part.
    pub fn into_parts(self) -> impl Iterator<Item = (u32, u64)> + Clone + Send {
        (self.0.into_iter()).flat_map(|(first, count, size)| {
            (first..first + count).map(move |number| (number, size))
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("numbers can be encoded")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes)
            .map_err(|error| refusal!(InternalError, "a list of parts cannot be read: {error}"))
    }

    /// It is a race if the version's chunk has changed.
    pub async fn read(backend: &Backend, stored: &Stored) -> Result<Self> {
        let options = GetOptions::new().if_version(stored.chunk_version);
        Self::decode(&backend.get(&stored.chunk_key, options).await?)
    }
}

/// Adds to a batch that the parts of the upload `id` are to be deleted.
pub fn condemn(batch: Batch, name: &ObjectName, id: &str) -> Batch {
    batch.compose(name.with_id(Kind::Garbage, id), Compose::new())
}

/// Whether the parts of the upload `id` are condemned and not held. No copy can commit them then.
async fn claim(backend: &Backend, name: &ObjectName, id: &str) -> Result<bool> {
    let record = name.with_id(Kind::Garbage, id);
    let parts = name.parts(id);
    if backend.is_held(&parts).await? {
        return Ok(false);
    }
    // A copy condemns and holds its parts until it commits. If it has lost its hold, a new version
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
/// more than `versions_max` older versions.
async fn listed<'a>(
    backend: &Backend,
    name: &ObjectName,
    ids: &BTreeSet<&'a str>,
    versions_max: usize,
) -> Result<Option<BTreeSet<&'a str>>> {
    let listed_by = |stored: Stored| ids.get(&*stored.value.parts?.id).copied();
    let mut listed = BTreeSet::new();
    listed.extend(
        Stored::read(backend, &name.current())
            .await?
            .and_then(listed_by),
    );
    let mut older = Cursor::all(backend, name.with_id(Kind::Version, ""));
    let mut count = 0;
    while let Some(chunk) = older.next_chunk().await? {
        if count > versions_max {
            return Ok(None);
        }
        count += 1;
        let is_head = names::split_id(&chunk.key).1.is_empty();
        if !is_head {
            listed.extend(listed_by(Stored::of(chunk)?));
        }
    }
    // An older version may have become the current one meanwhile.
    listed.extend(
        Stored::read(backend, &name.current())
            .await?
            .and_then(listed_by),
    );
    Ok(Some(listed))
}

async fn discard(backend: &Backend, name: &ObjectName, id: &str, is_listed: bool) -> Result<()> {
    if is_listed {
        let object = names::describe(&name.current());
        tracing::warn!(
            object,
            id,
            "an old record condemns parts that are in use, so they stay"
        );
    } else {
        backend.delete_prefix(&name.parts(id)).await?;
    }
    let record = name.with_id(Kind::Garbage, id);
    backend
        .batch(Batch::new().delete(record, Condition::Always))
        .await?;
    Ok(())
}

/// Deletes the condemned parts of one object's uploads, unless they are held or listed. The uploads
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

/// Frees the space before the request that condemned the parts returns, if it can.
pub async fn collect_soon(backend: &Backend, name: &ObjectName, id: &str) {
    collect_many_soon(backend, name, &[id.into()]).await;
}

/// Like [`collect_soon`], for several uploads of one object.
pub async fn collect_many_soon(backend: &Backend, name: &ObjectName, ids: &[String]) {
    if let Err(error) = collect(backend, name, ids, VERSIONS_IN_REQUEST_MAX).await {
        tracing::debug!(%error, "the parts of a deleted object stay for now");
    }
}

/// Deletes all condemned parts that are not held. An object that fails holds up no other.
pub async fn collect_all(backend: &Backend) -> Result<()> {
    let mut records = Cursor::all(backend, Kind::Garbage.prefix());
    let mut ids = Vec::new();
    let mut outcome = Ok(());
    while let Some(record) = records.next().await? {
        let Some((_, name, id)) = (record.chunk).and_then(|chunk| ObjectName::parse(&chunk.key))
        else {
            continue;
        };
        ids.push(id);
        let next = records.peek().await?;
        let object = names::without_id(&record.name);
        let has_more = next.is_some_and(|next| names::without_id(&next.name) == object);
        if !has_more || ids.len() == UPLOADS_AT_ONCE {
            outcome = outcome.and(collect(backend, &name, &ids, usize::MAX).await);
            ids.clear();
        }
    }
    outcome
}
