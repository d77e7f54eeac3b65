//! How a blob's bytes lie in its shards. `docs/internals/format.md` describes it too.
//!
//! A shard is a row of *cells*, one for each stripe, and then a footer. A cell is some bytes, the
//! CRC of all the blob's bytes before them, and a check. Parity covers the first two.

use std::ops::Range;

use bytes::{BufMut, Bytes};
use chunkserver_ec::{Codec, crc32c, crc32c_append, crc32c_combine};
use prost::Message;

use super::names::BlobId;
use super::versioned::{self, VERSION, Versioned};
use crate::runtime::sizes::FRAME_BYTES;
use crate::{Attributes, Error, ErrorKind, Result};

/// A blob that is no longer than this is mirrored, so that reading it takes one seek.
pub const MIRRORED_BYTES_MAX: u64 = 128 << 10;
/// A full cell is one frame.
pub const CELL_BYTES: usize = 256 << 10;
const _: () = assert!(CELL_BYTES <= FRAME_BYTES);
const CRC_BYTES: usize = 4;
pub const CELL_DATA_BYTES: usize = CELL_BYTES - 2 * CRC_BYTES;
/// A footer ends with its length and its CRC.
pub const FOOTER_END_BYTES: usize = 8;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Layout {
    pub blob: BlobId,
    pub length: u64,
    /// With 1, the shards are mirrors.
    pub data_shards: usize,
    pub parity_shards: usize,
}

/// Where one byte of a blob lies.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Place {
    pub stripe: u64,
    pub shard: usize,
    pub in_cell: usize,
}

/// A cell without its check.
#[derive(Clone)]
pub struct Cell(pub Bytes);

/// What a shard says about itself, for a salvage without the catalog.
#[derive(Clone, Message)]
pub struct Footer {
    #[prost(bytes = "vec", tag = "1")]
    pub blob: Vec<u8>,
    #[prost(uint64, tag = "2")]
    pub length: u64,
    #[prost(uint32, tag = "3")]
    pub data_shards: u32,
    #[prost(uint32, tag = "4")]
    pub parity_shards: u32,
    #[prost(uint32, tag = "5")]
    pub shard: u32,
    #[prost(fixed32, tag = "6")]
    pub crc32c: u32,
    /// Of the chunk that the blob was written for.
    #[prost(string, tag = "7")]
    pub key: String,
    /// The blob's bytes go over those that the chunk had, and do not start it anew.
    #[prost(bool, tag = "8")]
    pub is_edit: bool,
    /// Where in the chunk the blob's bytes belong, in their order.
    #[prost(message, repeated, tag = "9")]
    pub spans: Vec<Span>,
    #[prost(btree_map = "string, string", tag = "10")]
    pub attributes: Attributes,
    #[prost(uint64, tag = "11")]
    pub written_micros: u64,
    #[prost(uint32, tag = "12")]
    pub version: u32,
}

impl Versioned for Footer {
    fn version(&self) -> u32 {
        self.version
    }
}

#[derive(Clone, Copy, Message)]
pub struct Span {
    #[prost(uint64, tag = "1")]
    pub at: u64,
    #[prost(uint64, tag = "2")]
    pub length: u64,
}

fn damaged(what: &str) -> Error {
    Error::new(
        ErrorKind::DataLoss,
        format!("{what} of a shard fails its CRC"),
    )
}

/// Splits off the number that `bytes` end with.
fn last_number(bytes: &[u8]) -> Option<(&[u8], u32)> {
    bytes
        .split_last_chunk()
        .map(|(rest, number)| (rest, u32::from_le_bytes(*number)))
}

impl Layout {
    pub fn width(self) -> usize {
        self.data_shards + self.parity_shards
    }

    pub fn codec(self) -> Result<Codec> {
        Codec::new(self.data_shards, self.parity_shards)
            .map_err(|error| Error::new(ErrorKind::Io, error.to_string()))
    }

    pub fn stripe_bytes(self) -> u64 {
        (self.data_shards * CELL_DATA_BYTES) as u64
    }

    pub fn stripes(self) -> u64 {
        self.length.div_ceil(self.stripe_bytes())
    }

    /// The last stripe's bytes are shared evenly among its cells, and padded with zeros.
    fn cell_data_bytes(self, stripe: u64) -> usize {
        let bytes = self
            .stripe_bytes()
            .min(self.length - stripe * self.stripe_bytes());
        (bytes as usize).div_ceil(self.data_shards)
    }

