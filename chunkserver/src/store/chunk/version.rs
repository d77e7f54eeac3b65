//! One version of a chunk.

use std::ops::Range;
use std::time::{Duration, SystemTime};

use super::extent::{Extent, overlay};
use crate::device::BLOCK_BYTES;
use crate::format::{ChunkRecord, ExtentRecord};
use crate::limits::{CHUNK_BYTES_MAX, SHARD_BYTES_MAX};
use crate::meta::Record;
use crate::store::ids::{EntryNumber, SegmentId};
use crate::{Attributes, ChunkInfo, Version};

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Chunk {
    pub key: String,
    pub version: EntryNumber,
    /// The version that appends have grown into this one.
    pub grown_from: Option<EntryNumber>,
    pub length: u64,
    pub crc32c: u32,
    pub modified_micros: u64,
    pub attributes: Attributes,
    pub extents: Vec<Extent>,
    /// The segment whose log states this version. A chunk inside an entry has none.
    pub noted_in: Option<SegmentId>,
    /// Some of the chunk's bytes are beyond repair.
    pub lost: bool,
    /// Edits have left it in so many extents that it should be written again.
    pub fragmented: bool,
}

/// Whether a record from the drives is safe to compute with.
pub fn is_well_formed(chunk: &ChunkRecord) -> bool {
    let is_sane = |extent: &ExtentRecord| {
        (1..=CHUNK_BYTES_MAX).contains(&extent.length)
            && extent.at.max(extent.skip) <= 2 * CHUNK_BYTES_MAX
            && (1..=SHARD_BYTES_MAX / BLOCK_BYTES).contains(&(extent.shard_blocks as usize))
    };
    !chunk.key.is_empty() && chunk.length <= CHUNK_BYTES_MAX && chunk.extents.iter().all(is_sane)
}

impl Record for Chunk {
    fn version(&self) -> Version {
        Version(self.version.0)
    }

    fn length(&self) -> u64 {
        self.length
    }

    fn attributes(&self) -> &Attributes {
        &self.attributes
    }
}

impl Chunk {
    /// All versions of one origin agree on every byte that they share.
    pub fn origin(&self) -> EntryNumber {
        self.grown_from.unwrap_or(self.version)
    }

    /// Whether the chunk keeps a segment alive, with its bytes or with a statement in its log.
    pub fn refers_to(&self, segment: SegmentId) -> bool {
        let refers = |extent: &Extent| [extent.segment, extent.note_segment()].contains(&segment);
        self.noted_in == Some(segment) || self.extents.iter().any(refers)
    }

    /// The chunk that this commit, found in the log of `segment`, makes of `base`.
    pub fn laid_over(&self, base: Option<Self>, segment: SegmentId) -> Self {
        let base = base
            .filter(|base| base.origin() == self.origin())
            .unwrap_or_default();
        let mut chunk = Self {
            extents: base.extents,
            noted_in: Some(segment),
            lost: self.lost || base.lost,
            fragmented: self.fragmented || base.fragmented,
            ..self.without_extents()
        };
        for mut extent in self.extents.iter().copied() {
            extent.set_note_segment(segment);
            overlay(&mut chunk.extents, extent);
        }
        chunk
    }

    /// The parts of its extents within a range.
    pub fn extents_in(&self, range: Range<u64>) -> impl Iterator<Item = Extent> {
        let first = (self.extents).partition_point(|extent| extent.range().end <= range.start);
        let extents = self.extents[first..].iter();
        extents.map_while(move |extent| extent.clip(&range))
    }

    /// A copy that says what the chunk is, and not where it lies.
    pub fn without_extents(&self) -> Self {
        Self {
            key: self.key.clone(),
            attributes: self.attributes.clone(),
            extents: Vec::new(),
            noted_in: None,
            ..*self
        }
    }

    pub fn into_info(self) -> ChunkInfo {
        ChunkInfo {
            key: self.key,
            length: self.length,
            version: Version(self.version.0),
            crc32c: self.crc32c,
            modified: SystemTime::UNIX_EPOCH + Duration::from_micros(self.modified_micros),
            attributes: self.attributes,
        }
    }

    pub fn to_record(&self) -> ChunkRecord {
        let implied = self.extents.last().map(|last| last.segment);
        let noted_in = self.noted_in.filter(|&segment| Some(segment) != implied);
        ChunkRecord {
            key: self.key.clone(),
            version: self.version.0,
            grown_from: self.grown_from.map_or(0, |origin| origin.0),
            length: self.length,
            crc32c: self.crc32c,
            modified_micros: self.modified_micros,
            attributes: self.attributes.clone(),
            extents: self.extents.iter().map(Into::into).collect(),
            noted_in: noted_in.map_or(0, |segment| segment.0),
            lost: self.lost,
            fragmented: self.fragmented,
        }
    }
}

impl From<ChunkRecord> for Chunk {
    fn from(record: ChunkRecord) -> Self {
        Self {
            noted_in: record.note_segment().map(SegmentId),
            key: record.key,
            version: EntryNumber(record.version),
            grown_from: (record.grown_from != 0).then_some(EntryNumber(record.grown_from)),
            length: record.length,
            crc32c: record.crc32c,
            modified_micros: record.modified_micros,
            attributes: record.attributes,
            extents: record.extents.iter().map(Into::into).collect(),
            lost: record.lost,
            fragmented: record.fragmented,
        }
    }
}
