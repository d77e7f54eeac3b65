//! What a write may depend on.

use super::Version;

/// What must hold of a key for a write to take effect.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Condition {
    /// Nothing.
    #[default]
    Always,
    /// The key must not exist.
    IfAbsent,
    /// The key must be at this version.
    IfVersion(Version),
}

/// Tells apart the runs of the servers of a cluster's catalog. A write that is based on a lookup is
/// `ConditionFailed` if another server has taken over since. A pool has only the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Basis(pub(crate) u64);
