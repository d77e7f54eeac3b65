//! Entries that take effect together or not at all.

use std::sync::{Arc, OnceLock};

use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::Result;
use crate::store::chunk::Entry;
use crate::store::ids::{EntryNumber, SegmentId, SegmentOffset};
use crate::store::index::KeyPin;

/// Is told when a transaction is durable, or will not be soon.
pub type Waiter = oneshot::Sender<Result<()>>;

/// One or more entries with consecutive numbers, in one stripe.
pub struct Transaction {
    /// The first of them gets any chunk bytes that were written with the transaction.
    pub entries: Vec<Entry>,
    /// The index needs the chunks that the entries replace, when they become durable.
    #[expect(dead_code, reason = "holding them is all that it takes")]
    pub pins: Vec<KeyPin>,
    /// Where the stripe that holds the entries starts.
    pub stripe: SegmentOffset,
    /// It was acknowledged without waiting for the drives.
    pub buffered: bool,
    /// The capacity that is set aside for it.
    pub reserved_bytes: u64,
    /// The encoded size of its entries, at most.
    pub entry_bytes: u64,
    /// When the drives started on its stripe.
    pub dispatched: Arc<OnceLock<Instant>>,
}

impl Transaction {
    pub fn last_number(&self) -> EntryNumber {
        self.entries
            .last()
            .expect("a transaction has an entry")
            .number
    }

    /// The segments that hold its chunk bytes, except the segment of its own stripe.
    pub(super) fn other_segments(&self) -> impl Iterator<Item = SegmentId> {
        let segments = self
            .entries
            .iter()
            .flat_map(Entry::stored_extents)
            .map(|extent| extent.segment);
        segments.filter(|&segment| segment != self.stripe.segment)
    }
}
