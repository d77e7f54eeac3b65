//! Ranges of keys, as the catalog and the journal together have them.

use super::state::Engine;
use crate::api::Namespace;
use crate::store::catalog::Encoded;
use crate::store::chunk::Chunk;
use crate::store::journal::View;
use crate::{ListOptions, Page};

/// The keys of a namespace that start with a prefix.
#[derive(Clone, Copy)]
pub struct KeyRange<'a> {
    pub namespace: Namespace,
    pub prefix: &'a str,
}

impl KeyRange<'_> {
    /// The least key of the range that could come after `after`.
    pub fn start(self, after: Option<&str>) -> String {
        let next = after.map(|after| format!("{after}\0")).unwrap_or_default();
        next.as_str()
            .max(self.prefix)
            .max(self.namespace.start())
            .into()
    }

    pub fn contains(self, key: &str) -> bool {
        key.starts_with(self.prefix) && Namespace::of(key) == self.namespace
    }
}

#[derive(Clone, Copy)]
pub enum Found<'a> {
    Durable(Encoded<'a>),
    Pending(&'a Chunk),
}

/// The least text that is greater than all which start with `prefix`, if there is any.
fn after_all_of(prefix: &str) -> Option<String> {
    let mut text = String::from(prefix);
    loop {
        if let Some(next) = (text.pop()?..=char::MAX).nth(1) {
            text.push(next);
            return Some(text);
        }
    }
}

impl Engine {
    /// The chunks of a range in a view, in key order, from the key `start` on.
    pub fn chunks_in_range<'a>(
        &'a self,
        range: KeyRange<'a>,
        start: &str,
        view: View,
    ) -> impl Iterator<Item = (&'a str, Found<'a>)> + use<'a> {
        let mut durable = self.catalog.chunks_from(start).peekable();
        let mut pending = self.journal.keys_from(start).peekable();
        let merged = std::iter::from_fn(move || {
            let heads = [
                durable.peek().map(|chunk| chunk.key()),
                pending.peek().copied(),
            ];
            let key = heads
                .into_iter()
                .flatten()
                .min()
                .filter(|key| range.contains(key))?;
            let stored = durable
                .next_if(|chunk| chunk.key() == key)
                .map(Found::Durable);
            let entry = pending
                .next_if_eq(&key)
                .and_then(|key| self.journal.newest_in(key, view));
            let found = entry.map_or(stored, |entry| entry.chunk().map(Found::Pending));
            Some(found.map(|found| (key, found)))
        });
        merged.flatten()
    }

    /// One page. Each common prefix costs one search, however many keys it has.
    pub fn list(&self, namespace: Namespace, options: &ListOptions) -> Page {
        let (prefix, after) = (options.prefix.as_str(), options.start_after.as_deref());
        let range = KeyRange { namespace, prefix };
        // The lost chunks of both namespaces are listed, or an operator would never learn of some.
        let start = match options.lost_only {
            true => KeyRange {
                namespace: Namespace::Private,
                prefix,
            }
            .start(after),
            false => range.start(after),
        };
        let (mut page, mut next) = (Page::default(), Some(start));
        while let Some(start) = next.take() {
            for (key, found) in self.listed_from(range, &start, options.lost_only) {
                let delimiter = Some(&options.delimiter).filter(|delimiter| !delimiter.is_empty());
                let common = delimiter.and_then(|delimiter| {
                    let at = key[prefix.len()..].find(delimiter)?;
                    Some(&key[..prefix.len() + at + delimiter.len()])
                });
                let is_new = common.is_none() || common > after;
                if is_new && page.chunks.len() + page.prefixes.len() == options.limit {
                    page.truncated = true;
                    break;
                } else if let Some(common) = common {
                    page.prefixes.extend(is_new.then(|| common.into()));
                    next = after_all_of(common);
                    break;
                }
                let mut chunk = match found {
                    Found::Durable(chunk) => chunk.decode().into_info(),
                    Found::Pending(chunk) => chunk.without_extents().into_info(),
                };
                chunk.attributes.retain(|_, _| range.contains(key));
                page.chunks.push(chunk);
            }
        }
        page
    }

    fn listed_from<'a>(
        &'a self,
        range: KeyRange<'a>,
        start: &str,
        lost_only: bool,
    ) -> Box<dyn Iterator<Item = (&'a str, Found<'a>)> + 'a> {
        if !lost_only {
            return Box::new(self.chunks_in_range(range, start, View::Readers));
        }
        let keys = self
            .catalog
            .lost_keys_from(start)
            .take_while(move |key| key.starts_with(range.prefix));
        let chunks = keys.filter_map(|key| self.catalog.chunks_from(key).next());
        Box::new(chunks.map(|chunk| (chunk.key(), Found::Durable(chunk))))
    }
}

#[cfg(test)]
mod tests {
    use super::after_all_of;

    #[test]
    fn the_text_after_a_prefix_passes_over_surrogates_and_the_last_character() {
        assert_eq!(after_all_of("a/").unwrap(), "a0");
        assert_eq!(after_all_of("a\u{d7ff}").unwrap(), "a\u{e000}");
        assert_eq!(after_all_of("a\u{10ffff}").unwrap(), "b");
        assert_eq!(after_all_of("\u{10ffff}"), None);
    }
}
