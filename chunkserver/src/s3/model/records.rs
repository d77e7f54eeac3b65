//! Going through the records of a stopped pool or of a salvage, object by object.

use std::collections::VecDeque;

use super::names::{self, Kind, ObjectName};
use crate::Result;
use crate::api::index::{Indexed, Pages};

/// The chunks whose keys have a prefix, in order.
pub(in crate::s3) struct Records<'a> {
    pages: &'a dyn Pages,
    prefix: String,
    page: VecDeque<Indexed>,
    /// Where the next page starts. `None` after the last.
    next: Option<String>,
}

impl<'a> Records<'a> {
    pub fn of_kind(pages: &'a dyn Pages, kind: Kind) -> Self {
        Self::with_prefix(pages, kind.prefix(), kind.prefix())
    }

    /// Those from the key `first` on.
    pub fn with_prefix(pages: &'a dyn Pages, prefix: String, first: String) -> Self {
        Self {
            pages,
            prefix,
            page: VecDeque::new(),
            next: Some(first),
        }
    }

    async fn peek(&mut self) -> Result<Option<&Indexed>> {
        if let Some(first) = self.next.take_if(|_| self.page.is_empty()) {
            self.page = self.pages.chunks_from(&first).await?.into();
            let is_own = |record: &Indexed| record.chunk.key.starts_with(&self.prefix);
            let last = self.page.back().filter(|last| is_own(last));
            self.next = last.map(|last| format!("{}\0", last.chunk.key));
            self.page.retain(is_own);
        }
        Ok(self.page.front())
    }

    pub async fn next(&mut self) -> Result<Option<Indexed>> {
        self.peek().await?;
        Ok(self.page.pop_front())
    }

    /// `BUCKET/KEY` of the next record, by which the records of every kind are sorted.
    async fn next_path(&mut self) -> Result<Option<&str>> {
        let prefix_bytes = self.prefix.len();
        let record = self.peek().await?;
        Ok(record.map(|record| names::without_id(&record.chunk.key[prefix_bytes..])))
    }
}

/// All records of one key of a bucket. Each list is in the order of its chunks' keys.
pub(in crate::s3) struct ObjectRecords {
    pub name: ObjectName,
    /// Only a cluster's salvage can find more than one.
    pub current: Vec<Indexed>,
    /// The head comes first, if there is one.
    pub older: Vec<Indexed>,
    pub uploads: Vec<Indexed>,
    pub garbage: Vec<Indexed>,
    pub parts: Vec<Indexed>,
    pub aliases: Vec<Indexed>,
}

/// It does not see the changes to an object that it has given already.
pub(in crate::s3) struct Objects<'a>([Records<'a>; 6]);

impl<'a> Objects<'a> {
    pub fn new(pages: &'a dyn Pages) -> Self {
        let kinds = [
            Kind::Current,
            Kind::Version,
            Kind::Upload,
            Kind::Garbage,
            Kind::Part,
            Kind::Alias,
        ];
        Self(kinds.map(|kind| Records::of_kind(pages, kind)))
    }

    pub async fn next(&mut self) -> Result<Option<ObjectRecords>> {
        let mut paths = Vec::new();
        for records in &mut self.0 {
            paths.extend(records.next_path().await?);
        }
        let Some(least) = paths.into_iter().min().map(String::from) else {
            return Ok(None);
        };
        let mut lists: [Vec<Indexed>; 6] = Default::default();
        for (records, list) in self.0.iter_mut().zip(&mut lists) {
            while records.next_path().await? == Some(&least) {
                list.extend(records.next().await?);
            }
        }
        let [current, older, uploads, garbage, parts, aliases] = lists;
        let (bucket, key) = least.split_once('/').unwrap_or((&least, ""));
        let name = ObjectName {
            bucket: bucket.into(),
            key: key.into(),
        };
        Ok(Some(ObjectRecords {
            name,
            current,
            older,
            uploads,
            garbage,
            parts,
            aliases,
        }))
    }
}
