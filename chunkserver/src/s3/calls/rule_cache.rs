//! The lifecycle rules of recently used buckets.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use s3s::dto::LifecycleRule;

use crate::s3::model::bucket::Bucket;
use crate::s3::model::{Backend, lifecycle};

/// Of the XML from which the cached rules were decoded.
const CACHED_BYTES_MAX: u64 = 4 << 20;

type Rules = Arc<[LifecycleRule]>;

/// Spares each request a read of its bucket's rules from the drives.
#[derive(Default)]
pub(in crate::s3) struct RuleCache {
    cached: Mutex<Cached>,
    /// Makes the requests that miss the cache share one read.
    reading: tokio::sync::Mutex<()>,
}

#[derive(Default)]
struct Cached {
    /// By the key of the bucket's chunk.
    rules: HashMap<String, (crate::Version, Rules)>,
    added_bytes: u64,
}

impl RuleCache {
    pub(super) fn get(&self, bucket: &Bucket) -> Option<Rules> {
        let cached = self.cached.lock();
        let (version, rules) = cached.rules.get(&bucket.chunk.key)?;
        (*version == bucket.chunk.version).then(|| rules.clone())
    }

    pub(super) async fn read(&self, backend: &Backend, bucket: &Bucket) -> Option<Rules> {
        let _turn = self.reading.lock().await;
        if let Some(rules) = self.get(bucket) {
            return Some(rules);
        }
        let rules = Rules::from(lifecycle::read(backend, bucket).await.ok()?);
        let mut cached = self.cached.lock();
        if cached.added_bytes + bucket.chunk.length > CACHED_BYTES_MAX {
            *cached = Cached::default();
        }
        cached.added_bytes += bucket.chunk.length;
        let entry = (bucket.chunk.version, rules.clone());
        cached.rules.insert(bucket.chunk.key.clone(), entry);
        Some(rules)
    }
}
