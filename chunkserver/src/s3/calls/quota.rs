//! Holding writes to their buckets' quotas.
//!
//! A write is judged by the sizes as they are when it begins. It reserves nothing, so no write
//! waits for another, and those that are under way together may pass a quota.

use http::StatusCode;
use serde::Serialize;

use super::Call;
use crate::api::attribute_bytes;
use crate::meta::record_charge;
use crate::private::{Found, Purpose};
use crate::s3::cipher::{WrappingKey, frames};
use crate::s3::error::{Refusal, Result};
use crate::s3::model::Backend;
use crate::s3::model::bucket::Versioning;
use crate::s3::model::history::History;
use crate::s3::model::names::ObjectName;
use crate::s3::model::quota::{Quota, head_key};
use crate::s3::model::record::attributes;
use crate::s3::model::version::Tags;
use crate::{ChunkInfo, Version};

/// A record gains up to this much after its write is judged: ids, digests, a retention and a key.
const LATER_FIELD_BYTES: usize = 384;
/// A body of this size is judged again at its end, since others may have taken the room meanwhile.
const LONG_BODY_BYTES: u64 = 1 << 20;
/// A quota that is full still takes new buckets, until it has this many.
const BUCKETS_WHEN_FULL_MAX: u64 = 1000;

/// What a new record of an object counts for, at most.
fn expected_charge(name: &ObjectName, field_bytes: usize) -> u64 {
    record_charge(name.current().len() + field_bytes + LATER_FIELD_BYTES)
}

/// How many bytes are stored for an object or a part of this size.
pub(super) fn stored_length(size: u64, key: Option<&WrappingKey>) -> u64 {
    key.map_or(size, |_| frames::stored_length(size))
}

fn charge(chunk: &ChunkInfo) -> u64 {
    record_charge(chunk.key.len() + attribute_bytes(&chunk.attributes))
}

/// The quotas of a write's bucket, and what the write counts for besides its body.
#[derive(Default)]
pub(super) struct Allowance {
    quotas: Vec<Quota>,
    record_bytes: u64,
    /// Of what it replaces.
    freed_bytes: u64,
}

impl Allowance {
    async fn new(call: &Call, head: Option<Version>, bucket: &str) -> Result<Self> {
        let cache = &call.context.quota_cache;
        Ok(Self {
            quotas: cache.of_bucket(call.backend(), head, bucket).await?,
            ..Self::default()
        })
    }

    /// Also returns the chunk of the key `replaced`, if there is one.
    async fn look_up(
        call: &Call,
        bucket: &str,
        replaced: Option<&str>,
    ) -> Result<(Self, Option<Found>)> {
        let head_key = head_key();
        let keys = Vec::from_iter([&*head_key].into_iter().chain(replaced));
        let lookup = call.backend().look_up(&keys, Purpose::Prepare).await?;
        let mut chunks = lookup.chunks.into_iter();
        let head = chunks.next().flatten().map(|head| head.info.version);
        let allowance = Self::new(call, head, bucket).await?;
        Ok((allowance, chunks.next().flatten()))
    }

    pub async fn of_bucket(call: &Call, bucket: &str) -> Result<Self> {
        Ok(Self::look_up(call, bucket, None).await?.0)
    }

    /// For a record that replaces nothing, such as an upload's.
    pub async fn for_record(
        call: &Call,
        history: &History,
        value: &(impl Serialize + Sync),
    ) -> Result<Self> {
        let mut allowance = Self::new(call, history.quotas, &history.name.bucket).await?;
        if allowance.has_quota() {
            let field_bytes = attribute_bytes(&attributes(value));
            allowance.record_bytes = expected_charge(&history.name, field_bytes);
        }
        Ok(allowance)
    }

    /// For adding a version to a history.
    pub async fn for_version(
        call: &Call,
        history: &History,
        version: &(impl Serialize + Sync),
    ) -> Result<Self> {
        let mut allowance = Self::for_record(call, history, version).await?;
        if !allowance.has_quota() {
            return Ok(allowance);
        }
        let is_kept = history.versioning() == Versioning::Enabled;
        match &history.current {
            Some(current) if !is_kept && !current.value.is_named => {
                let length = current.value.length_for(current.size());
                allowance.freed_bytes = length + charge(&current.chunk);
            }
            // It becomes an older version, and those need a head.
            Some(_) => allowance.record_bytes += expected_charge(&history.name, 0),
            None => {}
        }
        Ok(allowance)
    }

