//! What S3's buckets hold, and their quotas.

use serde::Serialize;

/// All buckets and quotas of a pool or a cluster.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct S3Usage {
    /// In the order of their names.
    pub buckets: Vec<BucketUsage>,
    /// In the order of their patterns.
    pub quotas: Vec<Quota>,
    /// False while a cluster counts its buckets, after an upgrade or a loss of rows.
    pub is_exact: bool,
}

/// What one bucket holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct BucketUsage {
    /// The bucket's name.
    pub name: String,
    /// The keys whose newest version is no delete marker.
    pub objects: u64,
    /// Current and old versions, without delete markers.
    pub versions: u64,
    /// Current and old delete markers.
    pub delete_markers: u64,
    /// Unfinished multipart uploads.
    pub uploads: u64,
    /// The stored bytes of all versions and of the uploads' parts. A copy counts in full.
    pub bytes: u64,
    /// What its records count against a quota, on top of `bytes`.
    pub record_bytes: u64,
    /// The sizes of the versions under a legal hold or a retention. A retention counts until the
    /// first midnight in UTC after its end.
    pub locked_bytes: u64,
    /// Of the quotas that match its name, the pattern of the one with the least room left.
    pub quota_pattern: Option<String>,
    /// The limit of that quota.
    pub quota_bytes: Option<u64>,
    /// What all buckets of that quota count against it.
    pub quota_used_bytes: Option<u64>,
}

/// A limit that all buckets share whose names match a pattern.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Quota {
    /// Such as `team-*`.
    pub pattern: String,
    /// The limit.
    pub quota_bytes: u64,
    /// The sum of those buckets' `bytes` and `record_bytes`.
    pub used_bytes: u64,
    /// How many buckets match.
    pub buckets: u64,
}

impl Quota {
    /// How many more bytes its buckets may take.
    pub fn room_bytes(&self) -> u64 {
        self.quota_bytes.saturating_sub(self.used_bytes)
    }
}
