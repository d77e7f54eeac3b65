//! An unfinished multipart upload.
//!
//! A part commits on the condition that its upload's record is unchanged. Completing the upload
//! first *freezes* that record, so the parts that it then lists cannot change unnoticed: a part
//! that meets a frozen record thaws it, and the completion fails its condition and starts again.

use std::collections::BTreeMap;

use s3s::dto::{ChecksumAlgorithm, ChecksumType};
use serde::{Deserialize, Serialize};

use super::names::{Kind, ObjectName};
use super::parts::PartDigests;
use super::record::{Micros, Record, decode};
use super::version::{Version, is_id, order_of};
use super::{Backend, bucket, garbage};
use crate::Batch;
use crate::api::Priority;
use crate::private::Purpose;
use crate::s3::checksum::{Algorithm, type_name};
use crate::s3::error::Result;

pub type Upload = Record<UploadState>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct UploadState {
    /// The access key that began it. Empty if that request was not signed.
    pub creator: String,
    /// What the object is to have.
    pub version: Version,
    /// The checksum that it is to have, and whether that is of its whole bytes.
    pub checksum: Option<(Algorithm, bool)>,
    pub is_frozen: bool,
    /// The conditional headers that it began with. They must still hold when it is completed.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub conditions: BTreeMap<String, String>,
}

impl UploadState {
    pub fn algorithm(&self) -> Option<ChecksumAlgorithm> {
        Some(ChecksumAlgorithm::from_static(self.checksum?.0.name()))
    }

    pub fn checksum_type(&self) -> Option<ChecksumType> {
        Some(ChecksumType::from_static(type_name(self.checksum?.1)))
    }
}

/// When the upload with this id began.
pub fn initiated(id: &str) -> Micros {
    order_of(id) as Micros
}

/// With the number of a `part`, it also checks that this release may replace that part.
pub async fn load(
    backend: &Backend,
    name: &ObjectName,
    id: &str,
    part: Option<u32>,
) -> Result<Upload> {
    let mut keys = vec![bucket::chunk_key(&name.bucket)];
    if is_id(id) {
        keys.push(name.with_id(Kind::Upload, id));
        keys.extend(part.map(|number| name.part(id, number)));
    }
    let keys = Vec::from_iter(keys.iter().map(String::as_str));
    let lookup = backend.look_up(&keys, Purpose::Describe).await?;
    let mut chunks = lookup.chunks.into_iter();
    bucket::of(&name.bucket, chunks.next().flatten())?;
    let message = "there is no such upload; it may have been completed or aborted";
    let found = chunks.next().flatten();
    let upload = Upload::of(found.ok_or_else(|| refusal!(NoSuchUpload, "{message}"))?)?;
    if let Some(part) = chunks.next().flatten() {
        decode::<PartDigests>(&part.info)?;
    }
    Ok(upload)
}

impl Upload {
    /// What a part commits with.
    pub fn part_batch(mut self) -> Result<Batch> {
        match std::mem::take(&mut self.value.is_frozen) {
            true => self.save(Batch::new()),
            false => Ok(self.check(Batch::new())),
        }
    }

    pub async fn freeze(&mut self, backend: &Backend) -> Result<()> {
        if !std::mem::replace(&mut self.value.is_frozen, true) {
            self.rewrite(backend, Batch::new()).await?;
        }
        Ok(())
    }

    /// Gives the record a new version, together with the deletes of `batch`.
    pub async fn rewrite(&mut self, backend: &Backend, batch: Batch) -> Result<()> {
        self.chunk = backend.batch(self.save(batch)?).await?.remove(0);
        Ok(())
    }

    /// Ends the upload, together with the operations of `batch`, and deletes its parts.
    pub async fn abort(&self, backend: &Backend, batch: Batch) -> Result<()> {
        let (_, name, id) = ObjectName::parse(&self.chunk.key).expect("the key of an upload");
        let batch = garbage::mark(self.delete(batch)?, &name, &id);
        backend.batch(batch.priority(Priority::Freeing)).await?;
        garbage::collect_soon(backend, &name, &[id]).await;
        Ok(())
    }
}
