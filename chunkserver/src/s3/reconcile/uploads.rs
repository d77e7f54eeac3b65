//! Whom the parts of each upload belong to: a version, an unfinished upload, or nobody.

use std::collections::{BTreeMap, BTreeSet};

use super::scan::put;
use super::scan::{Object, id_of};
use super::versions::Kept;
use crate::api::index::{Content, Index, Indexed, Repair, Writes};
use crate::s3::checksum::etag_of_parts;
use crate::s3::cipher::Envelope;
use crate::s3::error::Result;
use crate::s3::model::names::{Kind, ObjectName, part_number};
use crate::s3::model::parts::{PartDigests, PartList};
use crate::s3::model::record::decode;
use crate::s3::model::upload::UploadState;

/// The records with one upload's id.
#[derive(Default)]
struct Records<'a> {
    upload: Option<&'a Indexed>,
    garbage: Option<&'a Indexed>,
    parts: BTreeMap<u32, &'a Indexed>,
}

fn by_id(object: &Object) -> BTreeMap<String, Records<'_>> {
    let mut by_id = BTreeMap::<_, Records>::new();
    for record in &object.uploads {
        by_id.entry(id_of(record)).or_default().upload = Some(record);
    }
    for record in &object.garbage {
        by_id.entry(id_of(record)).or_default().garbage = Some(record);
    }
    for record in &object.parts {
        let parts = &mut by_id.entry(id_of(record)).or_default().parts;
        parts.insert(part_number(&record.chunk.key), record);
    }
    by_id
}

fn remove(record: Option<&Indexed>) -> Option<Repair> {
    record.map(|record| Repair::Remove(record.chunk.key.clone()))
}

/// Returns whether the object is left with an unfinished upload.
pub(super) async fn repair(
    index: &dyn Index,
    object: &Object,
    kept: &mut [Kept<'_>],
    writes: Writes,
    changes: &mut Vec<Repair>,
) -> Result<bool> {
    let mut by_id = by_id(object);
    let mut listed = BTreeSet::new();
    for version in kept {
        if let Some(id) = version.value.parts.as_ref().map(|parts| parts.id.clone()) {
            let parts = &by_id.entry(id.clone()).or_default().parts;
            changes.extend(report_losses(index, &object.name, &id, version, parts).await?);
            listed.insert(id);
        }
    }
    let mut has_upload = false;
    for (id, records) in by_id {
        if listed.contains(&id) {
            changes.extend(remove(records.upload));
            changes.extend(remove(records.garbage));
        } else if records.are_garbage(writes) {
            changes.extend(remove(records.upload));
        } else {
            has_upload = true;
            changes.extend(remove(records.garbage));
            // Their version may be lost. As an upload, the parts can be seen, completed or aborted.
            if let (None, Some(part)) = (records.upload, records.parts.values().next()) {
                let key = object.name.with_id(Kind::Upload, &id);
                let mut state = UploadState::default();
                state.version.encryption = records.encryption();
                changes.push(put(key, &state, &part.chunk, Content::Empty));
            }
        }
    }
    Ok(has_upload)
}

impl Records<'_> {
    /// How the upload was begun, as its parts tell.
    fn encryption(&self) -> Option<Envelope> {
        let of_part = |part: &&Indexed| decode::<PartDigests>(&part.chunk).ok()?.encryption;
        self.parts
            .values()
            .find_map(of_part)
            .map(|part| part.upload)
    }

    /// A copy writes a garbage record before its parts, and removes it when it commits. So one that
    /// is older than a part proves nothing if that commit may have been lost.
    fn are_garbage(&self, writes: Writes) -> bool {
        self.garbage.is_some_and(|garbage| {
            let is_older = |part: &&Indexed| part.chunk.version < garbage.chunk.version;
            writes == Writes::AllKnown || self.parts.values().all(is_older)
        })
    }
}

/// Whether these are the very parts that a version's ETag was made of.
fn make_up<'a>(version: &Kept, parts: impl Iterator<Item = &'a Indexed>) -> Result<bool> {
    let digests = parts.map(|part| decode::<PartDigests>(&part.chunk));
    let digests = digests.collect::<Result<Vec<_>>>()?;
    let etags = digests.iter().map(|digests| digests.etag.as_str());
    Ok(etag_of_parts(etags) == version.value.own_etag())
}

/// Puts a lost chunk in the place of each missing part. The version itself is lost if it has no
/// part left, or if a part is an earlier one of the same number, so that its bytes would be wrong.
async fn report_losses(
    index: &dyn Index,
    name: &ObjectName,
    id: &str,
    version: &mut Kept<'_>,
    parts: &BTreeMap<u32, &Indexed>,
) -> Result<Vec<Repair>> {
    let list_chunk = &version.record.chunk;
    // The ETag covers all parts, so the list is read from the drives only if something is wrong.
    if version.record.is_lost || make_up(version, parts.values().copied())? {
        return Ok(Vec::new());
    }
    let mut found = Vec::new();
    let mut missing = Vec::new();
    if !parts.is_empty() {
        let Ok(bytes) = index.read(&list_chunk.key).await else {
            return Ok(Vec::new());
        };
        for (number, size) in PartList::decode(&bytes)?.into_parts() {
            let length = version.value.length_for(size);
            match parts.get(&number) {
                Some(&part) if part.chunk.length == length => found.push(part),
                _ => missing.push((number, length)),
            }
        }
    }
    let has_lost_part = !missing.is_empty() || found.iter().any(|part| part.is_lost);
    if found.is_empty() || !(has_lost_part || make_up(version, found.into_iter())?) {
        version.content = Content::Lost(list_chunk.length);
        version.is_changed = true;
        return Ok(Vec::new());
    }
    let lost_part = |(number, length)| {
        let key = name.part(id, number);
        let digests = PartDigests::default();
        put(key, &digests, list_chunk, Content::Lost(length))
    };
    Ok(missing.into_iter().map(lost_part).collect())
}
