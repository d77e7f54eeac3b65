//! Going through the versions of a bucket in order, and in bounded memory.
//!
//! A version moves when it becomes the current one, or stops being that. So the current and the
//! older versions are always read at one instant, or a listing could miss it in both places.

use std::collections::VecDeque;

use super::Backend;
use super::cursor::{Entry, Scope, entries};
use super::history::History;
use super::names::{self, Kind, ObjectName};
use super::version::{Stored, is_id};
use crate::ListOptions;
use crate::private::Purpose;
use crate::s3::error::Result;

pub struct Listed {
    /// An object's key, or a common prefix.
    pub key: String,
    /// Absent for a common prefix.
    pub stored: Option<Stored>,
    pub is_latest: bool,
}

/// The versions of a bucket by key, the newest of each first.
pub struct Versions<'a> {
    backend: &'a Backend,
    bucket: String,
    prefix: String,
    delimiter: String,
    /// Where the next reading starts, unless the last one reached the end.
    position: Option<Position>,
    ahead: VecDeque<Entry>,
    /// The key and the id of the last one. A common prefix has an empty id.
    last: Option<(String, String)>,
}

/// After the older version `id` of a key, or with `None` after all of the key or common prefix.
struct Position {
    key: String,
    id: Option<String>,
}

impl<'a> Versions<'a> {
    /// Starts after the version `after_id` of `after_key`, or else after all of that key.
    pub async fn new(
        backend: &'a Backend,
        bucket: &str,
        scope: Scope<'_>,
        after_key: &str,
        after_id: Option<&str>,
    ) -> Result<Self> {
        let mut position = Position {
            key: after_key.into(),
            id: None,
        };
        let mut last = None;
        let is_in_scope = after_key
            .strip_prefix(scope.prefix)
            .is_some_and(|rest| scope.delimiter.is_empty() || !rest.contains(scope.delimiter));
        if let Some(id) = after_id.filter(|_| is_in_scope) {
            let name = ObjectName::new(bucket, after_key)?;
            let history = History::load(backend, &name, Purpose::Describe).await?;
            let id = match history.find(backend, id).await? {
                Some(stored) => stored.value.id,
                None if is_id(id) || id == "null" => id.into(),
                // A foreign id says nothing of its place, so the key is listed from its start.
                None => String::new(),
            };
            // The versions that were listed may have been deleted since.
            if history.latest_id().is_some_and(|latest| *latest <= *id) {
                last = Some((after_key.into(), id.clone()));
            }
            position.id = Some(id);
        }
        Ok(Self {
            backend,
            bucket: bucket.into(),
            prefix: scope.prefix.into(),
            delimiter: scope.delimiter.into(),
            position: Some(position),
            ahead: VecDeque::new(),
            last,
        })
    }

    pub async fn next(&mut self) -> Result<Option<Listed>> {
        loop {
            let Some(mut listed) = self.next_of_either().await? else {
                return Ok(None);
            };
            let id = listed.stored.as_ref().map_or("", |stored| &stored.value.id);
            // A common prefix may be in both places, and a current version in two readings.
            let last = self.last.as_ref().filter(|(key, _)| *key == listed.key);
            if last.is_none_or(|(_, last_id)| **last_id < *id) {
                listed.is_latest = last.is_none();
                self.last = Some((listed.key.clone(), id.into()));
                return Ok(Some(listed));
            }
        }
    }

    async fn next_of_either(&mut self) -> Result<Option<Listed>> {
        loop {
            if self.ahead.is_empty() {
                self.read_more().await?;
            }
            let Some(Entry { name, chunk }) = self.ahead.pop_front() else {
                return Ok(None);
            };
            let (key, id) = names::split_id(&name);
            let is_head = chunk.is_some() && key != name && id.is_empty();
            if !is_head {
                return Ok(Some(Listed {
                    key: key.into(),
                    stored: chunk.map(Stored::of).transpose()?,
                    is_latest: false,
                }));
            }
        }
    }

    async fn read_more(&mut self) -> Result<()> {
        let Some(Position { key, id }) = self.position.take() else {
            return Ok(());
        };
        let current = Kind::Current.prefix_in(&self.bucket);
        let older = Kind::Version.prefix_in(&self.bucket);
        let after = id
            .as_ref()
            .map_or(names::after_all_ids(&key), |id| names::with_id(&key, id));
        let scope = Scope {
            prefix: &self.prefix,
            delimiter: &self.delimiter,
        };
        let mut listings = vec![scope.options(&current, &key), scope.options(&older, &after)];
        // One of the key's versions that are still to come may have become the current one.
        listings.extend(id.map(|_| ListOptions::new().prefix(current.clone() + &key).limit(1)));
        let mut pages = self.backend.list_together(&listings).await?;
        let own = pages.drain(2..).flat_map(|page| entries(&current, page));
        let mut all = Vec::from_iter(own.filter(|entry| entry.name == key));
        let mut ends = Vec::new();
        for (base, page) in [current, older].iter().zip(pages) {
            ends.extend(page.next().map(|last| last[base.len()..].to_owned()));
            all.extend(entries(base, page));
        }
        all.sort_by(|a, b| a.name.cmp(&b.name));
        if let Some(end) = ends.into_iter().min() {
            all.retain(|entry| entry.name <= end);
            let (key, id) = names::split_id(&end);
            let is_chunk = all.last().is_some_and(|entry| entry.chunk.is_some());
            self.position = Some(Position {
                key: key.into(),
                id: is_chunk.then_some(id),
            });
        }
        self.ahead = all.into();
        tokio::task::consume_budget().await;
        Ok(())
    }
}
