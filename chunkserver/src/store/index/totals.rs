//! What follows from all chunks together, and counting that again.

use std::collections::{BTreeMap, BTreeSet};

use super::charge::Charges;
use super::record::{Encoded, Listings};
use crate::api::Namespace;
use crate::format::{ChunkRecord, TotalsRecord, UsageRecord};
use crate::meta::{self, BucketChange, BucketTotals};
use crate::store::ids::SegmentId;

const CLUSTER_ROOT: &str = "cluster/";
const CLUSTER_ID_DIGITS: usize = 16;
/// The keys under a cluster's prefix belong to the cluster once this one is among them.
pub const CLUSTER_MARKER: &str = "n/log";

/// The `cluster/ID/` that a key starts with, whether or not it has a marker.
pub fn cluster_prefix(key: &str) -> Option<&str> {
    let (id, _) = key.strip_prefix(CLUSTER_ROOT)?.split_once('/')?;
    let is_digit = |byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f');
    let is_id = id.len() == CLUSTER_ID_DIGITS && id.bytes().all(is_digit);
    is_id.then(|| &key[..CLUSTER_ROOT.len() + CLUSTER_ID_DIGITS + 1])
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    pub counts: meta::Totals,
    /// What the chunks' records are charged for, once each.
    pub record_bytes: u64,
    pub lost_chunks: u64,
    pub fragmented_chunks: u64,
    pub private_chunks: u64,
    /// Those whose markers exist.
    pub cluster_prefixes: BTreeSet<String>,
    pub buckets: BucketTotals,
}

pub(super) fn bucket_change(
    key: &str,
    old: Option<&ChunkRecord>,
    new: Option<&ChunkRecord>,
) -> Option<BucketChange> {
    let old = old.map(|old| (old.length, &old.attributes));
    let new = new.map(|new| (new.length, &new.attributes));
    BucketChange::of(key, old, new)
}

impl Totals {
    /// Adds a chunk if `sign` is 1, and takes it out if that is -1.
    pub(super) fn count(&mut self, chunk: &ChunkRecord, listings: &Listings, sign: i64) {
        let length = Some(chunk.length);
        (self.counts).note(length.filter(|_| sign < 0), length.filter(|_| sign > 0));
        let add = |sum: &mut u64, part: u64| *sum = sum.strict_add_signed(sign * part as i64);
        let is_private = Namespace::of(&chunk.key) == Namespace::Private;
        add(
            &mut self.record_bytes,
            Charges::record_bytes(chunk, listings.encoded_bytes),
        );
        add(&mut self.lost_chunks, listings.is_lost.into());
        add(
            &mut self.fragmented_chunks,
            listings.fragmented.is_some().into(),
        );
        add(&mut self.private_chunks, is_private.into());
        match cluster_prefix(&chunk.key) {
            Some(prefix) if chunk.key[prefix.len()..] != *CLUSTER_MARKER => {}
            Some(prefix) if sign > 0 => drop(self.cluster_prefixes.insert(prefix.into())),
            Some(prefix) => drop(self.cluster_prefixes.remove(prefix)),
            None => {}
        }
    }

    pub(super) fn to_record(&self) -> TotalsRecord {
        TotalsRecord {
            bytes: self.counts.bytes as u64,
            record_bytes: self.record_bytes,
            lost_chunks: self.lost_chunks,
            fragmented_chunks: self.fragmented_chunks,
            private_chunks: self.private_chunks,
            cluster_prefixes: self.cluster_prefixes.iter().cloned().collect(),
        }
    }

    pub(super) fn from_record(record: TotalsRecord, chunks: u64, buckets: BucketTotals) -> Self {
        Self {
            counts: meta::Totals {
                chunks: chunks as i64,
                bytes: record.bytes as i64,
            },
            record_bytes: record.record_bytes,
            lost_chunks: record.lost_chunks,
            fragmented_chunks: record.fragmented_chunks,
            private_chunks: record.private_chunks,
            cluster_prefixes: record.cluster_prefixes.into_iter().collect(),
            buckets,
        }
    }
}

/// The totals and the segments' usage, from the chunks themselves.
#[derive(Default)]
pub struct Recount {
    pub(super) totals: Totals,
    pub(super) usage: BTreeMap<SegmentId, UsageRecord>,
}

impl Recount {
    /// Returns the chunk's slots.
    pub fn add(&mut self, chunk: &Encoded) -> Listings {
        let record = chunk.record();
        let listings = Listings::of(&record);
        self.totals.count(&record, &listings, 1);
        let change = bucket_change(&record.key, None, Some(&record));
        self.totals.buckets.extend(change);
        for reference in &listings.references {
            let segment = reference.slot.group;
            let usage = self.usage.entry(SegmentId(segment)).or_default();
            usage.segment = segment;
            usage.live_bytes += reference.bytes;
            usage.chunks += 1;
            usage.lost_chunks += u64::from(listings.is_lost);
        }
        listings
    }
}
