//! Lifecycle rules, and the pass that expires objects, old versions and uploads by them.

use futures::future::try_join_all;
use s3s::dto::{BucketLifecycleConfiguration, LifecycleRule, Tag};
use s3s::xml::{self, Deserialize, Serialize};

use super::Backend;
use super::bucket::Bucket;
use super::cursor::{Cursor, Listed, Scope, Versions};
use super::history::{Content, History, Stored};
use super::names::{self, Kind, ObjectName};
use super::record::{DAY, Micros, micros_of};
use super::upload::{self, Upload};
use super::version::Version;
use crate::s3::error::{Refusal, Result};
use crate::{Batch, GetOptions};

/// About this many versions are expired together, and share their flushes.
const VERSIONS_AT_ONCE: usize = 256;

/// The rules are kept as the XML of S3's own call.
pub fn encode(rules: Vec<LifecycleRule>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let written =
        BucketLifecycleConfiguration { rules }.serialize(&mut xml::Serializer::new(&mut bytes));
    written.expect("a vector takes any XML");
    bytes
}

pub async fn read(backend: &Backend, bucket: &Bucket) -> Result<Vec<LifecycleRule>> {
    if bucket.chunk_length == 0 {
        return Ok(Vec::new());
    }
    let bytes = backend
        .get(
            &bucket.chunk_key,
            GetOptions::new().if_version(bucket.chunk_version),
        )
        .await?;
    let decoded = BucketLifecycleConfiguration::deserialize(&mut xml::Deserializer::new(&bytes));
    Ok(decoded
        .map_err(|error| refusal!(InternalError, "the lifecycle rules cannot be read: {error}"))?
        .rules)
}

/// Which objects a rule is for, from any of the three places in which it may say so.
pub struct Filter<'a> {
    pub prefix: &'a str,
    pub tags: Vec<&'a Tag>,
    pub larger_than: Option<i64>,
    pub smaller_than: Option<i64>,
}

impl<'a> Filter<'a> {
    pub fn of(rule: &'a LifecycleRule) -> Self {
        let filter = rule.filter.as_ref();
        let and = filter.and_then(|filter| filter.and.as_ref());
        let prefixes = [
            rule.prefix.as_ref(),
            filter.and_then(|filter| filter.prefix.as_ref()),
            and.and_then(|and| and.prefix.as_ref()),
        ];
        let tags = and.into_iter().flat_map(|and| and.tags.iter().flatten());
        Self {
            prefix: prefixes
                .into_iter()
                .flatten()
                .next()
                .map_or("", String::as_str),
            tags: tags
                .chain(filter.and_then(|filter| filter.tag.as_ref()))
                .collect(),
            larger_than: filter
                .and_then(|filter| filter.object_size_greater_than)
                .or(and.and_then(|and| and.object_size_greater_than)),
            smaller_than: filter
                .and_then(|filter| filter.object_size_less_than)
                .or(and.and_then(|and| and.object_size_less_than)),
        }
    }

    fn matches(&self, key: &str, version: &Version, size: u64) -> bool {
        let has = |tag: &&Tag| {
            let value = tag.key.as_ref().and_then(|name| version.tags.get(name));
            value.is_some_and(|value| value == tag.value.as_deref().unwrap_or_default())
        };
        let size = size as i64;
        key.starts_with(self.prefix)
            && self.tags.iter().all(has)
            && self.larger_than.is_none_or(|limit| size > limit)
            && self.smaller_than.is_none_or(|limit| size < limit)
    }
}

/// As in S3, a period ends at the first midnight in UTC after its days have passed.
fn period_end(since: Micros, days: i32) -> Micros {
    ((since + DAY - 1) / DAY + Micros::from(days)).saturating_mul(DAY)
}

