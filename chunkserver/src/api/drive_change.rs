//! The operator's changes to the drives of a pool.

use super::DriveId;

/// A change to the drives of a pool. Paths are as the store sees them, and name spares.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DriveChange {
    /// Adds the spare at this path.
    Add(String),
    /// Adds the spare at this path, and drains the drive, or fails it if it is missing.
    Replace(DriveId, String),
    /// Moves the drive's data to the others, after which it leaves the pool.
    Drain(DriveId),
    /// Keeps a drive that is being drained or replaced.
    Cancel(DriveId),
    /// Moves the drive to this failure domain, or to none if the text is empty.
    Label(DriveId, String),
    /// Stops using the drive at once, and rebuilds its data from parity.
    Fail(DriveId),
}
