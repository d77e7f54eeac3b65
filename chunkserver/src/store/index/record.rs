//! A chunk's record as the index holds it, and the slots that list it.

use std::borrow::Borrow;
use std::cmp::Ordering;
use std::sync::Arc;

use prost::Message;
use smallvec::SmallVec;

use crate::format::{ChunkRecord, PageValue, RecentFields, Slot};
use crate::store::chunk::{Chunk, entry_allowance_bytes, is_well_formed};

/// The slots of a chunk in more segments than this hold no copy of its record. The copies would
/// grow with the square of its extents.
const COPIED_SEGMENTS_MAX: usize = 2;

/// An encoded chunk, or only a key. Two are equal if their keys are.
#[derive(Clone)]
pub struct Encoded {
    /// The key's field, the chunk's other fields, and any [`RecentFields`].
    bytes: Arc<[u8]>,
    key_end: u32,
    chunk_end: u32,
}

/// A chunk in one of its slots. It also marks a place in the index's order.
pub type Listed = (Slot, Encoded);

impl Encoded {
    fn new(bytes: &[u8], chunk_end: usize) -> Option<Self> {
        let (_, fields) = ChunkRecord::split_key(bytes)?;
        Some(Self {
            key_end: (bytes.len() - fields.len()) as u32,
            chunk_end: chunk_end as u32,
            bytes: bytes.into(),
        })
    }

    pub fn of_key(key: &str) -> Self {
        let bytes = ChunkRecord::join_key(key.as_bytes(), &[]);
        Self::new(&bytes, bytes.len()).expect("it has a key")
    }

    /// The record of a table. Without a chunk, it says that the key has none.
    pub(super) fn recent(key: &str, chunk: Option<&ChunkRecord>, recent: &RecentFields) -> Self {
        let mut bytes = Vec::with_capacity(512);
        match chunk {
            Some(chunk) => chunk.encode(&mut bytes).expect("a vector grows"),
            None => bytes.extend(ChunkRecord::join_key(key.as_bytes(), &[])),
        }
        let chunk_end = bytes.len();
        recent.encode(&mut bytes).expect("a vector grows");
        Self::new(&bytes, chunk_end).expect("it has a key")
    }

    /// The chunk of a page's entry. `None` if it is not safe to compute with.
    pub fn of_page(key: &[u8], fields: &[u8]) -> Option<Self> {
        let bytes = ChunkRecord::join_key(key, fields);
        ChunkRecord::decode(&bytes[..])
            .ok()
            .filter(is_well_formed)?;
        Self::new(&bytes, bytes.len()).filter(Self::has_chunk)
    }

    pub fn key_bytes(&self) -> &[u8] {
        let length_bytes = 1 + self.bytes[1..]
            .iter()
            .take_while(|&&byte| byte >= 0x80)
            .count();
        &self.bytes[1 + length_bytes..self.key_end as usize]
    }

    pub fn key(&self) -> &str {
        str::from_utf8(self.key_bytes()).expect("keys are text")
    }

    pub fn has_chunk(&self) -> bool {
        self.chunk_end > self.key_end
    }

    /// The chunk's fields after its key.
    pub fn fields(&self) -> &[u8] {
        &self.bytes[self.key_end as usize..self.chunk_end as usize]
    }

    /// As a checkpoint has it.
    pub(super) fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub(super) fn record(&self) -> ChunkRecord {
        ChunkRecord::decode(&self.bytes[..self.chunk_end as usize]).expect("it was checked")
    }

    pub(super) fn recent_fields(&self) -> RecentFields {
        RecentFields::decode(&self.bytes[self.chunk_end as usize..]).expect("it was encoded here")
    }

    pub fn decode(&self) -> Chunk {
        self.record().into()
    }
}

impl Borrow<[u8]> for Encoded {
    fn borrow(&self) -> &[u8] {
        self.key_bytes()
    }
}

impl Ord for Encoded {
    fn cmp(&self, other: &Self) -> Ordering {
        self.key_bytes().cmp(other.key_bytes())
    }
}

impl PartialOrd for Encoded {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.cmp(other))
    }
}

impl PartialEq for Encoded {
    fn eq(&self, other: &Self) -> bool {
        self.key_bytes() == other.key_bytes()
    }
}

impl Eq for Encoded {}

/// One chunk's claim on one segment.
#[derive(Clone, Copy)]
pub(super) struct Reference {
    pub slot: Slot,
    /// What cleaning the segment would write for the chunk: its bytes there, and its record.
    pub bytes: u64,
}

/// The slots of a chunk, apart from [`Slot::ALL`].
#[derive(Default)]
pub struct Listings {
    /// One for every segment that holds bytes of the chunk or states it.
    pub(super) references: SmallVec<[Reference; 2]>,
    pub(super) is_lost: bool,
    /// The chunk's time, if it is fragmented and can be read.
    pub(super) fragmented: Option<u64>,
    pub(super) encoded_bytes: usize,
}

impl Listings {
    pub fn of_encoded(encoded: &Encoded) -> Self {
        Self::of(&encoded.record())
    }

    pub(super) fn of(chunk: &ChunkRecord) -> Self {
        let encoded_bytes = chunk.encoded_len();
        let notes = chunk.extents.iter().map(|extent| extent.noted_in);
        let notes = notes.chain([chunk.noted_in]).map(|segment| (segment, None));
        let data = (chunk.extents.iter()).map(|extent| (extent.segment, Some(extent)));
        let mut parts: SmallVec<[_; 4]> = data.chain(notes).collect();
        parts.retain(|&mut (segment, _)| segment > Slot::FRAGMENTED.group);
        parts.sort_by_key(|&(segment, _)| segment);
        // A note lists only the extents that lie in its victim, or that the victim states.
        let later_extents = chunk.extents.iter().skip(1);
        let listed_bytes: usize = later_extents.map(|extent| 2 + extent.encoded_len()).sum();
        let references = parts.chunk_by(|a, b| a.0 == b.0).map(|parts| {
            let (group, first) = parts[0];
            let lengths = parts.iter().filter_map(|&(_, extent)| Some(extent?.length));
            let record_bytes = encoded_bytes - listed_bytes + entry_allowance_bytes(parts.len());
            // A segment's chunks are listed in the order in which they lie.
            let position = first.map_or(0, |first| {
                u64::from(first.stripe_block) << 32 | first.skip.min(u32::MAX.into())
            });
            Reference {
                slot: Slot { group, position },
                bytes: lengths.sum::<u64>() + record_bytes as u64,
            }
        });
        Self {
            references: references.collect(),
            is_lost: chunk.lost,
            fragmented: (chunk.fragmented && !chunk.lost).then_some(chunk.modified_micros),
            encoded_bytes,
        }
    }

    pub fn slots(&self) -> impl Iterator<Item = Slot> {
        let fragmented = self.fragmented.map(|position| Slot {
            position,
            ..Slot::FRAGMENTED
        });
        let of_segments = self.references.iter().map(|reference| reference.slot);
        let lost = self.is_lost.then_some(Slot::LOST);
        lost.into_iter().chain(fragmented).chain(of_segments)
    }

    /// Whether the slots hold copies of the record, so that listing them takes no lookups.
    pub(super) fn are_copies(&self) -> bool {
        self.references.len() <= COPIED_SEGMENTS_MAX
    }

    /// What a page holds in these slots.
    pub fn value<'a>(&self, encoded: &'a Encoded) -> PageValue<'a> {
        match self.are_copies() {
            true => PageValue::Fields(encoded.fields()),
            false => PageValue::Bare,
        }
    }
}
