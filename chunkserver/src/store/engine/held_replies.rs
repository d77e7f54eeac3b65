//! Acknowledgements that wait until the members which a slow drive has missed are rebuilt.

use std::collections::BTreeSet;

use tokio::time::Instant;

use crate::store::ids::{CheckpointNumber, SegmentId};
use crate::store::journal::Waiter;

pub struct HeldReplies {
    pub since: Instant,
    /// Since when no drive has been spinning up, which the rebuild may have to wait for.
    pub unhindered_since: Instant,
    /// The members that are yet to be rebuilt.
    pub members: BTreeSet<(SegmentId, usize)>,
    /// The checkpoint that records the last of them.
    pub saved_by: Option<CheckpointNumber>,
    pub waiters: Vec<Waiter>,
}

impl HeldReplies {
    pub(super) fn new() -> Self {
        Self {
            since: Instant::now(),
            unhindered_since: Instant::now(),
            members: BTreeSet::new(),
            saved_by: None,
            waiters: Vec::new(),
        }
    }
}
