//! Giving each object a bucket whose settings fit it, and turning off those that may be out of date.

use std::collections::BTreeMap;

use super::scan::{Object, put};
use super::versions::Kept;
use crate::api::index::{Content, Index, TurnedOff, Writes};
use crate::s3::error::Refusal;
use crate::s3::model::bucket::{self, Settings, Versioning};
use crate::s3::model::document::{Document, Topic};
use crate::s3::model::names::Kind;
use crate::s3::model::record::{decode, micros_of};
use crate::s3::model::records::Records;
use crate::s3::model::replication::Progress;
use crate::{ChunkInfo, Result, Version};

/// What the objects of a bucket say about it.
struct Contents {
    /// Any one of their records.
    sample: ChunkInfo,
    /// The last chunk version of a record that only a bucket with versioning has.
    versioned: Option<Version>,
    /// The same for object lock.
    locked: Option<Version>,
}

/// The buckets that hold versions or uploads, by name.
#[derive(Default)]
pub(super) struct Buckets(BTreeMap<String, Contents>);

impl Contents {
    /// Makes settings fit that were written as the chunk version `written`. Returns whether that
    /// changed them. Records from before then may be of an earlier bucket with the same name.
    fn fit(&self, settings: &mut Settings, written: Option<Version>) -> bool {
        if !settings.has_lock && self.locked > written {
            settings.has_lock = true;
            settings.versioning = Versioning::Enabled;
        } else if settings.versioning != Versioning::Never || self.versioned.is_none() {
            return false;
        } else if self.versioned > written {
            settings.versioning = Versioning::Enabled;
        } else {
            // Puts replace objects as before, and the old versions can be listed and deleted.
            settings.versioning = Versioning::Suspended;
        }
        true
    }
}

/// The chunk version and the digest of each policy and other document, by its chunk's key.
struct Digests(BTreeMap<String, (Version, String)>);

impl Digests {
    async fn read(index: &dyn Index) -> Result<Self> {
        let mut digests = BTreeMap::new();
        for topic in Topic::ALL {
            let mut records = Records::of_kind(index, topic.kind());
            while let Some(chunk) = records.next().await?.map(|record| record.chunk) {
                if let Ok(document) = decode::<Document>(&chunk) {
                    digests.insert(chunk.key, (chunk.version, document.digest()));
                }
            }
        }
        Ok(Self(digests))
    }

    /// Gives a bucket each document that is newer than its settings, which were written as the
    /// chunk version `written`. Otherwise a lost bucket record would take a Deny with it. Returns
    /// whether that changed the settings.
    fn adopt(&self, bucket: &str, settings: &mut Settings, written: Option<Version>) -> bool {
        let mut has_changed = false;
        for topic in Topic::ALL {
            if let Some((version, digest)) = self.0.get(&topic.chunk_key(bucket))
                && Some(*version) > written
            {
                let old = topic.digest_mut(settings).replace(digest.clone());
                has_changed |= old.as_ref() != Some(digest);
            }
        }
        has_changed
    }
}

impl Buckets {
    pub fn note(&mut self, object: &Object, kept: &[Kept], has_upload: bool) {
        let uploaded = object.uploads.first().or(object.parts.first());
        let sample = kept.first().map(|version| version.record);
        let Some(sample) = sample.or(uploaded.filter(|_| has_upload)) else {
            return;
        };
        let entry = self.0.entry(object.name.bucket.clone());
        let contents = entry.or_insert_with(|| Contents {
            sample: sample.chunk.clone(),
            versioned: None,
            locked: None,
        });
        for version in kept {
            let written = Some(version.record.chunk.version);
            if version.value.is_named || !version.is_current {
                contents.versioned = contents.versioned.max(written);
            }
            if version.has_lock() {
                contents.locked = contents.locked.max(written);
            }
        }
    }

    pub async fn repair(mut self, index: &dyn Index, writes: Writes) -> Result<TurnedOff> {
        let mut turned_off = TurnedOff::default();
        let digests = Digests::read(index).await?;
        let mut records = Records::of_kind(index, Kind::Bucket);
        while let Some(record) = records.next().await? {
            let chunk = record.chunk;
            let name = &chunk.key[Kind::Bucket.prefix().len()..];
            let contents = self.0.remove(name);
            let warn =
                |error: &Refusal| tracing::warn!(%error, "an S3 bucket's record is left as it is");
            let Ok(mut settings) = decode::<Settings>(&chunk).inspect_err(warn) else {
                continue;
            };
            let was_unfit = contents.is_some_and(|c| c.fit(&mut settings, Some(chunk.version)));
            // The rules may be ones that were replaced. And a version that has come back can make
            // the true one look old.
            let disables_rules = chunk.length > 0 && (was_unfit || writes == Writes::SomeUnknown);
            if disables_rules {
                settings.are_rules_disabled = true;
                turned_off.disabled_rules.push(name.into());
            }
            let has_adopted = digests.adopt(name, &mut settings, Some(chunk.version));
            let is_shared = settings.policy.is_some() || settings.public_access.is_some();
            let mut blocks = false;
            if is_shared && (was_unfit || has_adopted || writes == Writes::SomeUnknown) {
                blocks = settings.public_access.take().is_some();
                turned_off.blocked_buckets.push(name.into());
            }
            // Replicas and work records may be lost, so all versions are sent again, both ways.
            let resends =
                writes == Writes::SomeUnknown && settings.versioning == Versioning::Enabled;
            if resends {
                *settings.recoveries.get_or_insert(0) += 1;
            }
            if let Some(replication) = settings.replication.as_mut().filter(|_| resends) {
                replication.generation = replication.generation.wrapping_add(1);
                let progress = Progress::at_start(Some(replication));
                let repair = put(Progress::chunk_key(name), &progress, &chunk, Content::Empty);
                index.apply(vec![repair]).await?;
            }
            if was_unfit || disables_rules || has_adopted || blocks || resends {
                let repair = put(chunk.key.clone(), &settings, &chunk, Content::OfSource);
                index.apply(vec![repair]).await?;
            }
        }
        for (name, contents) in self.0 {
            let mut settings = Settings {
                created: micros_of(contents.sample.modified.into()),
                ..Settings::default()
            };
            contents.fit(&mut settings, None);
            digests.adopt(&name, &mut settings, None);
            if settings.policy.is_some() {
                turned_off.blocked_buckets.push(name.clone());
            }
            let key = bucket::chunk_key(&name);
            let repair = put(key, &settings, &contents.sample, Content::Empty);
            index.apply(vec![repair]).await?;
        }
        Ok(turned_off)
    }
}
