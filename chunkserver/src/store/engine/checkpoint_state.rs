//! Which checkpoints have been asked for, started and made durable.
//!
//! A checkpoint that fails keeps its number, and the next does all that it would have.

use tokio::time::Instant;

use crate::Error;
use crate::format::DriveRecord;
use crate::store::ids::CheckpointNumber;

#[derive(Default)]
pub struct Checkpoints {
    pub(super) wanted: CheckpointNumber,
    /// The last one that commits or free zones wait for.
    pub(super) hurried: CheckpointNumber,
    pub(super) started: CheckpointNumber,
    pub(super) started_at: Option<Instant>,
    pub(super) durable: CheckpointNumber,
    /// Why none can be written at present.
    pub(super) stuck: Option<Error>,
    /// The checkpoint takes zones that clients wait for, and a new base would give them back.
    pub(super) must_shrink: bool,
    /// The drive table of the last durable root.
    pub(super) drive_table: Vec<DriveRecord>,
    /// What has been written since the last one started, and the entries among that.
    pub(super) bytes_since: u64,
    pub(super) entry_bytes_since: u64,
    /// How many segments fitted the zones that the last one listed.
    pub(super) listed_segments: u64,
}

impl Checkpoints {
    pub fn is_pending(&self) -> bool {
        self.wanted > self.durable
    }

    pub fn is_hurried(&self) -> bool {
        self.hurried > self.durable
    }

    pub fn has_started(&self) -> bool {
        self.started > CheckpointNumber::default()
    }

    /// The first checkpoint that will record a change made now.
    pub fn upcoming(&self) -> CheckpointNumber {
        self.started.next()
    }

    pub fn durable(&self) -> CheckpointNumber {
        self.durable
    }

    pub fn stuck(&self) -> Option<&Error> {
        self.stuck.as_ref()
    }

    pub fn must_shrink(&self) -> bool {
        self.must_shrink
    }

    pub fn drive_table(&self) -> &[DriveRecord] {
        &self.drive_table
    }
}