    pub fn place(self, offset: u64) -> Place {
        let stripe = offset / self.stripe_bytes();
        let in_stripe = (offset % self.stripe_bytes()) as usize;
        let bytes = self.cell_data_bytes(stripe);
        Place {
            stripe,
            shard: in_stripe / bytes,
            in_cell: in_stripe % bytes,
        }
    }

    /// Where in each shard the cells of these stripes lie.
    pub fn in_shard(self, stripes: Range<u64>) -> Range<u64> {
        let last = stripes.end - 1;
        let last_bytes = self.cell_data_bytes(last) + 2 * CRC_BYTES;
        stripes.start * CELL_BYTES as u64..last * CELL_BYTES as u64 + last_bytes as u64
    }

    /// Makes a cell fail its check anywhere but in its own place.
    fn seed(self, stripe: u64, shard: usize) -> u32 {
        crc32c(
            &[
                self.blob.as_bytes(),
                &stripe.to_le_bytes()[..],
                &[shard as u8],
            ]
            .concat(),
        )
    }

    pub fn seal(self, stripe: u64, shard: usize, mut cell: Vec<u8>) -> Bytes {
        cell.put_u32_le(crc32c(&cell) ^ self.seed(stripe, shard));
        cell.into()
    }

    pub fn verify(self, stripe: u64, shard: usize, sealed: Bytes) -> Result<Cell> {
        let cell = last_number(&sealed)
            .filter(|(cell, check)| crc32c(cell) ^ self.seed(stripe, shard) == *check);
        Ok(Cell(
            sealed.slice(..cell.ok_or_else(|| damaged("a cell"))?.0.len()),
        ))
    }

    /// Makes the sealed cells of a stripe from its bytes, which come in pieces of
    /// [`CELL_DATA_BYTES`]. Extends `crc` over them.
    pub fn encode(
        self,
        codec: &Codec,
        stripe: u64,
        mut pieces: Vec<Vec<u8>>,
        crc: &mut u32,
    ) -> Vec<Bytes> {
        let data_bytes = pieces
            .iter()
            .map(Vec::len)
            .sum::<usize>()
            .div_ceil(self.data_shards);
        if data_bytes != pieces[0].len() {
            pieces = pieces.concat().chunks(data_bytes).map(Vec::from).collect();
        }
        pieces.resize(self.data_shards, Vec::new());
        let mut checks = Vec::new();
        for (shard, cell) in pieces.iter_mut().enumerate() {
            let own = crc32c(cell);
            let length = cell.len();
            cell.resize(data_bytes, 0);
            cell.put_u32_le(*crc);
            checks.push(crc32c_append(own, &cell[length..]) ^ self.seed(stripe, shard));
            *crc = crc32c_combine(*crc, own, length as u64);
        }
        // Each has room for its check.
        let mut parity = vec![vec![0; data_bytes + 2 * CRC_BYTES]; self.parity_shards];
        parity
            .iter_mut()
            .for_each(|cell| cell.truncate(data_bytes + CRC_BYTES));
        let sources = Vec::from_iter(pieces.iter().map(Vec::as_slice));
        let encoded = codec.encode(
            &sources,
            &mut Vec::from_iter(parity.iter_mut().map(Vec::as_mut_slice)),
        );
        encoded.expect("the cells have one length");
        let data = pieces.into_iter().zip(checks).map(|(mut cell, check)| {
            cell.put_u32_le(check);
            cell.into()
        });
        let parity = parity.into_iter().zip(self.data_shards..);
        data.chain(parity.map(|(cell, shard)| self.seal(stripe, shard, cell)))
            .collect()
    }
}

impl Cell {
    /// With any padding.
    pub fn data(&self) -> Bytes {
        self.0.slice(..self.0.len() - CRC_BYTES)
    }

    /// The CRC of the blob's bytes before a place in this cell.
    pub fn crc_before(&self, in_cell: usize) -> u32 {
        let (data, before) = last_number(&self.0).expect("a cell ends with a CRC");
        crc32c_append(before, &data[..in_cell])
    }
}

impl Footer {
    pub fn layout(&self) -> Layout {
        Layout {
            blob: BlobId::from_slice(&self.blob).unwrap_or_default(),
            length: self.length,
            data_shards: self.data_shards as usize,
            parity_shards: self.parity_shards as usize,
        }
    }

    pub fn seal(&self, shard: usize) -> Bytes {
        let mut bytes = Self {
            shard: shard as u32,
            version: VERSION,
            ..self.clone()
        }
        .encode_to_vec();
        bytes.put_u32_le(bytes.len() as u32);
        bytes.put_u32_le(crc32c(&bytes));
        bytes.into()
    }

