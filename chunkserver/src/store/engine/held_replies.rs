//! Acknowledgements that wait until the members which a slow drive has missed are rebuilt.

use std::collections::BTreeSet;

use tokio::time::Instant;

use crate::store::ids::{CheckpointNumber, SegmentId};
use crate::store::journal::Waiter;

pub struct HeldReplies {
    pub since: Instant,
    /// Where the waiters' time limit starts. The time that drives take to spin up does not count.
    pub waiting_since: Instant,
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
            waiting_since: Instant::now(),
            members: BTreeSet::new(),
            saved_by: None,
            waiters: Vec::new(),
        }
    }
}
