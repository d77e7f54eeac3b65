//! The chunks that a salvage has found, with the parts of each S3 object put together.

use std::collections::{BTreeMap, BTreeSet};

use chunkserver_ec::crc32c_combine;
use futures::TryStreamExt;
use time::OffsetDateTime;

use super::model::garbage;
use super::model::names::{Kind, ObjectName, describe};
use super::model::parts::PartList;
use super::model::record::{decode, timestamp};
use super::model::version::{Stored, Version};
use crate::{ChunkInfo, Salvageable};

/// A chunk, or a version of an S3 object.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Salvaged {
    /// An object has the key that [`describe`] gives, and its headers and ETag as attributes.
    pub chunk: ChunkInfo,
    /// What to [read](Salvageable::read) one after another for its bytes. `None` stands for a part
    /// that was not found.
    pub pieces: Vec<Option<ChunkInfo>>,
}

/// All that is worth saving. Parts that no readable object lists come by themselves, unless they
/// were about to be deleted. Delete markers and the settings of buckets are left out.
pub async fn salvaged(salvage: &dyn Salvageable) -> Vec<Salvaged> {
    let mut found = Vec::new();
    let mut objects = Vec::new();
    let mut parts = BTreeMap::<String, (ChunkInfo, Option<String>)>::new();
    let mut garbage = BTreeSet::new();
    for chunk in salvage.chunks() {
        match ObjectName::parse(&chunk.key) {
            None => found.push(alone(chunk)),
            Some((Kind::Garbage, name, id)) if garbage::check_known(&chunk).is_ok() => {
                garbage.insert(name.parts(&id));
            }
            Some((Kind::Part, name, id)) => {
                let garbage_of = garbage.contains(&name.parts(&id)).then(|| name.current());
                parts
                    .entry(chunk.key.clone())
                    .or_insert((chunk, garbage_of));
            }
            Some((Kind::Current, name, _)) => objects.push((name, chunk)),
            Some((Kind::Version, name, id)) if !id.is_empty() => objects.push((name, chunk)),
            Some(_) => {}
        }
    }
    let mut joined = BTreeSet::new();
    // The objects with a version that may list any part, for all that this release can tell.
    let mut unknown = BTreeSet::new();
    for (name, chunk) in objects {
        if decode::<Version>(&chunk).is_err() {
            unknown.insert(name.current());
        }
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
                if let Some(keys) = part_keys(salvage, &name, &stored).await {
                    let part = |key: &String| parts.get(key).map(|(part, _)| part.clone());
                    object.pieces = keys.iter().map(part).collect();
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
    for (part, garbage_of) in parts.into_values() {
        if garbage_of.is_none_or(|key| unknown.contains(&key)) && !joined.contains(&part.key) {
            found.push(alone(part));
        }
    }
    found
}

fn alone(chunk: ChunkInfo) -> Salvaged {
    Salvaged {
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
    let list = PartList::decode(&pieces.try_concat().await.ok()?).ok()?;
    let keys = list.into_parts().map(|(number, _)| name.part(id, number));
    Some(keys.collect())
}
