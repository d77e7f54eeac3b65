//! The parts of an object: their list, and deleting them once nothing needs them.
//!
//! A batch is too small for 10,000 parts. So the batch that drops an object or an upload writes a
//! *garbage record*, and the parts are deleted after it, or after a restart. A download *holds*
//! the parts that it reads, which keeps them.

use serde::{Deserialize, Serialize};

use super::Backend;
use super::cursor::Cursor;
use super::history::Stored;
use super::names::{Kind, ObjectName};
use super::record::Record;
use crate::s3::checksum::Checksum;
use crate::s3::error::Result;
use crate::{Batch, Compose, Condition, ErrorKind, GetOptions};

pub type Part = Record<PartDigests>;

#[derive(Clone, Serialize, Deserialize)]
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

/// Deletes condemned parts, unless they are held.
async fn collect(backend: &Backend, name: &ObjectName, id: &str) -> crate::Result<()> {
    let (record, parts) = (name.with_id(Kind::Garbage, id), name.parts(id));
    if backend.is_held(&parts).await? {
        return Ok(());
    }
    // A copy condemns and holds its parts until it commits. If it has lost its hold, a new version
    // of the record fails its commit. If it has committed, there is no record.
    match backend
        .compose(&record, Compose::new().source(&record))
        .await
    {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
        outcome => drop(outcome?),
    }
    // The copy may have committed, and been deleted under a download.
    if backend.is_held(&parts).await? {
        return Ok(());
    }
    backend.delete_prefix(&parts).await?;
    backend
        .batch(Batch::new().delete(record, Condition::Always))
        .await
        .map(drop)
}

/// Frees the space before the request that condemned the parts returns, if it can.
pub async fn collect_soon(backend: &Backend, name: &ObjectName, id: &str) {
    if let Err(error) = collect(backend, name, id).await {
        tracing::debug!(%error, "the parts of a deleted object stay for now");
    }
}

/// Deletes all condemned parts that are not held.
pub async fn collect_all(backend: &Backend) -> Result<()> {
    let mut records = Cursor::all(backend, Kind::Garbage.prefix());
    while let Some(record) = records.next_chunk().await? {
        if let Some((_, name, id)) = ObjectName::parse(&record.key) {
            collect(backend, &name, &id).await?;
        }
    }
    Ok(())
}
