//! A gateway's memory for reading and writing blobs.
//!
//! Reads and writes compete for most of it, and each kind has a reserve to itself. So a crowd of
//! one kind does not shut the other out.
//!
//! A writer takes memory cell by cell as its bytes arrive, and so may wait while it holds some.
//! From the reserve it takes all that its stripe can still need. No holder of the reserve waits
//! again, so some writer can always go on.

use bytes::Bytes;

use crate::Error;
use crate::runtime::memory::{Budget, Permit, Use};

/// Each reserve is one part in so many of the budget.
const RESERVE_PARTS: usize = 8;

pub struct Memory {
    common: Budget,
    read_reserve: Budget,
    write_reserve: Budget,
}

/// The memory of the stripe that a writer is filling.
#[derive(Default)]
pub struct StripeMemory {
    permits: Vec<Permit>,
    /// The last permit is from the reserve, and covers the rest of the stripe.
    is_complete: bool,
}

/// A cell on its way to a node. The link drops it once it has been sent.
struct SentCell {
    bytes: Bytes,
    _permits: Vec<Permit>,
}

impl Memory {
    pub fn new(budget_bytes: u64) -> Self {
        let budget_bytes = budget_bytes.min(1 << 40) as usize;
        let part_bytes = (budget_bytes / RESERVE_PARTS).max(1);
        Self {
            common: Budget::for_streams(part_bytes * (RESERVE_PARTS - 2)),
            read_reserve: Budget::for_streams(part_bytes),
            write_reserve: Budget::for_streams(part_bytes),
        }
    }

    /// The holder must not ask for a second such permit.
    pub async fn take_for_read(&self, bytes: usize) -> Permit {
        self.take(bytes, &self.read_reserve, bytes).await.0
    }

    /// The holder must not ask for any more memory.
    pub async fn take_for_write(&self, bytes: usize) -> Permit {
        self.take(bytes, &self.write_reserve, bytes).await.0
    }

    /// Takes `bytes` of the common memory or `reserve_bytes` of a reserve, whichever comes first.
    /// Says whether it was the reserve.
    async fn take(&self, bytes: usize, reserve: &Budget, reserve_bytes: usize) -> (Permit, bool) {
        // Holders give way to whoever stands in line, so nobody joins one needlessly.
        if let Some(permit) = self.common.try_take(Use::Stream, bytes as u64) {
            return (permit, false);
        }
        tokio::select! {
            biased;
            permit = reserve.take_for_stream(reserve_bytes) => (permit, true),
            permit = self.common.take_for_stream(bytes) => (permit, false),
        }
    }
}

impl StripeMemory {
    fn bytes(&self) -> u64 {
        self.permits.iter().map(Permit::bytes).sum()
    }

    /// Waits for `bytes` more. A full stripe has `stripe_bytes`, with its parity.
    pub async fn grow(&mut self, memory: &Memory, bytes: usize, stripe_bytes: usize) {
        if self.is_complete {
            return self.restart_clock();
        }
        let rest_bytes = stripe_bytes.saturating_sub(self.bytes() as usize);
        let taking = memory.take(bytes, &memory.write_reserve, rest_bytes.max(bytes));
        let (permit, is_reserve) = taking.await;
        self.permits.push(permit);
        self.is_complete = is_reserve;
    }

    /// The time that the client has to fill its cell starts now.
    pub fn restart_clock(&mut self) {
        if let Some(permit) = self.permits.last_mut() {
            permit.restart_clock();
        }
    }

    /// Resolves once the client is too slow while others wait. Its cell has `cell_bytes` so far.
    pub async fn forfeited(&self, cell_bytes: usize) -> Error {
        match self.permits.last() {
            Some(permit) => permit.forfeited(cell_bytes).await,
            None => std::future::pending().await,
        }
    }

    /// Shares the memory out among the stripe's cells. Each gives its part back when it is dropped.
    pub fn hand_to(mut self, cells: Vec<Bytes>) -> Vec<Bytes> {
        let share_bytes = self.bytes().div_ceil(cells.len() as u64);
        let attach = |bytes| {
            let _permits = self.split(share_bytes);
            Bytes::from_owner(SentCell { bytes, _permits })
        };
        cells.into_iter().map(attach).collect()
    }

    fn split(&mut self, mut bytes: u64) -> Vec<Permit> {
        let mut parts = Vec::new();
        for permit in &mut self.permits {
            let part_bytes = bytes.min(permit.bytes());
            if part_bytes > 0 {
                parts.push(permit.split(part_bytes));
                bytes -= part_bytes;
            }
        }
        parts
    }
}

impl AsRef<[u8]> for SentCell {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_cell_holds_its_share_of_the_stripe_until_its_last_slice_is_dropped() {
        let memory = Memory::new(8000);
        let mut stripe = StripeMemory::default();
        for bytes in [100, 200] {
            stripe.grow(&memory, bytes, 300).await;
        }
        let cells = stripe.hand_to(vec![Bytes::from_static(&[0; 100]); 3]);
        assert_eq!(memory.common.used_in_all(), 300);
        let unsent = cells[1].slice(50..);
        drop(cells);
        assert_eq!(memory.common.used_in_all(), 100);
        drop(unsent);
        assert_eq!(memory.common.used_in_all(), 0);
    }
}
