//! Going through chunks, or the versions of a bucket, in order and in bounded memory.

use std::collections::VecDeque;

use super::Backend;
use super::history::{History, Stored};
use super::names::{self, Kind, ObjectName};
use crate::s3::error::Result;
use crate::{ChunkInfo, ListOptions};

const PAGE_CHUNKS: usize = 251;

/// Which keys to list, in S3's terms.
#[derive(Clone, Copy, Default)]
pub struct Scope<'a> {
    pub prefix: &'a str,
    /// Empty for none.
    pub delimiter: &'a str,
}

pub struct Entry {
    /// The key or the common prefix, without the cursor's base.
    pub name: String,
    /// Absent for a common prefix.
    pub chunk: Option<ChunkInfo>,
}

pub struct Cursor<'a> {
    backend: &'a Backend,
    base: String,
    /// Of the next page, if there is one.
    options: Option<ListOptions>,
    ahead: VecDeque<Entry>,
}

impl<'a> Cursor<'a> {
    /// The chunks whose keys start with `base`.
    pub fn all(backend: &'a Backend, base: String) -> Self {
        Self::new(backend, base, Scope::default(), "")
    }

    /// Those of them whose keys go on within `scope`, and with more than `after`.
    pub fn new(backend: &'a Backend, base: String, scope: Scope<'_>, after: &str) -> Self {
        let options = ListOptions::new()
            .prefix(format!("{base}{}", scope.prefix))
            .start_after(format!("{base}{after}"))
            .delimiter(scope.delimiter)
            .limit(PAGE_CHUNKS);
        Self {
            backend,
            base,
            options: Some(options),
            ahead: VecDeque::new(),
        }
    }

    pub async fn peek(&mut self) -> Result<Option<&Entry>> {
        if self.ahead.is_empty()
            && let Some(options) = self.options.take()
        {
            let page = self.backend.list(options.clone()).await?;
            self.options = page.next().map(|last| options.start_after(last));
            let name = |key: &str| key[self.base.len()..].to_owned();
            let prefixes = page.prefixes.iter().map(|prefix| Entry {
                name: name(prefix),
                chunk: None,
            });
            let chunks = page.chunks.into_iter().map(|chunk| Entry {
                name: name(&chunk.key),
                chunk: Some(chunk),
            });
            self.ahead.extend(prefixes.chain(chunks));
            self.ahead
                .make_contiguous()
                .sort_by(|a, b| a.name.cmp(&b.name));
            tokio::task::consume_budget().await;
        }
        Ok(self.ahead.front())
    }

    pub async fn next(&mut self) -> Result<Option<Entry>> {
        self.peek().await?;
        Ok(self.ahead.pop_front())
    }

    /// For a cursor without a delimiter.
    pub async fn next_chunk(&mut self) -> Result<Option<ChunkInfo>> {
        Ok(self.next().await?.and_then(|entry| entry.chunk))
    }
}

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
        let (mut after, mut resumed, mut last) = (names::after_all_ids(after_key), None, None);
        let is_in_scope = after_key
            .strip_prefix(scope.prefix)
            .is_some_and(|rest| scope.delimiter.is_empty() || !rest.contains(scope.delimiter));
        if let Some(id) = after_id.filter(|_| is_in_scope) {
            let history = History::load(backend, &ObjectName::new(bucket, after_key)?).await?;
            let id = match history.find(backend, id).await? {
                Some(stored) => stored.value.id,
                None => id.into(),
            };
            after = names::with_id(after_key, &id);
            // The versions that were listed may have been deleted since.
            match history.latest() {
                Some(latest) if latest.value.id <= id => last = Some((after_key.into(), id)),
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
