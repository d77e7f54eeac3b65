//! The chunks that a salvage has found, with the parts of each S3 object put together.

use std::collections::{BTreeMap, BTreeSet};

use async_trait::async_trait;
use chunkserver_ec::crc32c_combine;
use futures::TryStreamExt;
use time::OffsetDateTime;

use super::cipher::{Envelope, frames};
use super::model::garbage;
use super::model::names::{ObjectName, describe, split_id};
use super::model::parts::{Part, PartList};
use super::model::record::{decode, timestamp};
use super::model::records::{ObjectRecords, Objects, Records};
use super::model::version::{Stored, Version};
use crate::api::index::{Indexed, Pages};
use crate::{ChunkInfo, Error, Result, Salvageable};

/// A chunk, or a version of an S3 object.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Salvaged {
    /// An object has the key that [`describe`] gives, and its headers and ETag as attributes.
    pub chunk: ChunkInfo,
    /// The chunks that hold its bytes, which a [`SalvageReader`](super::SalvageReader) joins and
    /// decrypts. `None` stands for a part that was not found.
    pub pieces: Vec<Option<ChunkInfo>>,
    pub(super) encryption: Option<Envelope>,
}

impl Salvaged {
    /// Whether its pieces are encrypted. Its `crc32c` is then that of the encrypted bytes.
    pub fn is_encrypted(&self) -> bool {
        self.encryption.is_some()
    }
}

pub(super) struct Found<'a>(pub &'a dyn Salvageable);

#[async_trait]
impl Pages for Found<'_> {
    async fn chunks_from(&self, key: &str) -> Result<Vec<Indexed>> {
        let is_lost = false;
        let chunks = self.0.chunks_from(key).await?.into_iter();
        Ok(chunks.map(|chunk| Indexed { chunk, is_lost }).collect())
    }
}

/// Hands all that is worth saving to `save`, one by one. Parts that no readable object lists come by
/// themselves, unless they were about to be deleted. Delete markers, the settings of buckets, and
/// keys with their secrets are left out.
pub async fn for_each_salvaged<E: From<Error>>(
    salvage: &dyn Salvageable,
    mut save: impl AsyncFnMut(Salvaged) -> Result<(), E>,
) -> Result<(), E> {
    let found = Found(salvage);
    let mut chunks = Records::with_prefix(&found, String::new(), String::new());
    while let Some(Indexed { chunk, .. }) = chunks.next().await? {
        match ObjectName::parse(&chunk.key) {
            None => save(alone(chunk)).await?,
            Some((kind, ..)) => {
                let after_kind = format!("{}{}", kind.prefix(), char::MAX);
                chunks =
                    Records::with_prefix(&found, String::new(), after_kind.max(chunk.key + "\0"));
            }
        }
    }
    let mut objects = Objects::new(&found);
    while let Some(records) = objects.next().await? {
        for object in versions_and_parts(salvage, records).await {
            save(object).await?;
        }
    }
    Ok(())
}

async fn versions_and_parts(salvage: &dyn Salvageable, records: ObjectRecords) -> Vec<Salvaged> {
    let chunks = |records: Vec<Indexed>| records.into_iter().map(|record| record.chunk);
    let id_of = |chunk: &ChunkInfo| split_id(&chunk.key).1;
    let garbage = chunks(records.garbage).filter(|chunk| garbage::check_known(chunk).is_ok());
    let garbage = BTreeSet::from_iter(garbage.map(|chunk| id_of(&chunk)));
    let newest_last = chunks(records.parts).rev();
    let mut parts = BTreeMap::new();
    parts.extend(newest_last.map(|part| (part.key.clone(), part)));
    let older = chunks(records.older).filter(|chunk| !id_of(chunk).is_empty());

    let mut found = Vec::new();
    let mut joined = BTreeSet::new();
    // A version that this release cannot read may list any part.
    let mut has_unknown_version = false;
    for chunk in chunks(records.current).chain(older) {
        has_unknown_version |= decode::<Version>(&chunk).is_err();
        let stored = Stored::of(chunk.clone()).ok();
        let mut object = alone(chunk);
        match stored.filter(|stored| stored.check_readable().is_ok()) {
            Some(stored) if stored.value.is_marker => continue,
            Some(stored) => {
                let info = &mut object.chunk;
                info.modified = OffsetDateTime::from(timestamp(stored.value.modified())).into();
                info.attributes = stored.value.headers.clone();
                let etag = stored.value.etag.clone();
                info.attributes.insert("etag".into(), etag);
                if stored.value.parts.is_none() {
                    info.length = stored.size();
                }
                object.encryption = stored.value.encryption.clone();
                if let Some(keys) = part_keys(salvage, &records.name, &stored).await {
                    object.pieces = keys.iter().map(|key| parts.get(key).cloned()).collect();
                    let add = |crc, part: &ChunkInfo| crc32c_combine(crc, part.crc32c, part.length);
                    info.crc32c = object.pieces.iter().flatten().fold(0, add);
                    info.length = stored.size();
                    joined.extend(keys);
                }
            }
            None => {}
        }
        found.push(object);
    }
    let is_needed = |part: &ChunkInfo| has_unknown_version || !garbage.contains(&id_of(part));
    let loose = parts
        .into_values()
        .filter(|part| !joined.contains(&part.key));
    found.extend(loose.filter(is_needed).map(loose_part));
    found
}

fn loose_part(chunk: ChunkInfo) -> Salvaged {
    let record = Part::of(chunk.clone()).ok();
    let record = record.filter(|record| record.check_readable().is_ok());
    let mut part = alone(chunk);
    if let Some(envelope) = record.and_then(|record| record.value.encryption) {
        part.chunk.length = frames::plain_size(part.chunk.length);
        part.encryption = Some(envelope.upload);
    }
    part
}

fn alone(chunk: ChunkInfo) -> Salvaged {
    Salvaged {
        encryption: None,
        pieces: vec![Some(chunk.clone())],
        chunk: ChunkInfo {
            key: describe(&chunk.key),
            ..chunk
        },
    }
}

/// `None` if the version has no parts, or its list cannot be read.
async fn part_keys(
    salvage: &dyn Salvageable,
    name: &ObjectName,
    stored: &Stored,
) -> Option<Vec<String>> {
    let id = &stored.value.parts.as_ref()?.id;
    let pieces = salvage.read(&stored.chunk).map_ok(Vec::from);
    let list = PartList::of(stored, &pieces.try_concat().await.ok()?).ok()?;
    let keys = list.into_parts().map(|(number, _)| name.part(id, number));
    Some(keys.collect())
}
