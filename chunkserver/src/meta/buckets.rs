//! The sums over the chunks of each S3 bucket, kept up to date change by change.
//!
//! The sums are stored, so what a chunk counts for is part of the format. This module reads S3's
//! records by itself, because a build without S3 must keep the sums of a pool right too.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;

use serde::Deserialize;

use crate::Attributes;
use crate::api::{Namespace, attribute_bytes};

/// One of a bucket's sums. From 0 on, a counter is a day since 1970, and has the bytes of the
/// versions whose retention is over at the start of that day.
pub type Counter = i32;

pub mod counter {
    use super::Counter;

    /// What the chunks count against a quota: their lengths, and a charge for each record.
    pub const SIZE: Counter = -1;
    /// The lengths of the versions and the parts.
    pub const BYTES: Counter = -2;
    /// 1 if the bucket exists. The parts of a deleted one may stay for a while.
    pub const BUCKETS: Counter = -3;
    pub const OBJECTS: Counter = -4;
    pub const VERSIONS: Counter = -5;
    pub const MARKERS: Counter = -6;
    pub const UPLOADS: Counter = -7;
    /// The versions that wait to be replicated.
    pub const BACKLOG: Counter = -8;
    /// The bytes of the versions under a legal hold, which no day ends.
    pub const HELD: Counter = Counter::MAX;
}

/// No amount in it is 0.
pub type Counts = BTreeMap<Counter, i64>;

/// By bucket, its [`counter::SIZE`] or another one of its sums.
pub type BucketSizes = BTreeMap<String, i64>;

const DAY_MICROS: i64 = 86_400_000_000;
/// The most that a bucket and a counter take in memory. They take less in a checkpoint.
const BUCKET_BYTES_MAX: u64 = 384;
const COUNTER_BYTES_MAX: u64 = 32;

/// What a record whose key and attributes have so many bytes counts against a quota. A pool keeps
/// about four copies of each record.
pub fn record_charge(text_bytes: usize) -> u64 {
    4 * (128 + text_bytes as u64)
}

/// The fields of a version's record that count. One that cannot be read counts as a plain object.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Version {
    #[serde(rename = "d")]
    is_marker: bool,
    #[serde(rename = "p")]
    parts: Option<Parts>,
    #[serde(rename = "r")]
    retention: Option<Retention>,
    #[serde(rename = "l")]
    legal_hold: Option<bool>,
}

#[derive(Deserialize)]
struct Parts {
    size: u64,
}

#[derive(Deserialize)]
struct Retention {
    until: i64,
}

impl Version {
    fn of(attributes: &Attributes) -> Self {
        let text = attributes.get("s3").map_or("", String::as_str);
        serde_json::from_str(text).unwrap_or_default()
    }

    fn lock_counter(&self) -> Option<Counter> {
        if self.legal_hold == Some(true) {
            return Some(counter::HELD);
        }
        let last_locked = self.retention.as_ref()?.until.saturating_sub(1);
        Some(day_after(last_locked))
    }
}

fn day_after(micros: i64) -> Counter {
    let day = micros.max(0) / DAY_MICROS + 1;
    day.min((counter::HELD - 1).into()) as Counter
}

/// The bytes of the versions that are locked at some time of the day of `micros`, or later.
pub fn locked_bytes(counts: &Counts, micros: i64) -> i64 {
    let locks = counts.range(day_after(micros)..);
    locks.map(|(_, bytes)| bytes).sum()
}

fn add(counts: &mut Counts, counter: Counter, amount: i64) {
    let sum = counts.entry(counter).or_default();
    *sum = sum.wrapping_add(amount);
    if *sum == 0 {
        counts.remove(&counter);
    }
}

/// The letter of a key's kind, and its bucket, if the key belongs to one.
fn split(key: &str) -> Option<(&str, &str)> {
    let (kind, rest) = key.strip_prefix(Namespace::PRIVATE)?.split_once('/')?;
    let bucket = rest.split_once('/').map_or(rest, |(bucket, _)| bucket);
    matches!(kind, "b" | "g" | "o" | "p" | "u" | "v" | "w").then_some((kind, bucket))
}

/// A chunk's length and its attributes.
pub type Counted<'a> = (u64, &'a Attributes);

fn count(kind: &str, key: &str, chunk: Counted<'_>, mut add: impl FnMut(Counter, u64)) {
    if kind == "w" {
        return add(counter::BACKLOG, 1);
    }
    let (length, attributes) = chunk;
    let charge = record_charge(key.len() + attribute_bytes(attributes));
    add(counter::SIZE, length + charge);
    let is_head = kind == "v" && key.ends_with('\0');
    match kind {
        "b" => add(counter::BUCKETS, 1),
        "u" => add(counter::UPLOADS, 1),
        "p" => add(counter::BYTES, length),
        "o" | "v" if !is_head => {
            let version = Version::of(attributes);
            if version.is_marker {
                return add(counter::MARKERS, 1);
            }
            add(counter::VERSIONS, 1);
            add(counter::OBJECTS, (kind == "o").into());
            // The chunk of a version with parts holds only their list.
            if version.parts.is_none() {
                add(counter::BYTES, length);
            }
            if let Some(counter) = version.lock_counter() {
                add(counter, version.parts.map_or(length, |parts| parts.size));
            }
        }
        _ => {}
    }
}

/// What the change of one chunk adds to the sums of its bucket.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BucketChange {
    pub bucket: String,
    pub counts: Counts,
}

