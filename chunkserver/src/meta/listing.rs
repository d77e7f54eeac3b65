//! Filling one page of a listing from chunks in key order.

use super::key_range::{KeyRange, after_all_of};
use crate::api::Namespace;
use crate::{ChunkInfo, ListOptions, Page};

pub struct Listing<'a> {
    namespace: Namespace,
    options: &'a ListOptions,
    pub page: Page,
}

/// Which chunk a listing wants next.
pub enum Next {
    Following,
    /// The first from this key on. A common prefix covers those before it.
    From(String),
    Done,
}

impl<'a> Listing<'a> {
    pub fn new(namespace: Namespace, options: &'a ListOptions) -> Self {
        Self {
            namespace,
            options,
            page: Page::default(),
        }
    }

    pub fn is_lost_only(&self) -> bool {
        self.options.lost_only
    }

    /// The keys to offer.
    pub fn range(&self) -> KeyRange {
        let prefix = &self.options.prefix;
        let after = self.options.start_after.as_deref();
        let mut range = KeyRange::new(self.namespace, prefix);
        // The lost chunks of both namespaces are listed, or an operator would never learn of some.
        if self.options.lost_only {
            range.start = KeyRange::new(Namespace::Private, prefix).start;
        }
        range = range.after(after);
        match after
            .and_then(|after| self.common_prefix(after))
            .map(after_all_of)
        {
            Some(Some(next)) => range.start = range.start.max(next),
            Some(None) => range.end = Some(range.start.clone()),
            None => {}
        }
        range
    }

    fn common_prefix<'k>(&self, key: &'k str) -> Option<&'k str> {
        let ListOptions {
            prefix, delimiter, ..
        } = self.options;
        let rest = key.strip_prefix(prefix).filter(|_| !delimiter.is_empty())?;
        Some(&key[..prefix.len() + rest.find(delimiter)? + delimiter.len()])
    }

    /// Takes the next key of the range. `describe` is called only if the page shows the chunk.
    pub fn offer(&mut self, key: &str, describe: impl FnOnce() -> ChunkInfo) -> Next {
        let common = self.common_prefix(key);
        let page = &mut self.page;
        if common.is_none() || common != page.prefixes.last().map(String::as_str) {
            if page.chunks.len() + page.prefixes.len() == self.options.limit {
                page.truncated = true;
                return Next::Done;
            }
            page.prefixes.extend(common.map(String::from));
        }
        if let Some(common) = common {
            return after_all_of(common).map_or(Next::Done, Next::From);
        }
        let mut chunk = describe();
        if Namespace::of(key) != self.namespace {
            chunk.attributes.clear();
        }
        page.chunks.push(chunk);
        Next::Following
    }
}
