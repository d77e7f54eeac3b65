//! A checkpoint: length-delimited records, run together over the payloads of its stripes.

use prost::{DecodeError, Message, Oneof};

use super::index::{BucketRecord, RunsRecord, TotalsRecord, UsageRecord};

/// One record of a checkpoint.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Record<'a> {
    /// There are millions of these, so their bytes are passed on as they are.
    Keyed(Keyed, &'a [u8]),
    Item(Item),
    /// A kind that this build does not know, and may skip.
    Unknown,
}

/// The kinds of record that are about one key. Each value is the record's field number.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keyed {
    /// An encoded [`ChunkRecord`](super::ChunkRecord) of a base, which has them in key order.
    InBase = 5,
    /// An encoded [`ChunkRecord`](super::ChunkRecord) of an increment.
    Changed = 6,
    /// The key of a chunk that is gone. Only format 2 writes this.
    Removed = 7,
}

#[derive(Clone, PartialEq, Message)]
struct ItemRecord {
    #[prost(oneof = "Item", tags = "1, 2, 3, 4, 8, 9, 10, 11, 12")]
    item: Option<Item>,
}

/// The other kinds of record.
#[derive(Clone, PartialEq, Oneof)]
pub(crate) enum Item {
    /// Replaces the previous summary, with the lost numbers and listed zones that followed it.
    #[prost(message, tag = "1")]
    Summary(Summary),
    #[prost(message, tag = "2")]
    Lost(LostNumbers),
    #[prost(message, tag = "3")]
    Listed(Listed),
    /// Replaces any earlier record of the same segment.
    #[prost(message, tag = "4")]
    Segment(SegmentRecord),
    #[prost(uint64, tag = "8")]
    RemovedSegment(u64),
    /// Follows each summary, from format 3 on.
    #[prost(message, tag = "9")]
    Totals(TotalsRecord),
    /// Replaces any earlier record of the same segment's usage.
    #[prost(message, tag = "10")]
    Usage(UsageRecord),
    /// Replaces any earlier list of runs.
    #[prost(message, tag = "11")]
    Runs(RunsRecord),
    /// Replaces any earlier record of the same bucket.
    #[prost(message, tag = "12")]
    Bucket(BucketRecord),
}

impl Keyed {
    const ALL: [Self; 3] = [Self::InBase, Self::Changed, Self::Removed];

    /// The byte that starts a length-delimited protobuf field of this number.
    fn tag(self) -> u8 {
        (self as u8) << 3 | 2
    }

    /// Appends a record of this kind to a checkpoint's bytes.
    pub(crate) fn write(self, bytes: &[u8], out: &mut Vec<u8>) {
        let delimit = |length, out: &mut Vec<u8>| {
            prost::encode_length_delimiter(length, out).expect("a vector grows")
        };
        delimit(
            1 + prost::length_delimiter_len(bytes.len()) + bytes.len(),
            out,
        );
        out.push(self.tag());
        delimit(bytes.len(), out);
        out.extend_from_slice(bytes);
    }
}

impl Item {
    /// Appends the item's record to a checkpoint's bytes.
    pub(crate) fn write(self, out: &mut Vec<u8>) {
        let record = ItemRecord { item: Some(self) };
        record.encode_length_delimited(out).expect("a vector grows");
    }
}

impl<'a> Record<'a> {
    fn decode(bytes: &'a [u8]) -> Result<Self, DecodeError> {
        if let Some((&tag, mut rest)) = bytes.split_first()
            && let Some(kind) = Keyed::ALL.into_iter().find(|kind| kind.tag() == tag)
            && let length = prost::decode_length_delimiter(&mut rest)?
            && let Some(bytes) = rest.get(..length)
        {
            return Ok(Self::Keyed(kind, bytes));
        }
        Ok(ItemRecord::decode(bytes)?
            .item
            .map_or(Self::Unknown, Self::Item))
    }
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
    /// The pass ends with this segment.
    #[prost(uint64, optional, tag = "7")]
    pub scrub_last: Option<u64>,
    /// When the pass began, or the one before it if none is under way.
    #[prost(uint64, tag = "8")]
    pub scrub_began_micros: u64,
    /// When a whole pass last ended.
    #[prost(uint64, optional, tag = "9")]
    pub scrub_ended_micros: Option<u64>,
    /// The store had not made its last flush, so it may go on to lose buffered writes.
    #[prost(bool, tag = "10")]
    pub is_running: bool,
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
    bytes: Vec<u8>,
    read: usize,
}

impl RecordReader {
    pub(crate) fn feed(&mut self, bytes: &[u8]) {
        self.bytes.drain(..std::mem::take(&mut self.read));
        self.bytes.extend_from_slice(bytes);
    }

    /// The next record, or `None` if it has not all arrived.
    pub(crate) fn next(&mut self) -> Result<Option<Record<'_>>, DecodeError> {
        let unread = &self.bytes[self.read..];
        let mut rest = unread;
        let length = match prost::decode_length_delimiter(&mut rest) {
            Ok(length) if length <= rest.len() => length,
            Err(error) if unread.len() >= 10 => return Err(error),
            _ => return Ok(None),
        };
        self.read += unread.len() - rest.len() + length;
        Record::decode(&rest[..length]).map(Some)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.read == self.bytes.len()
    }
}
