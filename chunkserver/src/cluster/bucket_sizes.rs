//! Reading the buckets' sizes for every put under a quota, with one query at a time for each prefix.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Weak};

use tokio::sync::Mutex;

use super::catalog::Catalog;
use crate::Result;
use crate::meta::BucketSizes;

type Reading = Result<Arc<BucketSizes>>;

/// Has an entry for each prefix that a call is waiting for.
#[derive(Default)]
pub struct SizeReader(parking_lot::Mutex<BTreeMap<String, Weak<Queries>>>);

/// The queries for one prefix.
#[derive(Default)]
struct Queries {
    /// How many have begun.
    begun: AtomicU64,
    /// The last that has ended, with how many had begun before it.
    last: Mutex<Option<(u64, Reading)>>,
}

impl SizeReader {
    /// The answer is to a query that began after this call. All calls that wait with the same
    /// prefix share one.
    pub async fn read(&self, catalog: &dyn Catalog, prefix: &str) -> Result<BucketSizes> {
        let queries = self.queries(prefix);
        let sizes = queries.read(catalog, prefix).await?;
        drop(queries);
        Ok(Arc::unwrap_or_clone(sizes))
    }

    fn queries(&self, prefix: &str) -> Arc<Queries> {
        let mut by_prefix = self.0.lock();
        if let Some(queries) = by_prefix.get(prefix).and_then(Weak::upgrade) {
            return queries;
        }
        by_prefix.retain(|_, queries| queries.strong_count() > 0);
        let queries = Arc::new(Queries::default());
        by_prefix.insert(prefix.into(), Arc::downgrade(&queries));
        queries
    }
}

impl Queries {
    async fn read(&self, catalog: &dyn Catalog, prefix: &str) -> Reading {
        let too_early = self.begun.load(Ordering::SeqCst);
        let mut last = self.last.lock().await;
        if let Some((_, reading)) = last.as_ref().filter(|(number, _)| *number >= too_early) {
            return reading.clone();
        }
        let number = self.begun.fetch_add(1, Ordering::SeqCst);
        let reading = catalog.bucket_sizes(prefix).await.map(Arc::new);
        *last = Some((number, reading.clone()));
        reading
    }
}
