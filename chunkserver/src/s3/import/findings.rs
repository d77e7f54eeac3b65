//! What a pass reports.

use serde::Serialize;

/// Something about a bucket or a version that the operator should know.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize)]
#[non_exhaustive]
pub struct Finding {
    /// What became of it.
    pub kind: FindingKind,
    /// The bucket's name.
    pub bucket: String,
    /// `None` if it is about the whole bucket.
    pub key: Option<String>,
    /// `None` unless it is about one version.
    pub version_id: Option<String>,
    /// For people.
    pub message: String,
}

/// The kinds of [`Finding`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FindingKind {
    /// The destination lacks it, or some of it.
    NotCarried,
    /// The source no longer has this version, and the destination has kept it.
    Dropped,
    /// The source no longer has this version, and it has been deleted at the destination.
    Deleted,
    /// A verification has found that the two sides differ in this.
    Differs,
}

/// The counts of one pass. Versions include delete markers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct ImportTotals {
    /// The buckets that it has begun.
    pub buckets: u64,
    /// The source's versions that it has looked at.
    pub versions: u64,
    /// Those of them that it has copied.
    pub copied: u64,
    /// The bytes that it has sent, also in attempts that failed, or that it has compared.
    pub bytes: u64,
    /// The versions that were there already, and have got new tags or locks.
    pub updated: u64,
    /// The findings of the kind [`NotCarried`](FindingKind::NotCarried).
    pub not_carried: u64,
    /// Those of the kind [`Dropped`](FindingKind::Dropped).
    pub dropped: u64,
    /// Those of the kind [`Deleted`](FindingKind::Deleted).
    pub deleted: u64,
    /// Those of the kind [`Differs`](FindingKind::Differs).
    pub differences: u64,
}

impl ImportTotals {
    pub(super) fn count(&mut self, kind: FindingKind) {
        *match kind {
            FindingKind::NotCarried => &mut self.not_carried,
            FindingKind::Dropped => &mut self.dropped,
            FindingKind::Deleted => &mut self.deleted,
            FindingKind::Differs => &mut self.differences,
        } += 1;
    }
}
