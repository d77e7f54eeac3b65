//! A chunk as a list of ranges of blobs, and cutting and joining such lists.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use bytes::{Buf, BufMut};
use chunkserver_ec::crc32c_combine;

use super::names::BlobId;

const ENCODED_BYTES: usize = 36;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Extent {
    /// `None` for a run of zeros.
    pub blob: Option<BlobId>,
    pub offset: u64,
    pub length: u64,
    pub crc32c: u32,
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Extents(Vec<Extent>);

/// The CRCs of blobs' bytes before some offsets. Cutting an extent needs them.
#[derive(Default)]
pub struct PrefixCrcs {
    pub known: BTreeMap<(BlobId, u64), u32>,
    /// CRCs that a cut needed and did not find in `known`. Its result is wrong until they are read.
    pub wanted: BTreeSet<(BlobId, u64)>,
}

impl PrefixCrcs {
    fn of(&mut self, blob: BlobId, offset: u64) -> u32 {
        let known = self.known.get(&(blob, offset)).copied();
        self.wanted
            .extend((known.is_none() && offset > 0).then_some((blob, offset)));
        known.unwrap_or(0)
    }

    /// The CRC of `part`, which lies within `whole`.
    fn crc_of(&mut self, whole: Extent, part: Extent) -> u32 {
        let Some(blob) = whole.blob else {
            return Extent::zeros(part.length).crc32c;
        };
        if whole.offset == 0 {
            self.known.insert((blob, whole.length), whole.crc32c);
        }
        // A CRC is linear, so joining the two takes the shorter prefix out of the longer.
        crc32c_combine(
            self.of(blob, part.offset),
            self.of(blob, part.offset + part.length),
            part.length,
        )
    }
}

impl Extent {
    pub fn zeros(length: u64) -> Self {
        Self {
            blob: None,
            offset: 0,
            length,
            crc32c: !crc32c_combine(!0, 0, length),
        }
    }
}

impl Extents {
    pub fn as_slice(&self) -> &[Extent] {
        &self.0
    }

    pub fn length(&self) -> u64 {
        self.0.iter().map(|extent| extent.length).sum()
    }

    pub fn crc32c(&self) -> u32 {
        (self.0.iter()).fold(0, |crc, extent| {
            crc32c_combine(crc, extent.crc32c, extent.length)
        })
    }

    /// Joins an extent to the last if it continues that.
    pub fn push(&mut self, extent: Extent) {
        match self.0.last_mut() {
            _ if extent.length == 0 => {}
            Some(last)
                if last.blob == extent.blob
                    && (last.blob.is_none() || last.offset + last.length == extent.offset) =>
            {
                last.crc32c = crc32c_combine(last.crc32c, extent.crc32c, extent.length);
                last.length += extent.length;
            }
            _ => self.0.push(extent),
        }
    }

    /// Each extent that has bytes of `range`, and its part that has only those. The part keeps
    /// the CRC of the whole.
    pub fn within(&self, range: Range<u64>) -> impl Iterator<Item = (Extent, Extent)> {
        let mut end = 0;
        self.0.iter().filter_map(move |&whole| {
            let start = end;
            end += whole.length;
            let from = range.start.clamp(start, end);
            let to = range.end.clamp(start, end);
            (from < to).then(|| {
                (
                    whole,
                    Extent {
                        offset: whole.offset + from - start,
                        length: to - from,
                        ..whole
                    },
                )
            })
        })
    }

    pub fn push_range(&mut self, source: &Self, range: Range<u64>, crcs: &mut PrefixCrcs) {
        for (whole, part) in source.within(range) {
            let crc32c = if part == whole {
                whole.crc32c
            } else {
                crcs.crc_of(whole, part)
            };
            self.push(Extent { crc32c, ..part });
        }
    }

    /// This list with `extent` over it at `start`. A gap before that is zeros.
    pub fn overwritten(&self, start: u64, extent: Extent, crcs: &mut PrefixCrcs) -> Self {
        let mut new = Self::default();
        new.push_range(self, 0..start, crcs);
        new.push(Extent::zeros(start.saturating_sub(self.length())));
        new.push(extent);
        new.push_range(self, start + extent.length..u64::MAX, crcs);
        new
    }

    /// Whether reading the chunk is mostly seeks.
    pub fn is_scattered(&self) -> bool {
        self.0.len() as u64 > 16 + (self.length() >> 20)
    }

    /// How many bytes the list takes from each blob.
    pub fn uses(&self) -> BTreeMap<BlobId, i64> {
        let mut uses = BTreeMap::new();
        for extent in &self.0 {
            if let Some(blob) = extent.blob {
                *uses.entry(blob).or_default() += extent.length as i64;
            }
        }
        uses
    }

    pub fn encode(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(self.0.len() * ENCODED_BYTES);
        for extent in &self.0 {
            bytes.put_u128(extent.blob.unwrap_or_default().as_u128());
            bytes.put_u64(extent.offset);
            bytes.put_u64(extent.length);
            bytes.put_u32(extent.crc32c);
        }
        bytes
    }

    /// `None` unless the bytes are a list of `length`.
    pub fn decode(bytes: &[u8], length: u64) -> Option<Self> {
        let decode = |mut bytes: &[u8]| Extent {
            blob: Some(BlobId::from_u128(bytes.get_u128())).filter(|blob| !blob.is_nil()),
            offset: bytes.get_u64(),
            length: bytes.get_u64(),
            crc32c: bytes.get_u32(),
        };
        let list = Self(bytes.chunks_exact(ENCODED_BYTES).map(decode).collect());
        let sum = (list.0.iter()).try_fold(0u64, |sum, extent| sum.checked_add(extent.length));
        (bytes.len().is_multiple_of(ENCODED_BYTES) && sum == Some(length)).then_some(list)
    }
}

impl FromIterator<Extent> for Extents {
    fn from_iter<I: IntoIterator<Item = Extent>>(extents: I) -> Self {
        let mut list = Self::default();
        extents.into_iter().for_each(|extent| list.push(extent));
        list
    }
}
