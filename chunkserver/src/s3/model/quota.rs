//! Quotas. Each is a record under its pattern.
//!
//! A *head* comes before them. It exists while any quota does, and is written whenever they change.
//! A put looks it up together with its bucket, and so learns at no cost whether they have changed.

use glob::Pattern;
use serde::{Deserialize, Serialize};

use super::Backend;
use super::cursor::{Cursor, Scope};
use super::names::Kind;
use super::record::{Record, holding, unchanged};
use crate::api::Priority;
use crate::meta::{BucketSizes, with_prefix};
use crate::s3::error::Result;
use crate::{Batch, Compose, Version};

const QUOTAS_MAX: usize = 4096;

#[derive(Serialize, Deserialize)]
pub struct Head {}

#[derive(Clone, Serialize, Deserialize)]
struct Limit {
    bytes: u64,
}

#[derive(Clone)]
pub struct Quota {
    pub pattern: Pattern,
    record: Record<Limit>,
}

/// All quotas, in the order of their patterns.
#[derive(Default)]
pub struct Quotas {
    head: Option<Record<Head>>,
    pub all: Vec<Quota>,
}

pub fn head_key() -> String {
    Kind::Quota.prefix()
}

impl Quota {
    /// What the names of all its buckets start with.
    pub fn prefix(&self) -> &str {
        let text = self.pattern.as_str();
        &text[..text.find(['*', '?', '[']).unwrap_or(text.len())]
    }

    pub fn limit_bytes(&self) -> u64 {
        self.record.value.bytes
    }

    /// The entries of its buckets.
    pub fn buckets_in<'a>(
        &'a self,
        sizes: &'a BucketSizes,
    ) -> impl Iterator<Item = (&'a String, &'a i64)> {
        with_prefix(sizes, self.prefix()).filter(move |(name, _)| self.pattern.matches(name))
    }

    /// `sizes` must have all buckets whose names start with its prefix.
    pub fn measure(&self, sizes: &BucketSizes) -> crate::Quota {
        let mut measured = crate::Quota {
            pattern: self.pattern.to_string(),
            quota_bytes: self.limit_bytes(),
            ..Default::default()
        };
        for (_, size) in self.buckets_in(sizes) {
            measured.used_bytes += u64::try_from(*size).unwrap_or(0);
            measured.buckets += 1;
        }
        measured
    }
}

impl Quotas {
    /// They are at least as new as their [`version`](Self::version).
    pub async fn read(backend: &Backend) -> Result<Self> {
        let mut quotas = Self::default();
        let head_key = head_key();
        let scope = Scope {
            prefix: &head_key,
            delimiter: "",
        };
        let mut cursor = Cursor::new(backend, String::new(), scope, "");
        while let Some(chunk) = cursor.next_chunk().await? {
            let text = &chunk.key[head_key.len()..];
            if text.is_empty() {
                quotas.head = Some(Record::of(chunk)?);
                continue;
            }
            let pattern = Pattern::new(text).map_err(|error| {
                refusal!(
                    InternalError,
                    "the quota of {text:?} cannot be read: {error}"
                )
            })?;
            let record = Record::of(chunk)?;
            record.check_readable()?;
            quotas.all.push(Quota { pattern, record });
        }
        Ok(quotas)
    }

    /// That of the head.
    pub fn version(&self) -> Option<Version> {
        Some(self.head.as_ref()?.chunk.version)
    }

    /// Sets or removes one, unless any has changed since these were read. Returns its old limit.
    pub async fn change(
        &self,
        backend: &Backend,
        pattern: &Pattern,
        bytes: Option<u64>,
    ) -> Result<Option<u64>> {
        let old = self.all.iter().find(|quota| quota.pattern == *pattern);
        let others = self.all.len() - usize::from(old.is_some());
        old.iter().try_for_each(|old| old.record.check_known())?;
        self.head.iter().try_for_each(Record::check_known)?;
        // A full pool is when an operator needs a quota most.
        let batch = Batch::new().priority(Priority::Freeing);
        let batch = match (bytes, old) {
            (None, None) => return Ok(None),
            (None, Some(old)) => old.record.delete(batch)?,
            (Some(bytes), _) => {
                require!(
                    others < QUOTAS_MAX,
                    InvalidArgument,
                    "there are {QUOTAS_MAX} quotas, the limit; remove one first"
                );
                let key = head_key() + pattern.as_str();
                batch.compose(key, holding(Compose::new(), &Limit { bytes }))
            }
        };
        let condition = unchanged(self.head.as_ref());
        let batch = if bytes.is_none() && others == 0 {
            batch.delete(head_key(), condition)
        } else {
            let head = holding(Compose::new().condition(condition), &Head {});
            batch.compose(head_key(), head)
        };
        backend.batch(batch).await?;
        Ok(old.map(Quota::limit_bytes))
    }
}
