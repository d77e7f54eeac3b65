//! Reading the buckets' sizes for every put under a quota, with one query at a time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use tokio::sync::Mutex;

use super::catalog::Catalog;
use crate::Result;
use crate::meta::BucketSizes;

type Reading = Result<Arc<BucketSizes>>;

#[derive(Default)]
pub struct SizeReader {
    /// How many queries have begun.
    begun: AtomicU64,
    /// The last query that has ended, with how many had begun before it.
    last: Mutex<Option<(u64, Reading)>>,
}

impl SizeReader {
    /// The answer is to a query that began after this call. All calls that wait share one.
    pub async fn read(&self, catalog: &dyn Catalog) -> Reading {
        let too_early = self.begun.load(Ordering::SeqCst);
        let mut last = self.last.lock().await;
        if let Some((_, reading)) = last.as_ref().filter(|(number, _)| *number >= too_early) {
            return reading.clone();
        }
        let number = self.begun.fetch_add(1, Ordering::SeqCst);
        let reading = catalog.bucket_sizes().await.map(Arc::new);
        *last = Some((number, reading.clone()));
        reading
    }
}