/// When the rules expire an object if it stays current, and which of them does.
pub fn first_expiry<'a>(
    rules: &'a [LifecycleRule],
    key: &str,
    version: &Version,
    size: u64,
) -> Option<(Micros, &'a LifecycleRule)> {
    let expiries = rules.iter().filter_map(|rule| {
        let expiration = rule.expiration.as_ref()?;
        let after_days = expiration
            .days
            .map(|days| period_end(version.created(), days));
        let time = after_days.or(expiration.date.clone().map(micros_of))?;
        let applies =
            rule.status.as_str() == "Enabled" && Filter::of(rule).matches(key, version, size);
        applies.then_some((time, rule))
    });
    expiries.min_by_key(|&(time, _)| time)
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Expiry {
    Older,
    Current,
    /// A delete marker with no version behind it. It comes last, once those have gone.
    LoneMarker,
}

struct Pass<'a> {
    backend: &'a Backend,
    name: &'a str,
    bucket: &'a Bucket,
    rules: Vec<(&'a LifecycleRule, Filter<'a>)>,
    now: Micros,
}

/// Applies the rules of every bucket as of `now`. A bucket that fails holds up no other.
pub async fn expire_all(backend: &Backend, now: Micros) -> Result<()> {
    let (mut buckets, mut outcome) = (Cursor::all(backend, Kind::Bucket.prefix()), Ok(()));
    while let Some(entry) = buckets.next().await? {
        if let Some(chunk) = entry.chunk.filter(|chunk| chunk.length > 0) {
            outcome = expire(backend, &entry.name, &Bucket::of(chunk)?, now)
                .await
                .and(outcome);
        }
    }
    outcome
}

async fn expire(backend: &Backend, name: &str, bucket: &Bucket, now: Micros) -> Result<()> {
    let rules = read(backend, bucket).await?;
    let enabled = rules
        .iter()
        .filter(|rule| rule.status.as_str() == "Enabled");
    let pass = Pass {
        backend,
        name,
        bucket,
        rules: enabled.map(|rule| (rule, Filter::of(rule))).collect(),
        now,
    };
    pass.abort_uploads().await?;
    let expiring = pass.rules.iter().filter(|(rule, _)| {
        rule.expiration.is_some() || rule.noncurrent_version_expiration.is_some()
    });
    let mut prefixes: Vec<_> = expiring.map(|(_, filter)| filter.prefix).collect();
    prefixes.sort_unstable();
    prefixes.dedup_by(|longer, kept| longer.starts_with(*kept));
    for prefix in prefixes {
        pass.expire_versions(prefix).await?;
    }
    Ok(())
}

