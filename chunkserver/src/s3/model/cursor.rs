//! Going through chunks in order, and in bounded memory.

use std::collections::VecDeque;

use super::Backend;
use crate::s3::error::Result;
use crate::{ChunkInfo, ListOptions, Page};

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

impl Scope<'_> {
    /// The first page of the chunks whose keys are `base` and a name in the scope after `after`.
    pub fn options(self, base: &str, after: &str) -> ListOptions {
        ListOptions::new()
            .prefix(format!("{base}{}", self.prefix))
            .start_after(format!("{base}{after}"))
            .delimiter(self.delimiter)
            .limit(PAGE_CHUNKS)
    }
}

/// What a page of keys that start with `base` holds, in order.
pub fn entries(base: &str, page: Page) -> Vec<Entry> {
    let name = |key: &str| key[base.len()..].to_owned();
    let prefixes = page.prefixes.iter().map(|prefix| Entry {
        name: name(prefix),
        chunk: None,
    });
    let chunks = page.chunks.into_iter().map(|chunk| Entry {
        name: name(&chunk.key),
        chunk: Some(chunk),
    });
    let mut entries = Vec::from_iter(prefixes.chain(chunks));
    entries.sort_by(|a, b| a.name.cmp(&b.name));
    entries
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
        let options = scope.options(&base, after);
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
            self.ahead = entries(&self.base, page).into();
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
