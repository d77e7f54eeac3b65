//! Ranges of keys, as the index and the journal together have them.

use super::state::Engine;
use crate::api::Namespace;
use crate::meta::{KeyRange, Listing, Next};
use crate::store::chunk::Chunk;
use crate::store::index::Encoded;
use crate::store::journal::View;
use crate::{ChunkInfo, ListOptions, Page};

#[derive(Clone, Copy)]
pub enum Found<'a> {
    Durable(Encoded<'a>),
    Pending(&'a Chunk),
}

impl Engine {
    /// The chunks of a range in a view, in key order.
    pub fn chunks_in_range<'a>(
        &'a self,
        range: &'a KeyRange,
        view: View,
    ) -> impl Iterator<Item = (&'a str, Found<'a>)> + use<'a> {
        let mut durable = self.index.chunks_from(&range.start).peekable();
        let mut pending = self.journal.keys_from(&range.start).peekable();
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

    /// The first key of a range, durable or not.
    pub fn first_key(&self, range: &KeyRange) -> Option<String> {
        let (key, _) = self.chunks_in_range(range, View::Writers).next()?;
        Some(key.into())
    }

    /// One page. Each common prefix costs one search, however many keys it has.
    pub fn list(&self, namespace: Namespace, options: &ListOptions) -> Page {
        self.list_skipping(namespace, options, |_| None)
    }

    /// One page without some keys. For each of those, `skip` gives the key to go on from.
    pub(super) fn list_skipping(
        &self,
        namespace: Namespace,
        options: &ListOptions,
        skip: impl Fn(&str) -> Option<String>,
    ) -> Page {
        let mut listing = Listing::new(namespace, options);
        let mut range = listing.range();
        loop {
            let mut offers =
                (self.listed(&range, options.lost_only)).map(|(key, found)| match skip(key) {
                    Some(next) => Next::From(next),
                    None => listing.offer(key, || found.into_info()),
                });
            let next = offers.find(|next| !matches!(next, Next::Following));
            drop(offers);
            match next {
                Some(Next::From(key)) => range.start = key,
                _ => return listing.page,
            }
        }
    }

    fn listed<'a>(
        &'a self,
        range: &'a KeyRange,
        lost_only: bool,
    ) -> Box<dyn Iterator<Item = (&'a str, Found<'a>)> + 'a> {
        if !lost_only {
            return Box::new(self.chunks_in_range(range, View::Readers));
        }
        let keys = (self.index.lost_keys_from(&range.start)).take_while(|key| range.contains(key));
        let chunks = keys.filter_map(|key| self.index.chunks_from(key).next());
        Box::new(chunks.map(|chunk| (chunk.key(), Found::Durable(chunk))))
    }
}

impl Found<'_> {
    fn into_info(self) -> ChunkInfo {
        match self {
            Self::Durable(chunk) => chunk.decode().into_info(),
            Self::Pending(chunk) => chunk.without_extents().into_info(),
        }
    }
}
