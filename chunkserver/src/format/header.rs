//! The block before every shard.

use std::ops::Range;

use bytes::{Buf, BufMut};
use chunkserver_ec::crc32c;
use zone_alloc::ZoneAddress;

use super::{lifetime_code, lifetime_of};
use crate::Lifetime;
use crate::device::BLOCK_BYTES;
use crate::limits::{SHARD_BYTES_MAX, SHARDS_MAX};

pub(crate) const HEADER_BYTES: usize = BLOCK_BYTES;
/// Shards are checksummed in blocks of this size. The last may be shorter.
pub(crate) const CRC_BLOCK_BYTES: usize = 64 << 10;

const MAGIC: [u8; 8] = *b"CHNKSTRP";
/// The version of the header's own layout, which all formats share.
const VERSION: u32 = 1;
const CHECKED_FROM: usize = 12;
const POOL_FIELD: Range<usize> = 16..32;
const NO_DRIVE: u32 = u32::MAX;

/// What a segment holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Chunk bytes and numbered entries, which recovery replays.
    Log = 0,
    /// Chunk bytes that the cleaner copied, and notes for salvage.
    Moved = 1,
    Checkpoint = 2,
    /// The blocks of one part of a run.
    Index = 3,
}

/// How many shards of each kind a segment has.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Code {
    pub data_shards: usize,
    pub parity_shards: usize,
}

impl Code {
    pub(crate) fn width(self) -> usize {
        self.data_shards + self.parity_shards
    }

    pub(crate) fn is_sound(self) -> bool {
        self.data_shards >= 1 && self.parity_shards >= 1 && self.width() <= SHARDS_MAX
    }
}

/// Describes a stripe. The members' headers differ only in the member index.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub pool: u128,
    pub segment: u64,
    pub nonce: u64,
    /// Where this header lies in its zone.
    pub offset: u64,
    /// Every entry up to this number was durable or void before the stripe was written.
    pub watermark: u64,
    pub shard_bytes: usize,
    /// How much of the data shards is not padding.
    pub payload_bytes: usize,
    /// How much of the payload, at its end, is log entries.
    pub log_bytes: usize,
    pub kind: Kind,
    pub lifetime: Lifetime,
    pub data_shards: usize,
    /// Shard s lies on member (s + rotation) mod width.
    pub rotation: usize,
    /// The segment's members when it was opened. One that had no drive is `None`.
    pub members: Vec<Option<ZoneAddress>>,
    /// The CRC32C of each block of shard 0, then of shard 1, and so on through the parity.
    pub crcs: Vec<u32>,
}

impl Header {
    pub(crate) fn code(&self) -> Code {
        Code {
            data_shards: self.data_shards,
            parity_shards: self.members.len() - self.data_shards,
        }
    }

    pub(crate) fn blocks_per_shard(&self) -> usize {
        self.shard_bytes.div_ceil(CRC_BLOCK_BYTES)
    }

    pub(crate) fn crc(&self, shard: usize, block: usize) -> u32 {
        self.crcs[shard * self.blocks_per_shard() + block]
    }

    pub(crate) fn shard_on(&self, member: usize) -> usize {
        (member + self.members.len() - self.rotation) % self.members.len()
    }

    /// Where the next stripe starts.
    pub(crate) fn end(&self) -> u64 {
        self.offset + (HEADER_BYTES + self.shard_bytes) as u64
    }

    /// Fills `block` with the header of one member.
    pub(crate) fn encode(&self, member: usize, block: &mut [u8]) {
        let mut out = &mut block[CHECKED_FROM..];
        out.put_u32_le(VERSION);
        out.put_u128_le(self.pool);
        for number in [self.segment, self.nonce, self.offset, self.watermark] {
            out.put_u64_le(number);
        }
        for size in [self.shard_bytes, self.payload_bytes, self.log_bytes] {
            out.put_u32_le(size as u32);
        }
        out.put_slice(&[self.kind as u8, lifetime_code(self.lifetime)]);
        let parity_shards = self.members.len() - self.data_shards;
        for small in [self.data_shards, parity_shards, member, self.rotation, 0, 0] {
            out.put_u8(small as u8);
        }
        for place in &self.members {
            out.put_u32_le(place.map_or(NO_DRIVE, |place| place.drive));
            out.put_u32_le(place.map_or(0, |place| place.zone));
        }
        self.crcs.iter().for_each(|&crc| out.put_u32_le(crc));
        out.fill(0);
        let crc = crc32c(&block[CHECKED_FROM..]);
        let mut out = &mut block[..CHECKED_FROM];
        out.put_slice(&MAGIC);
        out.put_u32_le(crc);
    }

    /// Whether `bytes` start with a block that is no header, but has a header's magic or the id of
    /// `pool` in its place.
    pub(crate) fn is_damaged(bytes: &[u8], pool: u128) -> bool {
        let has_pool = bytes.get(POOL_FIELD) == Some(&pool.to_le_bytes());
        (bytes.starts_with(&MAGIC) || has_pool) && Self::decode(bytes).is_none()
    }

    /// Reads the header at the start of `bytes`, and the index of the member that it is for.
    pub(crate) fn decode(bytes: &[u8]) -> Option<(Self, usize)> {
        let mut input = bytes.get(..HEADER_BYTES)?.strip_prefix(&MAGIC)?;
        if input.get_u32_le() != crc32c(input) || input.get_u32_le() != VERSION {
            return None;
        }
        let pool = input.get_u128_le();
        let [segment, nonce, offset, watermark] = [(); 4].map(|()| input.get_u64_le());
        let [shard_bytes, payload_bytes, log_bytes] = [(); 3].map(|()| input.get_u32_le() as usize);
        let [
            kind,
            lifetime,
            data_shards,
            parity_shards,
            member,
            rotation,
            _,
            _,
        ] = [(); 8].map(|()| usize::from(input.get_u8()));
        let width = data_shards + parity_shards;
        let sound = data_shards >= 1
            && parity_shards >= 1
            && width <= SHARDS_MAX
            && member.max(rotation) < width
            && (BLOCK_BYTES..=SHARD_BYTES_MAX).contains(&shard_bytes)
            && shard_bytes.is_multiple_of(BLOCK_BYTES)
            && payload_bytes <= shard_bytes * data_shards
            && log_bytes <= payload_bytes
            && offset < 1 << 62;
        if !sound {
            return None;
        }
        let members = (0..width).map(|_| {
            let drive = input.get_u32_le();
            let zone = input.get_u32_le();
            (drive != NO_DRIVE).then_some(ZoneAddress { drive, zone })
        });
        let members = members.collect();
        let blocks = width * shard_bytes.div_ceil(CRC_BLOCK_BYTES);
        let header = Self {
            pool,
            segment,
            nonce,
            offset,
            watermark,
            shard_bytes,
            payload_bytes,
            log_bytes,
            kind: *[Kind::Log, Kind::Moved, Kind::Checkpoint, Kind::Index].get(kind)?,
            lifetime: lifetime_of(lifetime as u32),
            data_shards,
            rotation,
            members,
            crcs: (0..blocks).map(|_| input.get_u32_le()).collect(),
        };
        Some((header, member))
    }
}
