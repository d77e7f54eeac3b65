//! The bytes and entries that an open segment will write next: one stripe, or a block of them.
//!
//! In one stripe, a chunk of 4 MiB lies on four drives or more, and each costs its reader a seek.
//! A *block* is several stripes whose bytes run down the columns, so that chunk lies on one drive
//! or two. Its entries follow in a stripe of their own.

use std::sync::atomic::AtomicU64;
use std::sync::{Arc, OnceLock};

use tokio::time::Instant;

use crate::device::BLOCK_BYTES;
use crate::format::{HEADER_BYTES, Header};
use crate::queue::ZoneWriter;
use crate::store::chunk::Extent;
use crate::store::ids::{EntryNumber, MoveId};
use crate::store::stripe::Piece;

/// Stands for entries that go into the log of the gathered stripe.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Logged {
    /// The transaction whose first entry has this number.
    Transaction(EntryNumber),
    /// A move's note, by its index.
    Note(MoveId, usize),
}

/// Entries in a stripe's log, with the extents that they get when the stripe is sealed.
pub type LoggedExtents = (Logged, Vec<Extent>);

/// What can still be gathered.
#[derive(Clone, Copy)]
pub struct Room {
    pub data_bytes: usize,
    /// What entries may take, unless they share the room of the data.
    pub(super) log_bytes: Option<usize>,
}

impl Room {
    pub fn fits(self, data_bytes: usize, log_bytes: usize) -> bool {
        match self.log_bytes {
            Some(room) => data_bytes <= self.data_bytes && log_bytes <= room,
            None => data_bytes + log_bytes <= self.data_bytes,
        }
    }
}

/// Stripes that have their place, and are yet to be encoded and written.
pub struct SealedStripes {
    /// The headers lack their CRCs. Those of a block's rows are complete otherwise.
    pub rows: Vec<Header>,
    /// The stripe with the log, which holds the pieces too if there are no rows. It lacks the
    /// sizes of its payload and its log.
    pub last: Option<Header>,
    pub pieces: Vec<Piece>,
    pub log: Vec<u8>,
    pub zones: Vec<Option<Arc<ZoneWriter>>>,
    pub unwritten: Arc<AtomicU64>,
    pub dispatched: Arc<OnceLock<Instant>>,
}

impl SealedStripes {
    pub fn first(&self) -> &Header {
        self.rows
            .first()
            .or(self.last.as_ref())
            .expect("something was gathered")
    }

    pub fn end(&self) -> u64 {
        self.last
            .as_ref()
            .or(self.rows.last())
            .expect("something was gathered")
            .end()
    }

    /// What they take of each member.
    pub fn member_bytes(&self) -> u64 {
        self.end() - self.first().offset
    }

    /// Fills in the log, and the watermark of all headers.
    pub fn complete(&mut self, log: Vec<u8>, watermark: EntryNumber) {
        let pieces = self.pieces.iter().filter(|_| self.rows.is_empty());
        let data_bytes: usize = pieces.map(|piece| piece.data.len()).sum();
        if let Some(last) = &mut self.last {
            last.log_bytes = log.len();
            last.payload_bytes = data_bytes + log.len();
        }
        for header in self.rows.iter_mut().chain(&mut self.last) {
            header.watermark = watermark.0;
        }
        self.log = log;
    }
}

#[derive(Default)]
pub(super) struct Gathered {
    pub pieces: Vec<Piece>,
    pub data_bytes: usize,
    /// The entries' encoded size, at most.
    pub log_bytes: usize,
    /// What goes into the log, each with the extents here that it is yet to be given.
    pub logged: Vec<LoggedExtents>,
    pub dispatched: Arc<OnceLock<Instant>>,
}

impl Gathered {
    pub fn bytes(&self) -> usize {
        self.data_bytes + self.log_bytes
    }

    /// Lays out the rows and the last stripe from the offset of `next` on, and completes the
    /// extents. What exceeds `stripe_bytes` becomes a block.
    pub fn lay_out(&mut self, next: &Header, stripe_bytes: usize) -> (Vec<Header>, Option<Header>) {
        let is_block = self.data_bytes > 0 && self.bytes() > stripe_bytes;
        let count = if is_block {
            self.data_bytes.div_ceil(stripe_bytes)
        } else {
            0
        };
        let mut offset = next.offset;
        let mut stripe_for = |bytes: usize| {
            let shard_bytes = bytes
                .div_ceil(next.data_shards)
                .next_multiple_of(BLOCK_BYTES);
            let header = Header {
                offset,
                shard_bytes,
                payload_bytes: next.data_shards * shard_bytes,
                ..next.clone()
            };
            offset += (HEADER_BYTES + shard_bytes) as u64;
            header
        };
        let rows: Vec<_> = (0..count)
            .map(|_| stripe_for(self.data_bytes.div_ceil(count)))
            .collect();
        let last_bytes = if is_block {
            self.log_bytes
        } else {
            self.bytes()
        };
        let last = (last_bytes > 0).then(|| stripe_for(last_bytes));
        let first = rows
            .first()
            .or(last.as_ref())
            .expect("something was gathered");
        for extent in self.logged.iter_mut().flat_map(|(_, extents)| extents) {
            *extent = extent.sealed_as(first, count);
        }
        (rows, last)
    }
}
