//! Every byte that the store puts on a drive, and nothing else.
//! `docs/internals/format.md` is its manual.

mod block;
mod checkpoint;
mod entry;
mod filter;
mod header;
mod index;
mod root;
#[cfg(test)]
mod tests;

pub(crate) use block::{Block, BlockBuilder, BlockCursor};
pub(crate) use checkpoint::{
    Item, Keyed, Listed, LostNumbers, MemberRecord, Record, RecordReader, SegmentRecord, Span,
    Summary,
};
pub(crate) use entry::{ChangeRecord, ChunkRecord, EntryRecord, ExtentRecord, Log};
pub(crate) use header::{CRC_BLOCK_BYTES, Code, HEADER_BYTES, Header, Kind};
pub(crate) use index::{
    BlockPlace, BucketRecord, PageValue, PartRecord, RecentFields, RunRecord, RunsRecord, Slot,
    TotalsRecord, UsageRecord,
};
pub(crate) use root::{
    DriveNote, DriveRecord, DriveRole, LastStripe, ROOT_AREA_BYTES, Root, RootError, ZONE_BYTES_MIN,
};

use crate::Lifetime;

/// The format that this build writes, and the newest that it reads. Only roots state it.
pub(crate) const VERSION: u32 = 3;

const SEQUENCE_BITS: u32 = 40;

/// Entries, segments and roots are numbered (epoch, sequence), packed so that they order as one
/// integer. This is sequence 0, which no entry or segment takes.
pub(crate) fn epoch_start(epoch: u32) -> u64 {
    u64::from(epoch) << SEQUENCE_BITS
}

pub(crate) fn epoch_of(number: u64) -> u32 {
    (number >> SEQUENCE_BITS) as u32
}

/// The last epoch that a number has room for.
pub(crate) const EPOCH_MAX: u32 = (1 << (64 - SEQUENCE_BITS)) - 1;

pub(crate) fn lifetime_code(lifetime: Lifetime) -> u8 {
    match lifetime {
        Lifetime::Short => 1,
        Lifetime::Long => 2,
        _ => 0,
    }
}

pub(crate) fn lifetime_of(code: u32) -> Lifetime {
    match code {
        1 => Lifetime::Short,
        2 => Lifetime::Long,
        _ => Lifetime::Medium,
    }
}
