//! One object's records, and making a repair.

use crate::ChunkInfo;
use crate::api::index::{Content, Indexed, Repair};
use crate::s3::error::Result;
use crate::s3::model::garbage;
use crate::s3::model::history::Head;
use crate::s3::model::names::{self, ObjectName};
use crate::s3::model::parts::PartDigests;
use crate::s3::model::record::decode;
use crate::s3::model::records::ObjectRecords;
use crate::s3::model::upload::UploadState;

/// All records of one key of a bucket. Each list is in the order of its chunks' keys.
pub(super) struct Object {
    pub name: ObjectName,
    pub current: Option<Indexed>,
    pub head: Option<Indexed>,
    pub older: Vec<Indexed>,
    pub uploads: Vec<Indexed>,
    pub garbage: Vec<Indexed>,
    pub parts: Vec<Indexed>,
    pub aliases: Vec<Indexed>,
}

impl Object {
    /// Fails if a record cannot be read, or is of a newer release. It may then name any other.
    /// The versions are checked when they are decoded.
    pub fn check_known(&self) -> Result<()> {
        if let Some(head) = &self.head {
            decode::<Head>(&head.chunk)?;
        }
        for upload in &self.uploads {
            decode::<UploadState>(&upload.chunk)?;
        }
        for part in &self.parts {
            decode::<PartDigests>(&part.chunk)?;
        }
        for record in &self.garbage {
            garbage::check_known(&record.chunk)?;
        }
        Ok(())
    }
}

/// The id in a record's key. A head and a current version have an empty one.
pub(super) fn id_of(record: &Indexed) -> String {
    names::split_id(&record.chunk.key).1
}

impl From<ObjectRecords> for Object {
    fn from(mut records: ObjectRecords) -> Self {
        let has_head = records
            .older
            .first()
            .is_some_and(|first| id_of(first).is_empty());
        Self {
            name: records.name,
            current: records.current.pop(),
            head: has_head.then(|| records.older.remove(0)),
            older: records.older,
            uploads: records.uploads,
            garbage: records.garbage,
            parts: records.parts,
            aliases: records.aliases,
        }
    }
}

pub(super) fn put(
    key: String,
    value: &impl serde::Serialize,
    source: &ChunkInfo,
    content: Content,
) -> Repair {
    Repair::Put {
        key,
        attributes: crate::s3::model::record::attributes(value),
        source: source.clone(),
        content,
    }
}
