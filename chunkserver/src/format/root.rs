//! The record on every drive from which a pool is opened.

use std::collections::BTreeSet;

use bytes::{Buf, BufMut};
use chunkserver_ec::crc32c;
use prost::{Enumeration, Message};

use super::{SegmentRecord, VERSION};
use crate::device::BLOCK_BYTES;
use crate::limits::{DRIVES_MAX, SHARDS_MAX};

/// Roots lie within this much of the start of a root zone.
pub(crate) const ROOT_AREA_BYTES: u64 = 1 << 20;

/// No drive of a pool has smaller zones.
pub(crate) const ZONE_BYTES_MIN: u64 = 64 << 10;

const MAGIC: [u8; 8] = *b"CHNKROOT";
const FRAME_BYTES: usize = 20;

#[derive(Clone, PartialEq, Message)]
pub(crate) struct Root {
    /// The pool's id, as 16 little-endian bytes. Empty on a spare.
    #[prost(bytes = "vec", tag = "1")]
    pub pool: Vec<u8>,
    /// Which drive this copy is on.
    #[prost(fixed64, tag = "2")]
    pub drive_uid: u64,
    /// The root with the greatest number is the pool's.
    #[prost(uint64, tag = "3")]
    pub number: u64,
    /// No later open may use this epoch or an earlier one.
    #[prost(uint32, tag = "4")]
    pub claimed_epoch: u32,
    /// Features that a build may ignore.
    #[prost(uint64, tag = "5")]
    pub compatible_features: u64,
    /// Features without which a build must not open the pool. None is defined.
    #[prost(uint64, tag = "6")]
    pub incompatible_features: u64,
    #[prost(uint32, tag = "7")]
    pub data_shards: u32,
    #[prost(uint32, tag = "8")]
    pub parity_shards: u32,
    /// The drive table. A spare lists itself.
    #[prost(message, repeated, tag = "9")]
    pub drives: Vec<DriveRecord>,
    #[prost(uint32, tag = "10")]
    pub next_drive: u32,
    /// The checkpoint's segments, in order, each with the length that counts. None until the pool
    /// is first opened.
    #[prost(message, repeated, tag = "11")]
    pub checkpoint: Vec<SegmentRecord>,
    /// No new segment has more than m members in one failure domain of the table.
    #[prost(bool, tag = "12")]
    pub has_domain_limit: bool,
    /// That limit is to come on as soon as the drives and the data allow it.
    #[prost(bool, tag = "13")]
    pub wants_domain_limit: bool,
    /// The fewest members of a segment that is opened in the checkpoint's listed zones. It is 0 in
    /// format 1, which allows m + 1.
    #[prost(uint32, tag = "14")]
    pub log_width_min: u32,
    #[prost(message, repeated, tag = "15")]
    pub notes: Vec<DriveNote>,
    /// How many chunks the checkpoint holds, for a recovery that cannot read it. 0 if not known.
    #[prost(uint64, tag = "16")]
    pub chunk_count: u64,
    /// The store's clock, in microseconds since 1970.
    #[prost(uint64, optional, tag = "17")]
    pub clock_micros: Option<u64>,
    /// The k that the pool was formatted with, once its code has changed.
    #[prost(uint32, optional, tag = "18")]
    pub first_data_shards: Option<u32>,
    /// The segments before this one are converted, unless they have the pool's code.
    #[prost(uint64, tag = "19")]
    pub converts_before: u64,
    /// The fewest parity shards of any segment, if that is less than `parity_shards`.
    #[prost(uint32, optional, tag = "20")]
    pub least_parity_shards: Option<u32>,
}

/// What was last seen of a drive. Unlike its record, this changes all the time.
#[derive(Clone, PartialEq, Message)]
pub(crate) struct DriveNote {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    /// The newest root that it has flushed. If it shows only older ones, it is an old copy.
    #[prost(uint64, tag = "2")]
    pub held_root: u64,
    #[prost(string, tag = "3")]
    pub path: String,
    #[prost(uint64, tag = "4")]
    pub errors: u64,
    /// The members that it has flushed stripes of most lately. If it lacks the last stripe of one,
    /// it is an old copy.
    #[prost(message, repeated, tag = "5")]
    pub last_writes: Vec<LastStripe>,
}

/// Where a member ends.
#[derive(Clone, Copy, PartialEq, Message)]
pub(crate) struct LastStripe {
    #[prost(uint64, tag = "1")]
    pub segment: u64,
    #[prost(uint32, tag = "2")]
    pub zone: u32,
    #[prost(uint64, tag = "3")]
    pub end: u64,
}