impl Pass<'_> {
    fn has_passed(&self, since: Micros, days: Option<i32>) -> bool {
        days.is_some_and(|days| period_end(since, days) <= self.now)
    }

    async fn abort_uploads(&self) -> Result<()> {
        let mut uploads = Cursor::all(self.backend, Kind::Upload.prefix_in(self.name));
        while let Some(entry) = uploads.next().await? {
            let (key, id) = names::split_id(&entry.name);
            let is_due = self.rules.iter().any(|(rule, filter)| {
                let days = rule
                    .abort_incomplete_multipart_upload
                    .as_ref()
                    .and_then(|abort| abort.days_after_initiation);
                key.starts_with(filter.prefix) && self.has_passed(upload::initiated(&id), days)
            });
            if let Some(chunk) = entry.chunk.filter(|_| is_due) {
                match Upload::of(chunk)?
                    .abort(self.backend, self.bucket.check(Batch::new()))
                    .await
                {
                    Err(refusal) if refusal.is_race() => continue,
                    aborted => aborted?,
                }
                tracing::info!(
                    bucket = self.name,
                    key,
                    upload_id = id,
                    "a lifecycle rule has aborted an upload"
                );
            }
        }
        Ok(())
    }

    /// `successor` is when the next newer version was made, and how many noncurrent ones are newer.
    fn expiry(
        &self,
        key: &str,
        stored: &Stored,
        successor: Option<(Micros, i32)>,
    ) -> Option<Expiry> {
        let mut rules = self
            .rules
            .iter()
            .filter(|(_, filter)| filter.matches(key, &stored.value, stored.size()));
        rules.find_map(|(rule, _)| {
            if let Some((since, newer)) = successor {
                let rule = rule.noncurrent_version_expiration.as_ref()?;
                let is_kept = newer < rule.newer_noncurrent_versions.unwrap_or(0);
                return (!is_kept && self.has_passed(since, rule.noncurrent_days))
                    .then_some(Expiry::Older);
            }
            let rule = rule.expiration.as_ref()?;
            let is_due = self.has_passed(stored.value.created(), rule.days)
                || rule
                    .date
                    .clone()
                    .is_some_and(|date| micros_of(date) <= self.now);
            match stored.value.is_marker {
                true => (is_due || rule.expired_object_delete_marker == Some(true))
                    .then_some(Expiry::LoneMarker),
                false => is_due.then_some(Expiry::Current),
            }
        })
    }

    async fn expire_versions(&self, prefix: &str) -> Result<()> {
        let mut versions = Versions::new(
            self.backend,
            self.name,
            Scope {
                prefix,
                delimiter: "",
            },
            "",
            None,
        )
        .await?;
        let (mut due, mut successor) = (Vec::new(), None);
        while let Some(Listed {
            key,
            stored: Some(stored),
            is_latest,
        }) = versions.next().await?
        {
            successor.take_if(|_| is_latest);
            if due.len()
                >= if is_latest {
                    VERSIONS_AT_ONCE
                } else {
                    4 * VERSIONS_AT_ONCE
                }
            {
                self.expire_due(std::mem::take(&mut due)).await?;
            }
            let expiry = self.expiry(&key, &stored, successor);
            successor = Some((
                stored.value.created(),
                successor.map_or(0, |(_, newer)| newer + 1),
            ));
            due.extend(expiry.map(|expiry| (key, expiry, stored)));
        }
        self.expire_due(due).await
    }

    /// Different keys go at once, and the versions of one key in turn.
    async fn expire_due(&self, mut due: Vec<(String, Expiry, Stored)>) -> Result<()> {
        due.sort_by(|a, b| (&a.0, a.1).cmp(&(&b.0, b.1)));
        let keys: Vec<_> = due
            .chunk_by(|a, b| a.0 == b.0)
            .map(|versions| self.expire_key(versions))
            .collect();
        try_join_all(keys).await.map(drop)
    }

    async fn expire_key(&self, versions: &[(String, Expiry, Stored)]) -> Result<()> {
        for (key, expiry, stored) in versions {
            let history = History::load(self.backend, &ObjectName::new(self.name, key)?).await?;
            if history.bucket.chunk_version != self.bucket.chunk_version {
                return Err(Refusal::race());
            }
            let is_latest = history
                .latest()
                .is_some_and(|latest| latest.chunk_version == stored.chunk_version);
            let is_locked = stored.value.check_not_locked(self.now, false).is_err();
            let outcome = match expiry {
                Expiry::Current if is_latest => history
                    .add(self.backend, Version::marker(), Content::None, Batch::new())
                    .await
                    .map(drop),
                Expiry::Older if !is_latest && !is_locked => {
                    history.remove(self.backend, stored, self.now, false).await
                }
                Expiry::LoneMarker if is_latest && history.has_only_a_marker() => {
                    history.remove(self.backend, stored, self.now, false).await
                }
                _ => continue,
            };
            match outcome {
                // The version has changed since it was listed, so the next pass judges it anew.
                Err(refusal) if refusal.is_race() => continue,
                outcome => outcome?,
            }
            tracing::info!(
                bucket = self.name,
                key,
                version_id = stored.value.public_id(),
                "a lifecycle rule has expired a version"
            );
        }
        Ok(())
    }
}
