//! For tests: counting each bucket's usage from its records, as S3's calls understand them.

use std::collections::BTreeMap;

use super::error::Result;
use super::model::Backend;
use super::model::cursor::Cursor;
use super::model::names::{Kind, ObjectName};
use super::model::record::{DAY, Micros};
use super::model::time::Now;
use super::model::version::Stored;
use super::usage::of_counts;
use crate::api::attribute_bytes;
use crate::meta::{counter, record_charge};
use crate::{BucketUsage, ChunkInfo};

const KINDS: [Kind; 6] = [
    Kind::Bucket,
    Kind::Garbage,
    Kind::Current,
    Kind::Part,
    Kind::Upload,
    Kind::Version,
];

/// Returns how many of the chunk's bytes are an object's own.
fn count_version(
    usage: &mut BucketUsage,
    kind: Kind,
    chunk: ChunkInfo,
    now: Micros,
) -> Result<u64> {
    let stored = Stored::of(chunk)?;
    let version = &stored.value;
    usage.delete_markers += u64::from(version.is_marker);
    usage.versions += u64::from(!version.is_marker);
    usage.objects += u64::from(kind == Kind::Current);
    let parts_size = version.parts.as_ref().map(|parts| parts.size);
    let midnight = now / DAY * DAY;
    if version.check_not_locked(midnight, false).is_err() {
        usage.locked_bytes += parts_size.unwrap_or(stored.chunk.length);
    }
    Ok(parts_size.map_or(stored.chunk.length, |_| 0))
}

async fn recount(backend: &Backend, now: Micros) -> Result<Vec<BucketUsage>> {
    let mut buckets = BTreeMap::<String, BucketUsage>::new();
    let mut chunks = Cursor::all(backend, String::new());
    while let Some(chunk) = chunks.next_chunk().await? {
        let parsed = ObjectName::parse(&chunk.key);
        let Some((kind, name, id)) = parsed.filter(|(kind, ..)| KINDS.contains(kind)) else {
            continue;
        };
        let usage = buckets.entry(name.bucket.clone()).or_default();
        usage.name = name.bucket;
        usage.uploads += u64::from(kind == Kind::Upload);
        let charge = record_charge(chunk.key.len() + attribute_bytes(&chunk.attributes));
        let length = chunk.length;
        let own_bytes = match kind {
            Kind::Version if id.is_empty() => 0,
            Kind::Current | Kind::Version => count_version(usage, kind, chunk, now)?,
            Kind::Part => length,
            _ => 0,
        };
        usage.bytes += own_bytes;
        usage.record_bytes += charge + length - own_bytes;
    }
    Ok(buckets.into_values().collect())
}

/// Fails unless the back end's sums equal a recount. Nothing may change meanwhile.
pub(crate) async fn check_usage(backend: &Backend) -> Result<(), String> {
    let now = Now::of(backend).earlier;
    let counted = recount(backend, now)
        .await
        .map_err(|error| error.to_string())?;
    let report = backend
        .bucket_totals()
        .await
        .map_err(|error| error.to_string())?;
    // The backlog of a deleted bucket may stay for a while.
    let kept = (report.totals.iter()).filter(|(_, counts)| counts.contains_key(&counter::SIZE));
    let kept = Vec::from_iter(kept.map(|(name, counts)| of_counts(name, counts, now)));
    if report.is_exact && kept == counted {
        return Ok(());
    }
    Err(format!(
        "the usage is {report:?} or {kept:?}, and a recount gives {counted:?}"
    ))
}