#[derive(Clone, PartialEq, Message)]
pub(crate) struct DriveRecord {
    #[prost(uint32, tag = "1")]
    pub id: u32,
    /// Random, and given when the drive is formatted.
    #[prost(fixed64, tag = "2")]
    pub uid: u64,
    #[prost(string, tag = "3")]
    pub serial: String,
    #[prost(string, tag = "4")]
    pub domain: String,
    /// How many of its zones can hold stripes.
    #[prost(uint32, tag = "5")]
    pub zones: u32,
    #[prost(uint64, tag = "6")]
    pub zone_bytes: u64,
    #[prost(enumeration = "DriveRole", tag = "7")]
    pub role: i32,
}

/// What the pool intends for a drive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Enumeration)]
pub(crate) enum DriveRole {
    Active = 0,
    Draining = 1,
    Failed = 2,
    /// Failed, and no longer counted in quorums: the operator accepted its loss.
    WrittenOff = 3,
}

impl DriveRecord {
    /// Whether the drive counts towards the size of a quorum.
    pub(crate) fn is_voter(&self) -> bool {
        self.role() != DriveRole::WrittenOff
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum RootError {
    /// No root starts here, or it is torn.
    Invalid,
    /// Says what this build does not know.
    Newer(String),
}

impl Root {
    /// `None` on a spare.
    pub(crate) fn pool(&self) -> Option<u128> {
        self.pool
            .as_slice()
            .try_into()
            .ok()
            .map(u128::from_le_bytes)
    }

    /// The note on a drive, which is empty in a root of format 1.
    pub(crate) fn note(&self, id: u32) -> DriveNote {
        let note = self.notes.iter().find(|note| note.id == id);
        note.cloned().unwrap_or_default()
    }

    /// The root as whole blocks.
    pub(crate) fn to_blocks(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.put_u32_le(0);
        out.put_u32_le(self.encoded_len() as u32);
        out.put_u32_le(VERSION);
        out.extend(self.encode_to_vec());
        let crc = crc32c(&out[12..]);
        out[8..12].copy_from_slice(&crc.to_le_bytes());
        out.resize(out.len().next_multiple_of(BLOCK_BYTES), 0);
        out
    }

    /// Reads the root at the start of `bytes`. The frame is the same in every format version.
    pub(crate) fn from_blocks(bytes: &[u8]) -> Result<Self, RootError> {
        let frame = bytes
            .get(..FRAME_BYTES)
            .and_then(|frame| frame.strip_prefix(&MAGIC));
        let mut frame = frame.ok_or(RootError::Invalid)?;
        let [crc, length, version] = [(); 3].map(|()| frame.get_u32_le());
        let checked = bytes.get(12..FRAME_BYTES + length as usize);
        let checked = checked
            .filter(|checked| crc32c(checked) == crc)
            .ok_or(RootError::Invalid)?;
        if version > VERSION {
            return Err(RootError::Newer(format!(
                "format {version}, and this release reads up to {VERSION}"
            )));
        }
        let root = Self::decode(&checked[8..]).map_err(|_| RootError::Invalid)?;
        if root.incompatible_features != 0 {
            let features = root.incompatible_features;
            return Err(RootError::Newer(format!(
                "features {features:#x}, which this release lacks"
            )));
        }
        if root.is_sound() {
            Ok(root)
        } else {
            Err(RootError::Invalid)
        }
    }

    /// How many bytes the valid root takes that starts in `block`, without its padding.
    pub(crate) fn stored_bytes(block: &[u8]) -> usize {
        FRAME_BYTES + (&block[12..]).get_u32_le() as usize
    }

    /// Whether a block has a root's magic, or a version and the first field of a pool's root.
    pub(crate) fn is_like_start(block: &[u8]) -> bool {
        block.starts_with(&MAGIC) || matches!(block[16..], [1..=255, 0, 0, 0, 0x0a, 16, ..])
    }

    /// How many drives all of the pool's data is meant to survive.
    pub(crate) fn parity(&self) -> usize {
        self.least_parity_shards.unwrap_or(self.parity_shards) as usize
    }

    fn is_sound(&self) -> bool {
        if self
            .drives
            .iter()
            .any(|drive| drive.zone_bytes < ZONE_BYTES_MIN)
        {
            return false;
        } else if self.pool.is_empty() {
            return self.drives.len() == 1;
        }
        let k = self.data_shards as usize;
        let m = self.parity_shards as usize;
        let ids: BTreeSet<_> = self.drives.iter().map(|drive| drive.id).collect();
        self.pool().is_some()
            && (1..k).contains(&m)
            && k + m <= SHARDS_MAX
            && self
                .first_data_shards
                .is_none_or(|first| first < SHARDS_MAX as u32)
            && (k + m..=DRIVES_MAX).contains(&ids.len())
            && ids.len() == self.drives.len()
    }
}
