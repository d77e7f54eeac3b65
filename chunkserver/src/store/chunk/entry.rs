//! An entry of a stripe's log.

use super::extent::{EXTENT_ENCODED_BYTES_MAX, Extent};
use super::version::{Chunk, is_well_formed};
use crate::format::{ChangeRecord, ChunkRecord, EntryRecord};
use crate::store::ids::EntryNumber;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Given when the entry joins the journal. A note never gets one.
    pub number: EntryNumber,
    /// The version that an append's extents are laid over.
    pub base: Option<EntryNumber>,
    /// The next number belongs to the same transaction.
    pub group_continues: bool,
    pub change: Change,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change {
    Commit(Chunk),
    Delete(String),
    /// For salvage only: restates a chunk, and where some of its bytes lie.
    Note(Chunk),
    /// A kind that this build does not know. It takes a number and changes nothing.
    Unknown,
}

/// The room that a stripe keeps for an entry's frame, its numbers, its `extents`, and one more
/// extent that may still come.
pub fn entry_allowance_bytes(extents: usize) -> usize {
    48 + (extents + 1) * EXTENT_ENCODED_BYTES_MAX
}

impl Entry {
    pub fn new(change: Change) -> Self {
        Self {
            number: EntryNumber::default(),
            base: None,
            group_continues: false,
            change,
        }
    }

    pub fn key(&self) -> &str {
        match &self.change {
            Change::Commit(chunk) | Change::Note(chunk) => &chunk.key,
            Change::Delete(key) => key,
            Change::Unknown => "",
        }
    }

    pub fn chunk(&self) -> Option<&Chunk> {
        match &self.change {
            Change::Commit(chunk) | Change::Note(chunk) => Some(chunk),
            Change::Delete(_) | Change::Unknown => None,
        }
    }

    pub fn chunk_mut(&mut self) -> Option<&mut Chunk> {
        match &mut self.change {
            Change::Commit(chunk) | Change::Note(chunk) => Some(chunk),
            Change::Delete(_) | Change::Unknown => None,
        }
    }

    /// Its extents, except runs of zeros.
    pub fn stored_extents(&self) -> impl Iterator<Item = &Extent> {
        let extents = self.chunk().into_iter().flat_map(|chunk| &chunk.extents);
        extents.filter(|extent| !extent.is_zeros())
    }

    pub fn to_record(&self) -> EntryRecord {
        EntryRecord {
            number: self.number.0,
            base: self.base.map_or(0, |base| base.0),
            group_continues: self.group_continues,
            change: match &self.change {
                Change::Commit(chunk) => Some(ChangeRecord::Commit(chunk.to_record())),
                Change::Delete(key) => Some(ChangeRecord::Delete(key.clone())),
                Change::Note(chunk) => Some(ChangeRecord::Note(chunk.to_record())),
                Change::Unknown => None,
            },
        }
    }

    /// `None` if the record is not safe to compute with.
    pub fn from_record(record: EntryRecord) -> Option<Self> {
        let chunk = |record: ChunkRecord| {
            is_well_formed(&record).then(|| Chunk {
                noted_in: None,
                ..record.into()
            })
        };
        Some(Self {
            number: EntryNumber(record.number),
            base: (record.base != 0).then_some(EntryNumber(record.base)),
            group_continues: record.group_continues,
            change: match record.change {
                Some(ChangeRecord::Commit(record)) => Change::Commit(chunk(record)?),
                Some(ChangeRecord::Delete(key)) => Change::Delete(key),
                Some(ChangeRecord::Note(record)) => Change::Note(chunk(record)?),
                None => Change::Unknown,
            },
        })
    }
}
