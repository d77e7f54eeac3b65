//! Log entries and chunk records. They are protocol buffers, so every field is tagged and an
//! unknown one is skipped.

use prost::{Message, Oneof};

use crate::Attributes;

/// The byte that starts a length-delimited field of number 1.
const KEY_TAG: u8 = 0x0a;

/// The entries of one stripe.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct Log {
    #[prost(message, repeated, tag = "1")]
    pub entries: Vec<EntryRecord>,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct EntryRecord {
    /// Its place in the pool's commit order. A note has none.
    #[prost(uint64, tag = "1")]
    pub number: u64,
    /// The version that a commit's extents are laid over, or 0 if they are the whole chunk.
    #[prost(uint64, tag = "2")]
    pub base: u64,
    /// The entry takes effect only together with the next.
    #[prost(bool, tag = "3")]
    pub group_continues: bool,
    /// `None` is a kind that this build does not know, and may skip.
    #[prost(oneof = "ChangeRecord", tags = "4, 5, 6")]
    pub change: Option<ChangeRecord>,
}

#[derive(Clone, PartialEq, Oneof)]
pub(crate) enum ChangeRecord {
    #[prost(message, tag = "4")]
    Commit(ChunkRecord),
    #[prost(string, tag = "5")]
    Delete(String),
    /// For salvage only: restates a chunk, and where some of its bytes lie.
    #[prost(message, tag = "6")]
    Note(ChunkRecord),
}

/// One version of a chunk: in an entry, in a checkpoint, and as the index holds it.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct ChunkRecord {
    #[prost(string, tag = "1")]
    pub key: String,
    #[prost(uint64, tag = "2")]
    pub version: u64,
    /// The version that appends have grown into this one, or 0 for this version itself.
    /// All versions of one origin agree on every byte that they share.
    #[prost(uint64, tag = "3")]
    pub grown_from: u64,
    #[prost(uint64, tag = "4")]
    pub length: u64,
    #[prost(fixed32, tag = "5")]
    pub crc32c: u32,
    #[prost(uint64, tag = "6")]
    pub modified_micros: u64,
    #[prost(btree_map = "string, string", tag = "7")]
    pub attributes: Attributes,
    #[prost(message, repeated, tag = "8")]
    pub extents: Vec<ExtentRecord>,
    /// The segment whose log states this version, or 0 for that of the last extent.
    #[prost(uint64, tag = "9")]
    pub noted_in: u64,
    /// Some of its bytes are beyond repair.
    #[prost(bool, tag = "10")]
    pub lost: bool,
    /// Edits have left it in so many extents that it should be written again.
    #[prost(bool, tag = "11")]
    pub fragmented: bool,
}

impl ChunkRecord {
    /// The segment whose log states this version, for a record from the index or a checkpoint.
    pub(crate) fn note_segment(&self) -> Option<u64> {
        let implied = self.extents.last().map(|last| last.segment);
        (self.noted_in != 0).then_some(self.noted_in).or(implied)
    }

    /// The key of an encoded chunk, which is always its first field, and the fields that follow.
    pub(crate) fn split_key(encoded: &[u8]) -> Option<(&[u8], &[u8])> {
        let mut rest = encoded.strip_prefix(&[KEY_TAG])?;
        let length = prost::decode_length_delimiter(&mut rest).ok()?;
        rest.split_at_checked(length)
    }

    /// The reverse of [`split_key`](Self::split_key).
    pub(crate) fn join_key(key: &[u8], fields: &[u8]) -> Vec<u8> {
        let mut encoded = Vec::with_capacity(3 + key.len() + fields.len());
        encoded.push(KEY_TAG);
        prost::encode_length_delimiter(key.len(), &mut encoded).expect("a vector grows");
        encoded.extend_from_slice(key);
        encoded.extend_from_slice(fields);
        encoded
    }
}

/// A run of a chunk's bytes in consecutive stripes of one shard size and rotation.
#[derive(Clone, Copy, PartialEq, Eq, Message)]
pub(crate) struct ExtentRecord {
    /// Where in the chunk the run starts.
    #[prost(uint64, tag = "1")]
    pub at: u64,
    #[prost(uint64, tag = "2")]
    pub length: u64,
    /// 0 for a run of zeros, which lies nowhere.
    #[prost(uint64, tag = "3")]
    pub segment: u64,
    /// Where the first stripe starts in the member zones, in 4 KiB blocks.
    #[prost(uint32, tag = "4")]
    pub stripe_block: u32,
    /// The shard size, in 4 KiB blocks.
    #[prost(uint32, tag = "5")]
    pub shard_blocks: u32,
    #[prost(uint32, tag = "6")]
    pub rotation: u32,
    /// How many bytes of those stripes' data shards come before the run.
    #[prost(uint64, tag = "7")]
    pub skip: u64,
    /// The segment whose log states this extent, or 0 for its own.
    #[prost(uint64, tag = "8")]
    pub noted_in: u64,
    /// How many data shards those stripes have fewer than the pool's first k,
    #[prost(uint32, tag = "9")]
    pub narrowed_by: u32,
    /// or more.
    #[prost(uint32, tag = "10")]
    pub widened_by: u32,
    /// If this is not 0, the stripes form blocks of one row more, whose bytes run down the columns.
    #[prost(uint32, tag = "11")]
    pub extra_rows: u32,
}