impl BucketChange {
    /// Every change of a chunk passes here, with the chunk before and after. `None` if no sum changes.
    pub fn of(key: &str, old: Option<Counted<'_>>, new: Option<Counted<'_>>) -> Option<Self> {
        let (kind, bucket) = split(key).filter(|_| old != new)?;
        let mut counts = Counts::new();
        for (chunk, sign) in [(old, -1), (new, 1)] {
            if let Some(chunk) = chunk {
                count(kind, key, chunk, |counter, amount| {
                    add(&mut counts, counter, (amount as i64).wrapping_mul(sign))
                });
            }
        }
        let bucket = bucket.into();
        (!counts.is_empty()).then_some(Self { bucket, counts })
    }

    pub fn size(&self) -> i64 {
        self.counts.get(&counter::SIZE).copied().unwrap_or(0)
    }
}

/// The sums of all buckets, or what some changes add to them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct BucketTotals {
    /// None of them is empty.
    buckets: BTreeMap<String, Counts>,
    counter_count: usize,
}

impl BucketTotals {
    pub fn add(&mut self, BucketChange { bucket, counts }: BucketChange) {
        let mut entry = match self.buckets.entry(bucket) {
            Entry::Occupied(entry) => entry,
            Entry::Vacant(entry) => entry.insert_entry(Counts::new()),
        };
        self.counter_count -= entry.get().len();
        for (counter, amount) in counts {
            add(entry.get_mut(), counter, amount);
        }
        self.counter_count += entry.get().len();
        if entry.get().is_empty() {
            entry.remove();
        }
    }

    pub fn get(&self, bucket: &str) -> Option<&Counts> {
        self.buckets.get(bucket)
    }

    pub fn iter(&self) -> impl Iterator<Item = (&String, &Counts)> {
        self.buckets.iter()
    }

    /// The changes that lead from no chunks to these sums.
    #[cfg(any(test, feature = "testing"))]
    pub fn changes(&self) -> impl Iterator<Item = BucketChange> {
        self.iter().map(|(bucket, counts)| BucketChange {
            bucket: bucket.clone(),
            counts: counts.clone(),
        })
    }

    /// Of the buckets whose names start with `prefix`.
    pub fn sizes(&self, prefix: &str) -> BucketSizes {
        self.sums(counter::SIZE, prefix)
    }

    pub fn backlogs(&self) -> BucketSizes {
        self.sums(counter::BACKLOG, "")
    }

    fn sums(&self, counter: Counter, prefix: &str) -> BucketSizes {
        let buckets = with_prefix(&self.buckets, prefix);
        (buckets.filter_map(|(name, counts)| Some((name.clone(), *counts.get(&counter)?))))
            .collect()
    }

    pub fn memory_bytes(&self) -> u64 {
        BUCKET_BYTES_MAX * self.buckets.len() as u64 + COUNTER_BYTES_MAX * self.counter_count as u64
    }
}

impl Extend<BucketChange> for BucketTotals {
    fn extend<I: IntoIterator<Item = BucketChange>>(&mut self, changes: I) {
        changes.into_iter().for_each(|change| self.add(change));
    }
}

/// The entries of the buckets whose names start with `prefix`.
pub fn with_prefix<'a, T>(
    buckets: &'a BTreeMap<String, T>,
    prefix: &'a str,
) -> impl Iterator<Item = (&'a String, &'a T)> {
    let later = buckets.range(prefix.to_owned()..);
    later.take_while(move |(name, _)| name.starts_with(prefix))
}

/// The sums of a back end's buckets at one instant.
#[derive(Debug)]
pub struct BucketReport {
    pub totals: BucketTotals,
    /// False while a cluster counts its chunks, after an upgrade or a loss of rows.
    pub is_exact: bool,
}

#[cfg(test)]
mod tests {
    use super::*;

    fn added(key: &str, length: u64, json: &str) -> Counts {
        let attributes = Attributes::from([("s3".into(), json.into())]);
        let change = BucketChange::of(key, None, Some((length, &attributes)));
        change.map(|change| change.counts).unwrap_or_default()
    }

    #[test]
    fn a_retention_counts_until_the_end_of_its_day_and_a_hold_for_ever() {
        let until = |micros: i64| format!(r#"{{"r":{{"mode":"compliance","until":{micros}}}}}"#);
        let locked = |json: &str, micros| locked_bytes(&added("\u{1}o/box/a", 9, json), micros);
        for end in [DAY_MICROS + 1, 2 * DAY_MICROS] {
            assert_eq!(locked(&until(end), 2 * DAY_MICROS - 1), 9);
            assert_eq!(locked(&until(end), 2 * DAY_MICROS), 0);
        }
        assert_eq!(locked(&until(i64::MIN), DAY_MICROS), 0);
        assert_eq!(locked(&until(i64::MAX), 100_000 * DAY_MICROS), 9);
        assert_eq!(locked(r#"{"l":true}"#, i64::MAX), 9);
        assert_eq!(locked(r#"{"l":false}"#, 0), 0);
    }

    #[test]
    fn an_unreadable_version_counts_as_an_object_and_other_keys_count_for_nothing() {
        let counts = added("\u{1}o/box/a", 9, "{");
        assert_eq!((counts[&counter::OBJECTS], counts[&counter::BYTES]), (1, 9));
        for key in ["o/box/a", "\u{1}q/box", "\u{1}oo/box/a", "\u{1}o"] {
            assert_eq!(added(key, 9, "{}"), Counts::new(), "{key:?}");
        }
    }
}