    /// The length of the sealed footer that `tail` ends with.
    pub fn sealed_bytes(tail: &[u8]) -> usize {
        let length = last_number(tail).and_then(|(rest, _)| last_number(rest));
        length.map_or(0, |(_, length)| length as usize) + FOOTER_END_BYTES
    }

    /// Reads the footer that `tail` ends with.
    pub fn verify(tail: &[u8]) -> Result<Self> {
        let sealed = tail
            .len()
            .checked_sub(Self::sealed_bytes(tail))
            .map(|start| &tail[start..]);
        let bytes = sealed
            .and_then(last_number)
            .filter(|(bytes, crc)| crc32c(bytes) == *crc);
        let (bytes, _) = bytes.ok_or_else(|| damaged("the footer"))?;
        versioned::decode(&bytes[..bytes.len() - CRC_BYTES], || {
            "the footer of a shard".into()
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_byte_and_the_crc_before_it_lie_where_the_layout_says() {
        for (data_shards, length) in [
            (1, 1),
            (4, 1),
            (4, 5),
            (4, CELL_DATA_BYTES + 1),
            (2, 2 * CELL_DATA_BYTES - 1),
            (3, 7 * CELL_DATA_BYTES),
        ] {
            let layout = Layout {
                blob: BlobId::from_u128(7),
                length: length as u64,
                data_shards,
                parity_shards: 2,
            };
            let (bytes, mut crc) = (Vec::from_iter((0..length).map(|at| (at % 251) as u8)), 0);
            let stripes =
                bytes
                    .chunks(layout.stripe_bytes() as usize)
                    .zip(0..)
                    .map(|(bytes, stripe)| {
                        let pieces = bytes.chunks(CELL_DATA_BYTES).map(Vec::from).collect();
                        layout.encode(&layout.codec().unwrap(), stripe, pieces, &mut crc)
                    });
            let stripes = Vec::from_iter(stripes);
            assert_eq!(crc, crc32c(&bytes));
            let shard_bytes: usize = stripes
                .iter()
                .map(|cells| cells[layout.width() - 1].len())
                .sum();
            assert_eq!(layout.in_shard(0..layout.stripes()), 0..shard_bytes as u64);
            for at in (0..length).step_by(70_001).chain([length - 1]) {
                let Place {
                    stripe,
                    shard,
                    in_cell,
                } = layout.place(at as u64);
                let sealed = &stripes[stripe as usize][shard];
                let cell = layout.verify(stripe, shard, sealed.clone()).unwrap();
                assert_eq!(
                    (cell.data()[in_cell], cell.crc_before(in_cell)),
                    (bytes[at], crc32c(&bytes[..at]))
                );
                assert!(layout.verify(stripe + 1, shard, sealed.clone()).is_err());
                assert!(layout.verify(stripe, shard + 1, sealed.clone()).is_err());
            }
        }
    }

    #[test]
    fn a_footer_without_a_version_is_read_and_one_from_a_later_release_is_refused() {
        let sealed = |version, unknown_field: &[u8]| {
            let footer = Footer {
                version,
                key: "a".into(),
                ..Footer::default()
            };
            let mut bytes = [&footer.encode_to_vec(), unknown_field].concat();
            bytes.put_u32_le(bytes.len() as u32);
            bytes.put_u32_le(crc32c(&bytes));
            Footer::verify(&bytes)
                .map(|footer| footer.key)
                .map_err(|error| error.kind())
        };
        assert_eq!(sealed(0, &[]), Ok("a".into()));
        assert_eq!(sealed(VERSION + 1, &[]), Err(ErrorKind::NewerFormat));
        assert_eq!(sealed(VERSION, &[15 << 3, 1]), Err(ErrorKind::NewerFormat));
    }

    #[test]
    fn a_footer_with_any_byte_changed_or_cut_off_is_refused() {
        let sealed = Footer {
            key: "a".into(),
            ..Footer::default()
        }
        .seal(3);
        assert_eq!(
            Footer::verify(&[b"cells", &sealed[..]].concat())
                .unwrap()
                .shard,
            3
        );
        for at in 0..sealed.len() {
            let mut changed = sealed.to_vec();
            changed[at] ^= 1;
            assert!(
                Footer::verify(&changed).is_err() && Footer::verify(&sealed[at + 1..]).is_err()
            );
        }
    }
}
