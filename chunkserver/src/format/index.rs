//! What a checkpoint records of the index, and the entries of the index's pages.

use std::collections::BTreeMap;

use prost::Message;
use prost::encoding::{decode_varint, encode_varint};

/// Where in the index a chunk is listed. Each chunk is in [`ALL`](Self::ALL), and in the group of
/// each segment that it refers to.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Message)]
pub(crate) struct Slot {
    /// A segment's number, or one of the three below.
    #[prost(uint64, tag = "1")]
    pub group: u64,
    /// Orders the chunks of a group, before their keys do.
    #[prost(uint64, tag = "2")]
    pub position: u64,
}

impl Slot {
    pub(crate) const ALL: Self = Self::first_of(0);
    pub(crate) const LOST: Self = Self::first_of(1);
    /// Its positions are the times of the chunks.
    pub(crate) const FRAGMENTED: Self = Self::first_of(2);

    pub(crate) const fn first_of(group: u64) -> Self {
        Self { group, position: 0 }
    }

    /// Makes `out` the key of a page's entry: an *address*. Addresses sort as slots and then keys do.
    pub(crate) fn write_address(self, key: &[u8], out: &mut Vec<u8>) {
        out.clear();
        out.extend_from_slice(&self.group.to_be_bytes());
        out.extend_from_slice(&self.position.to_be_bytes());
        out.extend_from_slice(key);
    }

    pub(crate) fn address(self, key: &[u8]) -> Vec<u8> {
        let mut address = Vec::with_capacity(size_of::<Self>() + key.len());
        self.write_address(key, &mut address);
        address
    }

    pub(crate) fn split_address(address: &[u8]) -> Option<(Self, &[u8])> {
        let (group, rest) = address.split_first_chunk()?;
        let (position, key) = rest.split_first_chunk()?;
        let slot = Self {
            group: u64::from_be_bytes(*group),
            position: u64::from_be_bytes(*position),
        };
        Some((slot, key))
    }
}

/// The value of a page's entry.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum PageValue<'a> {
    /// The chunk is no longer in this slot, whatever older runs say.
    Removed,
    /// The chunk is in this slot. Its record is in [`Slot::ALL`].
    Bare,
    /// The fields of the chunk's record that follow its key.
    Fields(&'a [u8]),
}

impl<'a> PageValue<'a> {
    pub(crate) fn write(self, out: &mut Vec<u8>) {
        out.clear();
        match self {
            Self::Removed => {}
            Self::Bare => out.push(0),
            Self::Fields(fields) => {
                out.push(1);
                out.extend_from_slice(fields);
            }
        }
    }

    pub(crate) fn decode(bytes: &'a [u8]) -> Option<Self> {
        match bytes {
            [] => Some(Self::Removed),
            [0] => Some(Self::Bare),
            [1, fields @ ..] => Some(Self::Fields(fields)),
            _ => None,
        }
    }
}

/// Where a block lies among the bytes of its part.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub(crate) struct BlockPlace {
    #[prost(uint64, tag = "1")]
    pub offset: u64,
    #[prost(uint64, tag = "2")]
    pub length: u64,
}

impl BlockPlace {
    pub(crate) const VALUE_BYTES_MAX: usize = 20;

    pub(crate) fn end(self) -> u64 {
        self.offset.saturating_add(self.length)
    }

    /// The value of the entry that points at the block.
    pub(crate) fn to_value(self) -> Vec<u8> {
        let mut value = Vec::new();
        encode_varint(self.offset, &mut value);
        encode_varint(self.length, &mut value);
        value
    }

    pub(crate) fn of_value(mut value: &[u8]) -> Option<Self> {
        Some(Self {
            offset: decode_varint(&mut value).ok()?,
            length: decode_varint(&mut value).ok()?,
        })
    }
}

/// The fields that follow those of a [`ChunkRecord`](super::ChunkRecord) in a checkpoint.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct RecentFields {
    /// The number of the table that holds the record.
    #[prost(uint64, tag = "12")]
    pub table: u64,
    /// The slots in which the runs or an older table may list this key.
    #[prost(message, repeated, tag = "13")]
    pub replaces: Vec<Slot>,
    /// The key has no chunk, and the record has only the key.
    #[prost(bool, tag = "14")]
    pub is_deleted: bool,
}

/// The sums over all chunks.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct TotalsRecord {
    #[prost(uint64, tag = "1")]
    pub bytes: u64,
    #[prost(uint64, tag = "2")]
    pub record_bytes: u64,
    #[prost(uint64, tag = "3")]
    pub lost_chunks: u64,
    #[prost(uint64, tag = "4")]
    pub fragmented_chunks: u64,
    #[prost(uint64, tag = "5")]
    pub private_chunks: u64,
    #[prost(string, repeated, tag = "6")]
    pub cluster_prefixes: Vec<String>,
}

/// The sums over the chunks of one S3 bucket. Without any, it has no chunks.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct BucketRecord {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(btree_map = "sint32, sint64", tag = "2")]
    pub counts: BTreeMap<i32, i64>,
}

/// The sums over the chunks that refer to one segment.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub(crate) struct UsageRecord {
    #[prost(uint64, tag = "1")]
    pub segment: u64,
    /// What cleaning the segment would write.
    #[prost(uint64, tag = "2")]
    pub live_bytes: u64,
    #[prost(uint64, tag = "3")]
    pub chunks: u64,
    #[prost(uint64, tag = "4")]
    pub lost_chunks: u64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct RunsRecord {
    /// The runs hold the tables that are numbered below this.
    #[prost(uint64, tag = "1")]
    pub tables: u64,
    /// Oldest first.
    #[prost(message, repeated, tag = "2")]
    pub runs: Vec<RunRecord>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct RunRecord {
    /// In the order of their addresses.
    #[prost(message, repeated, tag = "1")]
    pub parts: Vec<PartRecord>,
    /// Its entries before this address do not count: a merge has taken them.
    #[prost(bytes = "vec", tag = "2")]
    pub start: Vec<u8>,
    /// If this is not 0, the run is what a merge has made so far of this many runs after it.
    #[prost(uint32, tag = "3")]
    pub inputs: u32,
}

/// The blocks of a run that lie in one segment.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct PartRecord {
    #[prost(uint64, tag = "1")]
    pub segment: u64,
    /// The shard size of all its stripes but the last.
    #[prost(uint32, tag = "2")]
    pub shard_bytes: u32,
    /// The block that lists its directories. The part ends with it.
    #[prost(message, required, tag = "3")]
    pub top: BlockPlace,
    #[prost(bytes = "vec", tag = "4")]
    pub last_address: Vec<u8>,
    #[prost(uint64, tag = "5")]
    pub entries: u64,
    /// How many of the entries are in [`Slot::ALL`].
    #[prost(uint64, tag = "6")]
    pub keys: u64,
}