    /// For a part whose chunk has the key `chunk_key`.
    pub async fn for_part(call: &Call, name: &ObjectName, chunk_key: &str) -> Result<Self> {
        let (allowance, old) = Self::look_up(call, &name.bucket, Some(chunk_key)).await?;
        Ok(Self {
            freed_bytes: old.map_or(0, |old| old.info.length + charge(&old.info)),
            ..allowance.with_parts(name, 1)
        })
    }

    /// With the records of so many more parts.
    pub fn with_parts(mut self, name: &ObjectName, count: usize) -> Self {
        self.record_bytes += count as u64 * expected_charge(name, 0);
        self
    }

    /// Of the bucket's quotas, the one with the least room. `None` without any.
    pub async fn tightest(&self, backend: &Backend) -> Result<Option<crate::Quota>> {
        let measured = self.measure(backend).await?;
        Ok(measured.into_iter().min_by_key(crate::Quota::room_bytes))
    }

    async fn measure(&self, backend: &Backend) -> Result<Vec<crate::Quota>> {
        // The bucket's name starts with each prefix, so the least is the shortest.
        let Some(prefix) = self.quotas.iter().map(Quota::prefix).min() else {
            return Ok(Vec::new());
        };
        let sizes = backend.bucket_sizes(prefix).await?;
        Ok(self
            .quotas
            .iter()
            .map(|quota| quota.measure(&sizes))
            .collect())
    }

    /// Why the write may not store `length` bytes, if it may not. One that adds nothing always may.
    pub async fn objection(&self, backend: &Backend, length: u64) -> Result<Option<Refusal>> {
        let growth = (length + self.record_bytes).saturating_sub(self.freed_bytes);
        if growth == 0 {
            return Ok(None);
        }
        let tightest = self.tightest(backend).await?;
        let full = tightest.filter(|quota| growth > quota.room_bytes());
        Ok(full.map(|quota| exceeded(&quota, &format!("this request needs {growth} more"))))
    }

    pub async fn check(&self, backend: &Backend, length: u64) -> Result<()> {
        self.objection(backend, length).await?.map_or(Ok(()), Err)
    }

    /// For the end of a body whose length was [checked](Self::check) at its start.
    pub async fn check_again(&self, backend: &Backend, length: u64) -> Result<()> {
        match length < LONG_BODY_BYTES {
            true => Ok(()),
            false => self.check(backend, length).await,
        }
    }

    pub fn has_quota(&self) -> bool {
        !self.quotas.is_empty()
    }

    /// For replacing the tags of an object or a bucket.
    pub async fn check_tags(&self, backend: &Backend, old: &Tags, new: &Tags) -> Result<()> {
        let charge_of = |tags: &Tags| record_charge(attribute_bytes(&attributes(tags)));
        let growth = charge_of(new).saturating_sub(charge_of(old));
        self.check(backend, growth).await
    }

    pub async fn check_new_bucket(&self, backend: &Backend) -> Result<()> {
        let is_closed = |quota: &&crate::Quota| {
            quota.room_bytes() == 0 && quota.buckets >= BUCKETS_WHEN_FULL_MAX
        };
        match self.measure(backend).await?.iter().find(is_closed) {
            Some(quota) => Err(exceeded(quota, "they may not become more")),
            None => Ok(()),
        }
    }
}

/// Clients repeat no request that gets a 403.
fn exceeded(quota: &crate::Quota, request: &str) -> Refusal {
    let message = format!(
        "the buckets {:?} use {} of their quota of {} bytes, and {request}; delete objects, old \
         versions or unfinished uploads, or ask the administrator for a larger quota",
        quota.pattern, quota.used_bytes, quota.quota_bytes
    );
    Refusal::custom(StatusCode::FORBIDDEN, "QuotaExceeded", message)
}
