//! Listing pages of chunks, each as of one instant.

use std::sync::Arc;

use super::engine::{ClusterKeys, Engine};
use super::index::{Fetched, Unread};
use super::pages::RangeReader;
use super::shared::Shared;
use crate::api::Namespace;
use crate::meta::{KeyRange, Listing};
use crate::{ListOptions, Page, Result};

/// Some listings, each with the keys that it has yet to look at. It has no range once it is done.
struct Listings<'a>(Vec<(Listing<'a>, Option<KeyRange>)>);

impl<'a> Listings<'a> {
    fn new(namespace: Namespace, listings: &'a [ListOptions]) -> Self {
        let begin = |options| {
            let listing = Listing::new(namespace, options);
            let range = listing.range();
            (listing, Some(range))
        };
        Self(listings.iter().map(begin).collect())
    }

    fn go_on(
        &mut self,
        engine: &Engine,
        keys: ClusterKeys,
        fetched: &Fetched,
    ) -> Result<(), Unread> {
        for (listing, rest) in &mut self.0 {
            if let Some(range) = rest {
                engine.list_unguarded(listing, range, keys, fetched)?;
                *rest = None;
            }
        }
        Ok(())
    }

    fn into_pages(self) -> Vec<Page> {
        self.0
            .into_iter()
            .map(|(listing, _)| listing.page)
            .collect()
    }
}

/// The pages are all of the same instant.
pub async fn list(
    shared: &Arc<Shared>,
    namespace: Namespace,
    keys: ClusterKeys,
    listings: &[ListOptions],
) -> Result<Vec<Page>> {
    // A delimiter may pass over all but the first of the chunks that are read.
    let plain = listings
        .iter()
        .filter(|options| options.delimiter.is_empty());
    let wanted = plain.map(|options| options.limit.saturating_add(1)).max();
    let mut reader = RangeReader::new(shared, wanted.unwrap_or(0));

    // The first pass goes on where it was held up, so it finds all that has to be read in linear time.
    let mut first = Listings::new(namespace, listings);
    let mut steps = 0;
    let pass = reader.step(|engine, fetched| {
        steps += 1;
        first.go_on(engine, keys, fetched)
    });
    pass.await?;
    if steps == 1 {
        return Ok(first.into_pages());
    }
    let at_once = |engine: &mut Engine, fetched: &Fetched| {
        let mut again = Listings::new(namespace, listings);
        again.go_on(engine, keys, fetched)?;
        Ok(again.into_pages())
    };
    reader.step(at_once).await
}
