//! The roles that methods need and that callers have.

use std::fmt;

/// What a caller may do. Each role includes the lesser ones: monitor, read, write, admin.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Role {
    /// See status, metrics, health and reflection, and nothing of any chunk.
    Monitor,
    /// Get, stat and list chunks.
    Read,
    /// Write, edit, delete and flush.
    Write,
    /// Scrub, checkpoint and change drives.
    Admin,
}

impl fmt::Display for Role {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Monitor => "monitor",
            Self::Read => "read",
            Self::Write => "write",
            Self::Admin => "admin",
        })
    }
}
