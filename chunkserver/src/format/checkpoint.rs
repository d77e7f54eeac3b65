//! A checkpoint: length-delimited records, run together over the payloads of its stripes.

use bytes::{Buf, Bytes, BytesMut};
use prost::{DecodeError, Message, Oneof};

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Record {
    /// `None` is a kind that this build does not know, and may skip.
    #[prost(oneof = "Item", tags = "1, 2, 3, 4, 5")]
    pub item: Option<Item>,
}

/// Written in this order. Chunks are in byte order of their keys.
#[derive(Clone, PartialEq, Oneof)]
pub(crate) enum Item {
    #[prost(message, tag = "1")]
    Summary(Summary),
    #[prost(message, tag = "2")]
    Lost(LostNumbers),
    #[prost(message, tag = "3")]
    Listed(Listed),
    #[prost(message, tag = "4")]
    Segment(SegmentRecord),
    /// An encoded [`Chunk`](super::Chunk).
    #[prost(bytes = "bytes", tag = "5")]
    Chunk(Bytes),
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Summary {
    /// The checkpoint is the state after this entry.
    #[prost(uint64, tag = "1")]
    pub number: u64,
    /// Segments opened later have this id or a greater one.
    #[prost(uint64, tag = "2")]
    pub next_segment: u64,
    #[prost(uint64, tag = "3")]
    pub chunks: u64,
    /// The scrub goes on with this segment.
    #[prost(uint64, tag = "4")]
    pub scrub_next: u64,
    /// When the scrub last ended a segment.
    #[prost(uint64, tag = "5")]
    pub scrubbed_micros: u64,
    /// The pass was asked for, and runs at full speed.
    #[prost(bool, tag = "6")]
    pub scrub_demanded: bool,
}

/// Entries that never took effect: voided ones, and the rest of each epoch.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct LostNumbers {
    #[prost(uint64, tag = "1")]
    pub first: u64,
    #[prost(uint64, tag = "2")]
    pub last: u64,
}

/// The free zones of a drive in which log segments may be opened until the next checkpoint.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Listed {
    #[prost(uint32, tag = "1")]
    pub drive: u32,
    #[prost(uint32, repeated, tag = "2")]
    pub zones: Vec<u32>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct SegmentRecord {
    #[prost(uint64, tag = "1")]
    pub id: u64,
    #[prost(fixed64, tag = "2")]
    pub nonce: u64,
    #[prost(uint32, tag = "3")]
    pub data_shards: u32,
    #[prost(uint32, tag = "4")]
    pub lifetime: u32,
    /// The end of its last durable stripe.
    #[prost(uint64, tag = "5")]
    pub length: u64,
    #[prost(message, repeated, tag = "6")]
    pub members: Vec<MemberRecord>,
    /// If present, stripes from here on may hold entries after the checkpoint.
    #[prost(uint64, optional, tag = "7")]
    pub scan_from: Option<u64>,
    /// If present, stripes within this cannot be decoded, and chunks may still lie in them.
    #[prost(message, optional, tag = "8")]
    pub holes: Option<Span>,
}

/// A range of offsets in a segment's zones.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct Span {
    #[prost(uint64, tag = "1")]
    pub start: u64,
    #[prost(uint64, tag = "2")]
    pub end: u64,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct MemberRecord {
    /// Absent if the member has no zone.
    #[prost(uint32, optional, tag = "1")]
    pub drive: Option<u32>,
    #[prost(uint32, tag = "2")]
    pub zone: u32,
    /// If present, the member was ended or found damaged here.
    #[prost(uint64, optional, tag = "3")]
    pub valid: Option<u64>,
}

/// Cuts a checkpoint into records as its stripes arrive.
#[derive(Default)]
pub(crate) struct RecordReader {
    unread: BytesMut,
}

impl RecordReader {
    pub(crate) fn feed(&mut self, bytes: &[u8]) {
        self.unread.extend_from_slice(bytes);
    }

    /// The next record, or `None` if it has not all arrived.
    pub(crate) fn next(&mut self) -> Result<Option<Record>, DecodeError> {
        let mut rest = &self.unread[..];
        let length = match prost::decode_length_delimiter(&mut rest) {
            Ok(length) if length <= rest.len() => length,
            Err(error) if self.unread.len() >= 10 => return Err(error),
            _ => return Ok(None),
        };
        self.unread.advance(self.unread.len() - rest.len());
        Record::decode(self.unread.split_to(length).freeze()).map(Some)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.unread.is_empty()
    }
}
