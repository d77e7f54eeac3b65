//! The header `x-amz-expiration`: when a lifecycle rule will expire an object, and which rule.

use std::time::{Duration, SystemTime};

use tokio::time::timeout;

use super::Call;
use crate::s3::model::bucket::Bucket;
use crate::s3::model::lifecycle;
use crate::s3::model::version::Version;

/// A reply goes without the header, rather than wait longer for the rules.
const READ_TIMEOUT: Duration = Duration::from_secs(1);
/// The end of the year 9999, in seconds. HTTP has no later dates.
const DATE_END: u64 = 253_402_300_800;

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
        None => timeout(READ_TIMEOUT, Box::pin(cache.read(call.backend(), bucket)))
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
