//! The chunks that a salvage has found, with the parts of each S3 object put together.

use std::collections::{BTreeMap, BTreeSet};

use chunkserver_ec::crc32c_combine;
use futures::TryStreamExt;
use time::OffsetDateTime;

use super::model::history::Stored;
use super::model::names::{Kind, ObjectName, describe};
use super::model::parts::PartList;
use super::model::record::timestamp;
use crate::ChunkInfo;
use crate::offline::Salvage;

/// A chunk, or a version of an S3 object.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Salvaged {
    /// An object has the key that [`describe`] gives, and its headers and ETag as attributes.
    pub chunk: ChunkInfo,
    /// The keys to [read](Salvage::read) one after another for its bytes.
    pub keys: Vec<String>,
}

/// All that is worth saving. Parts that no readable object lists come by themselves, unless they
/// were about to be deleted. Delete markers and the settings of buckets are left out.
pub async fn salvaged(salvage: &Salvage) -> Vec<Salvaged> {
    let (mut found, mut objects) = (Vec::new(), Vec::new());
    let (mut parts, mut condemned) = (BTreeMap::new(), BTreeSet::new());
    for chunk in salvage.chunks() {
        match ObjectName::parse(&chunk.key) {
            None => found.push(alone(chunk)),
            Some((Kind::Garbage, name, id)) => drop(condemned.insert(name.parts(&id))),
            Some((Kind::Part, name, id)) if !condemned.contains(&name.parts(&id)) => {
                drop(parts.insert(chunk.key.clone(), chunk))
            }
            Some((Kind::Current, name, _)) => objects.push((name, chunk)),
            Some((Kind::Version, name, id)) if !id.is_empty() => objects.push((name, chunk)),
            Some(_) => {}
        }
    }
    let mut joined = BTreeSet::new();
    for (name, chunk) in objects {
        let (stored, mut object) = (Stored::of(chunk.clone()), alone(chunk));
        match stored {
            Ok(stored) if stored.value.is_marker => continue,
            Ok(stored) => {
                object.chunk.modified =
                    OffsetDateTime::from(timestamp(stored.value.created())).into();
                object.chunk.attributes = stored.value.headers.clone();
                object
                    .chunk
                    .attributes
                    .insert("etag".into(), stored.value.etag.clone());
                if let Some(keys) = part_keys(salvage, &name, &stored).await {
                    let known: Vec<_> = keys.iter().filter_map(|key| parts.get(key)).collect();
                    object.chunk.crc32c = known
                        .iter()
                        .fold(0, |crc, part| crc32c_combine(crc, part.crc32c, part.length));
                    joined.extend(keys.iter().cloned());
                    (object.chunk.length, object.keys) = (stored.size(), keys);
                }
            }
            Err(_) => {}
        }
        found.push(object);
    }
    found.extend(
        parts
            .into_values()
            .filter(|part| !joined.contains(&part.key))
            .map(alone),
    );
    found
}

fn alone(chunk: ChunkInfo) -> Salvaged {
    Salvaged {
        keys: vec![chunk.key.clone()],
        chunk: ChunkInfo {
            key: describe(&chunk.key),
            ..chunk
        },
    }
}

/// `None` if the version has no parts, or its list cannot be read.
async fn part_keys(salvage: &Salvage, name: &ObjectName, stored: &Stored) -> Option<Vec<String>> {
    let id = &stored.value.parts.as_ref()?.id;
    let pieces = salvage.read(&stored.chunk_key).ok()?.map_ok(Vec::from);
    let list = PartList::decode(&pieces.try_concat().await.ok()?).ok()?;
    Some(
        list.into_parts()
            .map(|(number, _)| name.part(id, number))
            .collect(),
    )
}
