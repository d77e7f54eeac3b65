//! The first block of an emulated drive, and the layout that follows from it.

use std::ops::Range;

use bytes::{Buf, BufMut};

use crate::device::{AlignedBuf, BLOCK_BYTES, DeviceError};
use crate::limits::ZONES_MAX;

const MAGIC: &[u8; 16] = b"chunkserver-zemu";
const VERSION: u32 = 1;
/// Every version keeps the magic, the version and the CRC where they are.
const CRC_START: usize = BLOCK_BYTES - 4;

pub(super) const TABLE_START: u64 = BLOCK_BYTES as u64;
pub(super) const TABLE_ENTRY_BYTES: usize = 4;
pub(super) const ZONE_BYTES_MAX: u64 = 64 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Geometry {
    pub zones: u32,
    pub zone_bytes: u64,
}

impl Geometry {
    /// As many zones as fit in `bytes`, even if that is more than a drive may have.
    pub(super) fn fitting(bytes: u64, zone_bytes: u64) -> Self {
        let count = |bytes: u64| u32::try_from(bytes / zone_bytes).unwrap_or(u32::MAX);
        let zones = count(bytes);
        let overhead = Self { zones, zone_bytes }.data_start();
        let zones = count(bytes.saturating_sub(overhead));
        Self { zones, zone_bytes }
    }

    pub(super) fn table_bytes(self) -> usize {
        (self.zones as usize * TABLE_ENTRY_BYTES).next_multiple_of(BLOCK_BYTES)
    }

    pub(super) fn data_start(self) -> u64 {
        (TABLE_START + self.table_bytes() as u64).next_multiple_of(1 << 20)
    }

    pub(super) fn zone(self, index: u32) -> Range<u64> {
        let start = self.data_start() + u64::from(index) * self.zone_bytes;
        start..start + self.zone_bytes
    }

    pub(super) fn total_bytes(self) -> u64 {
        self.zone(self.zones).start
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Label {
    pub geometry: Geometry,
    pub serial: u64,
}

impl Label {
    pub(super) fn encode(&self) -> AlignedBuf {
        let mut block = AlignedBuf::new(BLOCK_BYTES);
        block.fill(0);
        let mut fields = &mut block[..];
        fields.put_slice(MAGIC);
        fields.put_u32_le(VERSION);
        fields.put_u32_le(self.geometry.zones);
        fields.put_u64_le(self.geometry.zone_bytes);
        fields.put_u64_le(self.serial);
        seal(&mut block);
        block
    }

    /// Decodes a whole block. `None` if it does not claim to be a label.
    pub(super) fn decode(block: &[u8]) -> Result<Option<Self>, DeviceError> {
        let Some(mut fields) = block.strip_prefix(MAGIC) else {
            return Ok(None);
        };
        let damaged = || DeviceError::Unsuitable("its emulation label is damaged".into());
        if block[CRC_START..] != checksum(block) {
            return Err(damaged());
        }
        let version = fields.get_u32_le();
        if version > VERSION {
            return Err(DeviceError::NewerFormat(format!(
                "the emulated drive has layout {version}, and this release reads up to \
                 {VERSION}; use a newer release"
            )));
        }
        let zones = fields.get_u32_le();
        let zone_bytes = fields.get_u64_le();
        let plausible = version == VERSION
            && (1..=ZONES_MAX).contains(&(zones as usize))
            && (1..=ZONE_BYTES_MAX).contains(&zone_bytes)
            && zone_bytes.is_multiple_of(BLOCK_BYTES as u64);
        if !plausible {
            return Err(damaged());
        }
        Ok(Some(Self {
            geometry: Geometry { zones, zone_bytes },
            serial: fields.get_u64_le(),
        }))
    }
}

fn checksum(block: &[u8]) -> [u8; 4] {
    crc32c::crc32c(&block[..CRC_START]).to_le_bytes()
}

fn seal(block: &mut [u8]) {
    let checksum = checksum(block);
    block[CRC_START..].copy_from_slice(&checksum);
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    const LABEL: Label = Label {
        geometry: Geometry {
            zones: 256,
            zone_bytes: 256 << 20,
        },
        serial: 0x0807_0605_0403_0201,
    };

    #[test]
    fn the_label_has_its_documented_bytes() {
        let block = LABEL.encode();
        let fields =
            b"chunkserver-zemu\x01\0\0\0\0\x01\0\0\0\0\0\x10\0\0\0\0\x01\x02\x03\x04\x05\x06\x07\x08";
        assert_eq!(&block[..40], fields);
        assert_eq!(Label::decode(&block).unwrap(), Some(LABEL));
        assert_eq!(LABEL.geometry.zone(1).start, 257 << 20);
    }

    #[test]
    fn no_damaged_byte_goes_unnoticed() {
        for index in 0..BLOCK_BYTES {
            let mut block = LABEL.encode();
            block[index] ^= 0x10;
            let decoded = Label::decode(&block);
            assert!(
                matches!(decoded, Ok(None) | Err(DeviceError::Unsuitable(_))),
                "{index}"
            );
        }
    }

    #[test]
    fn a_newer_layout_is_told_from_damage() {
        let mut block = LABEL.encode();
        block[16] = 2;
        seal(&mut block);
        let decoded = Label::decode(&block);
        assert!(matches!(decoded, Err(DeviceError::NewerFormat(_))));
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn a_valid_checksum_admits_no_huge_geometry(
            zones: u32, zone_bytes: u64, shifts in (0..32, 0..64),
        ) {
            let geometry = Geometry {
                zones: zones >> shifts.0,
                zone_bytes: (zone_bytes >> shifts.1) & !4095u64,
            };
            if let Ok(Some(label)) = Label::decode(&Label { geometry, serial: 0 }.encode()) {
                prop_assert!(label.geometry.table_bytes() <= 4 << 20);
                prop_assert!(label.geometry.total_bytes() < 1 << 57);
            }
        }

        #[test]
        fn fitted_zones_end_within_the_medium(bytes in 1u64 << 20..1 << 46, blocks in 16u64..1 << 17) {
            let geometry = Geometry::fitting(bytes, blocks * 4096);
            prop_assert!(geometry.total_bytes() <= bytes);
        }
    }
}
