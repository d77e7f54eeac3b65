//! A bucket's settings. The bytes of its chunk are its lifecycle rules.

use serde::{Deserialize, Serialize};

use super::Backend;
use super::names::Kind;
use super::record::{DAY, Micros, Record};
use super::replication::Replication;
use super::version::{Mode, Retention, Tags};
use crate::private::{Found, Purpose};
use crate::s3::error::Result;

pub type Bucket = Record<Settings>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    pub created: Micros,
    pub versioning: Versioning,
    /// Once set, this stays, and so does enabled versioning.
    pub has_lock: bool,
    pub default_retention: Option<DefaultRetention>,
    pub tags: Tags,
    /// What the lifecycle rules were put with. Tools compare it, and nothing else uses it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transition_minimum: Option<String>,
    /// A recovery may have brought back old rules, so they count as disabled until they are put again.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub are_rules_disabled: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encryption: Option<DefaultEncryption>,
    /// The digest of the policy, which is a [document](super::document).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub policy: Option<String>,
    /// The same for the CORS rules.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cors: Option<String>,
    /// `None` blocks all public access. [`public_access`](super::public_access) reads and sets it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub public_access: Option<PublicAccess>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replication: Option<Replication>,
    /// How many recoveries may have lost versions, so that a site which replicates to it notices each.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub recoveries: Option<u32>,
}

/// A bucket that has this takes no plain objects.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DefaultEncryption {
    /// What it was put with. Tools compare it, and nothing else uses it.
    pub has_bucket_key: bool,
}

/// What an admin has put in place of the full block.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct PublicAccess {
    pub block: Option<PublicAccessBlock>,
    /// What the back end's `restored_below` was then. Each restore of a cluster's catalog changes it.
    pub restored_below: u64,
}

/// The fields have S3's names. The first two change nothing, because ACLs are off.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PublicAccessBlock {
    pub block_public_acls: bool,
    pub ignore_public_acls: bool,
    /// A public policy cannot be put.
    pub block_public_policy: bool,
    /// What the policy allows to everyone does not count.
    pub restrict_public_buckets: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Versioning {
    #[default]
    Never,
    Enabled,
    Suspended,
}

/// One of the two periods is 0.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DefaultRetention {
    pub mode: Mode,
    pub days: i32,
    pub years: i32,
}

impl DefaultRetention {
    pub fn from(self, now: Micros) -> Retention {
        // Every leap day that the years could hold counts.
        let days = self.days + 365 * self.years + (self.years + 3) / 4;
        Retention {
            mode: self.mode,
            until: now + Micros::from(days) * DAY,
        }
    }
}

pub fn chunk_key(bucket: &str) -> String {
    Kind::Bucket.prefix() + bucket
}

pub fn name_of(bucket: &Bucket) -> &str {
    let (_, name) = bucket.chunk.key.split_once('/').unwrap_or_default();
    name
}

pub async fn load(backend: &Backend, name: &str) -> Result<Bucket> {
    let mut lookup = backend
        .look_up(&[&chunk_key(name)], Purpose::Describe)
        .await?;
    of(name, lookup.chunks.remove(0))
}

/// The bucket `name`, from what a lookup of its key has found.
pub fn of(name: &str, found: Option<Found>) -> Result<Bucket> {
    let found = found.ok_or_else(|| refusal!(NoSuchBucket, "there is no bucket {name:?}"))?;
    let bucket = Bucket::of(found)?;
    bucket.check_readable()?;
    Ok(bucket)
}

impl Settings {
    pub fn check_has_lock(&self) -> Result<()> {
        require!(
            self.has_lock,
            InvalidRequest,
            "object lock is not enabled for this bucket"
        );
        Ok(())
    }
}
