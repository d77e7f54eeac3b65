//! Going through an index object by object.

use std::iter::Peekable;

use crate::api::index::{Content, Index, Indexed, Repair};
use crate::s3::error::Result;
use crate::s3::model::garbage;
use crate::s3::model::history::Head;
use crate::s3::model::names::{self, Kind, ObjectName};
use crate::s3::model::parts::PartDigests;
use crate::s3::model::record::decode;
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

/// The records of one kind, in key order.
pub(super) fn records(index: &dyn Index, kind: Kind) -> impl Iterator<Item = Indexed> + Send {
    let prefix = kind.prefix();
    let mut next = prefix.clone();
    let pages = std::iter::from_fn(move || {
        let page = index.chunks_from(&next);
        next = format!("{}\0", page.last()?.chunk.key);
        Some(page)
    });
    (pages.flatten()).take_while(move |record| record.chunk.key.starts_with(&prefix))
}

type Records<'a> = Peekable<Box<dyn Iterator<Item = Indexed> + Send + 'a>>;

pub(super) struct Objects<'a> {
    /// One cursor for each of [`KINDS`].
    cursors: [Records<'a>; 5],
    prefix_bytes: usize,
}

const KINDS: [Kind; 5] = [
    Kind::Current,
    Kind::Version,
    Kind::Upload,
    Kind::Garbage,
    Kind::Part,
];

impl<'a> Objects<'a> {
    pub fn new(index: &'a dyn Index) -> Self {
        let cursor = |kind| -> Records<'a> {
            let records: Box<dyn Iterator<Item = Indexed> + Send> = Box::new(records(index, kind));
            records.peekable()
        };
        Self {
            cursors: KINDS.map(cursor),
            prefix_bytes: Kind::Current.prefix().len(),
        }
    }
}

/// `BUCKET/KEY`, by which the records of every kind are sorted.
fn path(record: &Indexed, prefix_bytes: usize) -> &str {
    names::without_id(&record.chunk.key[prefix_bytes..])
}

impl Iterator for Objects<'_> {
    type Item = Object;

    fn next(&mut self) -> Option<Object> {
        let prefix_bytes = self.prefix_bytes;
        let firsts = self.cursors.iter_mut().filter_map(Peekable::peek);
        let least = firsts.map(|record| path(record, prefix_bytes)).min()?;
        let least = least.to_owned();
        let [mut current, mut older, uploads, garbage, parts] =
            self.cursors.each_mut().map(|cursor| {
                let is_of_object = |record: &Indexed| path(record, prefix_bytes) == least;
                Vec::from_iter(std::iter::from_fn(|| cursor.next_if(is_of_object)))
            });
        let has_head = older.first().is_some_and(|first| id_of(first).is_empty());
        let (bucket, key) = least.split_once('/').unwrap_or((&least, ""));
        Some(Object {
            name: ObjectName {
                bucket: bucket.into(),
                key: key.into(),
            },
            current: current.pop(),
            head: has_head.then(|| older.remove(0)),
            older,
            uploads,
            garbage,
            parts,
        })
    }
}

pub(super) fn put(
    key: String,
    value: &impl serde::Serialize,
    source: &str,
    content: Content,
) -> Repair {
    Repair::Put {
        key,
        attributes: crate::s3::model::record::attributes(value),
        source: source.into(),
        content,
    }
}
