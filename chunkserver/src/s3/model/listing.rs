//! Going through the versions of a bucket in order, and in bounded memory.

use super::Backend;
use super::cursor::{Cursor, Entry, Scope};
use super::history::History;
use super::names::{self, Kind, ObjectName};
use super::version::Stored;
use crate::api::Purpose;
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
    /// What lies under the key at which an earlier listing stopped, if that comes first.
    resumed: Option<Listed>,
    current: Cursor<'a>,
    older: Cursor<'a>,
    /// The key and the id of the last one. A common prefix has an empty id.
    last: Option<(String, String)>,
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
        let mut after = names::after_all_ids(after_key);
        let mut resumed = None;
        let mut last = None;
        let is_in_scope = after_key
            .strip_prefix(scope.prefix)
            .is_some_and(|rest| scope.delimiter.is_empty() || !rest.contains(scope.delimiter));
        if let Some(id) = after_id.filter(|_| is_in_scope) {
            let name = ObjectName::new(bucket, after_key)?;
            let history = History::load(backend, &name, Purpose::Describe).await?;
            let id = match history.find(backend, id).await? {
                Some(stored) => stored.value.id,
                None => id.into(),
            };
            after = names::with_id(after_key, &id);
            // The versions that were listed may have been deleted since.
            match history.latest_id() {
                Some(latest) if *latest <= *id => last = Some((after_key.into(), id)),
                _ => {
                    resumed = history.current.map(|stored| Listed {
                        key: after_key.into(),
                        stored: Some(stored),
                        is_latest: true,
                    })
                }
            }
        }
        Ok(Self {
            resumed,
            current: Cursor::new(backend, Kind::Current.prefix_in(bucket), scope, after_key),
            older: Cursor::new(backend, Kind::Version.prefix_in(bucket), scope, &after),
            last,
        })
    }

    pub async fn next(&mut self) -> Result<Option<Listed>> {
        loop {
            let Some(mut listed) = self.next_of_either().await? else {
                return Ok(None);
            };
            let id = listed.stored.as_ref().map_or("", |stored| &stored.value.id);
            // Both cursors may have a common prefix, or a version that moved between their reads.
            let last = self.last.as_ref().filter(|(key, _)| *key == listed.key);
            if last.is_none_or(|(_, last_id)| **last_id < *id) {
                listed.is_latest = last.is_none();
                self.last = Some((listed.key.clone(), id.into()));
                return Ok(Some(listed));
            }
        }
    }

    async fn next_of_either(&mut self) -> Result<Option<Listed>> {
        if let Some(resumed) = self.resumed.take() {
            return Ok(Some(resumed));
        }
        loop {
            let takes_current = match (self.current.peek().await?, self.older.peek().await?) {
                (Some(current), Some(older)) => current.name <= older.name,
                (current, _) => current.is_some(),
            };
            let cursor = if takes_current {
                &mut self.current
            } else {
                &mut self.older
            };
            let Some(Entry { name, chunk }) = cursor.next().await? else {
                return Ok(None);
            };
            let (key, id) = names::split_id(&name);
            let is_head = !takes_current && chunk.is_some() && id.is_empty();
            if !is_head {
                return Ok(Some(Listed {
                    key: key.into(),
                    stored: chunk.map(Stored::of).transpose()?,
                    is_latest: false,
                }));
            }
        }
    }
}
