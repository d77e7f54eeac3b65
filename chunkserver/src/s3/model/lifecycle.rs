//! A bucket's lifecycle rules, and what they expire when.

use s3s::dto::{BucketLifecycleConfiguration, ExpirationStatus, LifecycleRule, Tag};
use s3s::xml::{self, Deserialize, Serialize};

use super::Backend;
use super::bucket::Bucket;
use super::record::{DAY, Micros, micros_of};
use super::upload;
use super::version::{Stored, Version};
use crate::GetOptions;
use crate::s3::error::Result;

/// The rules are kept as the XML of S3's own call.
pub fn encode(rules: Vec<LifecycleRule>) -> Vec<u8> {
    let mut bytes = Vec::new();
    let written =
        BucketLifecycleConfiguration { rules }.serialize(&mut xml::Serializer::new(&mut bytes));
    written.expect("a vector takes any XML");
    bytes
}

pub async fn read(backend: &Backend, bucket: &Bucket) -> Result<Vec<LifecycleRule>> {
    if bucket.chunk.length == 0 {
        return Ok(Vec::new());
    }
    bucket.check_readable()?;
    let options = GetOptions::new().if_version(bucket.chunk.version);
    let bytes = backend.get(&bucket.chunk.key, options).await?;
    let decoded = BucketLifecycleConfiguration::deserialize(&mut xml::Deserializer::new(&bytes));
    let mut rules = decoded
        .map_err(|error| refusal!(InternalError, "the lifecycle rules cannot be read: {error}"))?
        .rules;
    if bucket.value.are_rules_disabled {
        for rule in &mut rules {
            rule.status = ExpirationStatus::from_static(ExpirationStatus::DISABLED);
        }
    }
    Ok(rules)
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
        let direct = rule.prefix.as_deref();
        let prefix = direct
            .or(filter.and_then(|filter| filter.prefix.as_deref()))
            .or(and.and_then(|and| and.prefix.as_deref()));
        let tags = and.into_iter().flat_map(|and| and.tags.iter().flatten());
        Self {
            prefix: prefix.unwrap_or_default(),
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Expiry {
    Older,
    Current,
    /// A delete marker, which goes if no version is behind it.
    LoneMarker,
}

/// What has replaced a noncurrent version.
#[derive(Clone, Copy)]
pub struct Successor {
    /// When the next newer version was made.
    pub created: Micros,
    /// The time by which it sorts, which may lie in the future.
    pub place: Micros,
    /// How many noncurrent versions are newer.
    pub newer_noncurrent: i32,
}

/// The rules of a bucket that are in force.
pub struct Rules<'a>(Vec<(&'a LifecycleRule, Filter<'a>)>);

impl<'a> Rules<'a> {
    pub fn enabled(rules: &'a [LifecycleRule]) -> Self {
        let is_enabled = |rule: &&LifecycleRule| rule.status.as_str() == ExpirationStatus::ENABLED;
        let enabled = rules.iter().filter(is_enabled);
        Self(enabled.map(|rule| (rule, Filter::of(rule))).collect())
    }

    /// The prefixes under which versions may expire. None starts with another.
    pub fn prefixes(&self) -> Vec<&'a str> {
        let expiring = self.0.iter().filter(|(rule, _)| {
            rule.expiration.is_some() || rule.noncurrent_version_expiration.is_some()
        });
        let mut prefixes: Vec<_> = expiring.map(|(_, filter)| filter.prefix).collect();
        prefixes.sort_unstable();
        prefixes.dedup_by(|longer, kept| longer.starts_with(*kept));
        prefixes
    }

    /// Whether the upload `id` of `key` is to be aborted at the time `now`.
    pub fn abort(&self, key: &str, id: &str, now: Micros) -> bool {
        self.0.iter().any(|(rule, filter)| {
            let abort = rule.abort_incomplete_multipart_upload.as_ref();
            let days = abort.and_then(|abort| abort.days_after_initiation);
            key.starts_with(filter.prefix)
                && days.is_some_and(|days| period_end(upload::initiated(id), days) <= now)
        })
    }

    fn matching(
        &self,
        key: &str,
        version: &Version,
        size: u64,
    ) -> impl Iterator<Item = &'a LifecycleRule> {
        let rules = self.0.iter();
        let matching = rules.filter(move |(_, filter)| filter.matches(key, version, size));
        matching.map(|&(rule, _)| rule)
    }

    /// When a version expires if it stays the newest, and by which rule.
    pub fn first_expiry(
        &self,
        key: &str,
        version: &Version,
        size: u64,
    ) -> Option<(Micros, &'a LifecycleRule)> {
        let expiries = self.matching(key, version, size).filter_map(|rule| {
            let expiration = rule.expiration.as_ref()?;
            if version.is_marker && expiration.expired_object_delete_marker == Some(true) {
                return Some((Micros::MIN, rule));
            }
            let days = expiration.days;
            let after_days = days.map(|days| period_end(version.created(), days));
            Some((after_days.or(expiration.date.clone().map(micros_of))?, rule))
        });
        expiries.min_by_key(|&(time, _)| time)
    }

    /// Whether the newest version of a key would be gone at the time `now`, had it got its delete
    /// marker when that was due. No time counts before its record or its bucket's last changed.
    pub fn is_overdue(&self, bucket: &Bucket, key: &str, stored: &Stored, now: Micros) -> bool {
        let due = self.first_expiry(key, &stored.value, stored.size());
        let marker = due.map(|(due, _)| Successor {
            created: (due.max(bucket.changed()).max(stored.changed())).saturating_add(1),
            place: due,
            newer_noncurrent: 0,
        });
        marker.is_some()
            && !stored.value.is_marker
            && self.expiry(key, stored, marker, now).is_some()
    }

    /// What is to become of a version at the time `now`. The newest has no `successor`.
    pub fn expiry(
        &self,
        key: &str,
        stored: &Stored,
        successor: Option<Successor>,
        now: Micros,
    ) -> Option<Expiry> {
        let version = &stored.value;
        let Some(successor) = successor else {
            let (time, _) = self.first_expiry(key, version, stored.size())?;
            return (time <= now).then_some(match version.is_marker {
                true => Expiry::LoneMarker,
                false => Expiry::Current,
            });
        };
        let rules = self.matching(key, version, stored.size());
        let mut actions = rules.filter_map(|rule| rule.noncurrent_version_expiration.as_ref());
        // Otherwise one replica with a place far ahead would make all that follow it expire.
        let since = match version.arrived() {
            Some(arrived) if arrived > successor.created => arrived.max(successor.place),
            _ => successor.created,
        };
        let is_due = actions.any(|action| {
            let has_passed = |days| period_end(since, days) <= now;
            successor.newer_noncurrent >= action.newer_noncurrent_versions.unwrap_or(0)
                && action.noncurrent_days.is_some_and(has_passed)
        });
        (is_due && version.check_not_locked(now, false).is_ok()).then_some(Expiry::Older)
    }
}
