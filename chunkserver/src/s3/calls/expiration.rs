//! The header `x-amz-expiration`: when a lifecycle rule will expire an object, and which rule.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use s3s::dto::LifecycleRule;
use tokio::time::timeout;

use super::Call;
use crate::s3::model::bucket::Bucket;
use crate::s3::model::lifecycle;
use crate::s3::model::version::Version;

/// Of the XML from which the cached rules were decoded.
const CACHED_BYTES_MAX: u64 = 4 << 20;
/// A reply goes without the header, rather than wait longer for the rules.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
/// The end of the year 9999, in seconds. HTTP has no later dates.
const DATE_END: u64 = 253_402_300_800;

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
    fn get(&self, bucket: &Bucket) -> Option<Rules> {
        let cached = self.cached.lock();
        let (version, rules) = cached.rules.get(&bucket.chunk.key)?;
        (*version == bucket.chunk.version).then(|| rules.clone())
    }

    async fn read(&self, call: &Call, bucket: &Bucket) -> Option<Rules> {
        let _turn = self.reading.lock().await;
        if let Some(rules) = self.get(bucket) {
            return Some(rules);
        }
        let rules = Rules::from(lifecycle::read(call.backend(), bucket).await.ok()?);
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

/// The header for the current version of `key`, if a rule will expire it. The header is only a
/// hint, so rules that cannot be read fail no request.
pub(super) async fn header(
    call: &Call,
    bucket: &Bucket,
    key: &str,
    version: &Version,
    size: u64,
) -> Option<String> {
    if bucket.chunk.length == 0 {
        return None;
    }
    let cache = &call.context.rule_cache;
    let rules = match cache.get(bucket) {
        Some(rules) => rules,
        None => timeout(READ_TIMEOUT, Box::pin(cache.read(call, bucket)))
            .await
            .ok()??,
    };
    let (time, rule) = lifecycle::Rules::enabled(&rules).first_expiry(key, version, size)?;
    let since_1970 = Duration::from_micros(time.try_into().ok()?);
    let date = (since_1970.as_secs() < DATE_END)
        .then(|| httpdate::fmt_http_date(SystemTime::UNIX_EPOCH + since_1970))?;
    let id = urlencoding::encode(rule.id.as_deref().unwrap_or_default());
    Some(format!("expiry-date=\"{date}\", rule-id=\"{id}\""))
}
