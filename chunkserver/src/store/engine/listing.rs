//! Ranges of keys, as the index and the journal together have them.

use super::state::Engine;
use crate::ChunkInfo;
use crate::format::Slot;
use crate::meta::{KeyRange, Listing, Next};
use crate::store::chunk::Chunk;
use crate::store::index::{Encoded, Fetched, Unread};
use crate::store::journal::View;

pub enum Found<'a> {
    Durable(Encoded),
    Pending(&'a Chunk),
}

impl Engine {
    fn durable_in<'a>(
        &'a self,
        slot: Slot,
        range: &'a KeyRange,
        fetched: &'a Fetched,
    ) -> impl Iterator<Item = Result<Encoded, Unread>> {
        let from = (slot, Encoded::of_key(&range.start));
        let listed = self.index.listed(from, range.end.as_deref(), fetched);
        listed.map(|listed| Ok(listed?.1))
    }

    /// The chunks of a range in a view, in key order. Nothing counts after an error.
    pub fn chunks_in_range<'a>(
        &'a self,
        range: &'a KeyRange,
        view: View,
        fetched: &'a Fetched,
    ) -> impl Iterator<Item = Result<Found<'a>, Unread>> + use<'a> {
        let mut durable = self.durable_in(Slot::ALL, range, fetched).peekable();
        let pending = self.journal.keys_from(&range.start);
        let mut pending = pending.take_while(|key| range.contains(key)).peekable();
        let merged = std::iter::from_fn(move || {
            let key = pending.next_if(|key| match durable.peek() {
                Some(Ok(chunk)) => key.as_bytes() <= chunk.key_bytes(),
                Some(Err(_)) => false,
                None => true,
            });
            let Some(key) = key else {
                return Some(Some(durable.next()?.map(Found::Durable)));
            };
            let stored = durable.next_if(|chunk| chunk.as_ref().is_ok_and(|own| own.key() == key));
            Some(match self.journal.newest_in(key, view) {
                Some(entry) => entry.chunk().map(|chunk| Ok(Found::Pending(chunk))),
                None => stored.map(|chunk| chunk.map(Found::Durable)),
            })
        });
        merged.flatten()
    }

    /// The first key of a range, durable or not.
    pub fn first_key(&self, range: &KeyRange, fetched: &Fetched) -> Result<Option<String>, Unread> {
        let first = self.chunks_in_range(range, View::Writers, fetched).next();
        Ok(first.transpose()?.map(|found| found.key().into()))
    }

    /// Fills a page from the chunks of a range, and moves the range's start past those that it is
    /// done with. Each common prefix costs one search, however many keys it has. For a key that is
    /// to be left out, `skip` gives the key to go on from.
    pub(super) fn list_skipping(
        &self,
        listing: &mut Listing<'_>,
        range: &mut KeyRange,
        fetched: &Fetched,
        skip: impl Fn(&str) -> Option<String>,
    ) -> Result<(), Unread> {
        loop {
            let listed: Box<dyn Iterator<Item = _>> = match listing.is_lost_only() {
                true => Box::new(
                    (self.durable_in(Slot::LOST, range, fetched))
                        .map(|chunk| chunk.map(Found::Durable)),
                ),
                false => Box::new(self.chunks_in_range(range, View::Readers, fetched)),
            };
            let mut offers = listed.map(|found| {
                let found = found?;
                Ok(match skip(found.key()) {
                    Some(next) => Next::From(next),
                    None => listing.offer(found.key(), || found.info()),
                })
            });
            let next: Option<Result<_, Unread>> =
                offers.find(|next| !matches!(next, Ok(Next::Following)));
            drop(offers);
            match next {
                Some(Ok(Next::From(key))) => range.start = key,
                Some(Err(unread)) => {
                    range.start = unread.from.1.key().into();
                    return Err(unread);
                }
                _ => return Ok(()),
            }
        }
    }
}

impl Found<'_> {
    pub fn key(&self) -> &str {
        match self {
            Self::Durable(chunk) => chunk.key(),
            Self::Pending(chunk) => &chunk.key,
        }
    }

    fn info(&self) -> ChunkInfo {
        match self {
            Self::Durable(chunk) => chunk.decode().into_info(),
            Self::Pending(chunk) => chunk.without_extents().into_info(),
        }
    }
}
