//! The geometry of new emulated drives.

use crate::device::BLOCK_BYTES;
use crate::device::host::label::{Geometry, ZONE_BYTES_MAX};
use crate::device::host::medium::Medium;
use crate::limits::ZONES_MAX;
use crate::{Error, ErrorKind, Result};

pub(super) const ZONES_MIN: u32 = 20;
pub(super) const ZONE_BYTES_MIN: u64 = 64 << 10;
const DEFAULT: Geometry = Geometry {
    zones: 256,
    zone_bytes: 256 << 20,
};

/// The zones that [`Paths::prepare`](crate::device::Paths::prepare) gives to emulated drives.
/// A drive that is already emulated keeps whatever is not set here.
#[derive(Clone, Copy, Debug, Default)]
pub struct Emulation {
    zones: Option<u32>,
    zone_bytes: Option<u64>,
}

impl Emulation {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Zones per drive, from 20 to 2^20. Default: 256 in a new file, and as many as fit on a
    /// block device or in a file that is already large enough.
    pub fn zones(mut self, zones: u32) -> Self {
        self.zones = Some(zones);
        self
    }

    /// The size of a zone, from 64 KiB to 64 GiB, rounded down to a multiple of 4 KiB.
    /// Default: 256 MiB.
    pub fn zone_bytes(mut self, bytes: u64) -> Self {
        self.zone_bytes = Some(bytes);
        self
    }

    pub(super) fn validate(self) -> Result<()> {
        let zones = self.zones.unwrap_or(DEFAULT.zones);
        let bytes = self.zone_bytes.unwrap_or(DEFAULT.zone_bytes);
        let message = if !(ZONES_MIN..=ZONES_MAX as u32).contains(&zones) {
            format!("a drive cannot have {zones} zones; the limit is {ZONES_MIN} to {ZONES_MAX}")
        } else if !(ZONE_BYTES_MIN..=ZONE_BYTES_MAX).contains(&bytes) {
            format!("a zone cannot have {bytes} bytes; the limit is 64 KiB to 64 GiB")
        } else {
            return Ok(());
        };
        Err(Error::new(ErrorKind::InvalidArgument, message))
    }

    pub(super) fn of_new_file(self) -> Geometry {
        self.over(DEFAULT)
    }

    /// The geometry for a medium that exists, and now has the geometry `old`, or why none fits.
    pub(super) fn of(self, medium: &Medium, old: Option<Geometry>) -> Result<Geometry, String> {
        let wanted = self.over(old.unwrap_or(DEFAULT));
        let fitting = Geometry::fitting(medium.bytes, wanted.zone_bytes);
        let use_size = self.zones.is_none()
            && match medium.is_block_device {
                true => old != Some(wanted),
                false => old.is_none() && fitting.zones >= ZONES_MIN,
            };
        let geometry = if use_size { fitting } else { wanted };
        let Geometry { zones, zone_bytes } = fitting;
        let room = format!("it has room for {zones} zones of {zone_bytes} bytes");
        let needed = geometry.zones.max(ZONES_MIN);
        if medium.is_block_device && zones < needed {
            return Err(format!(
                "{room}, not {needed}; choose a smaller --zone-size"
            ));
        }
        if geometry.zones as usize > ZONES_MAX {
            return Err(format!(
                "{room}, and the limit is {ZONES_MAX}; choose a larger --zone-size"
            ));
        }
        Ok(geometry)
    }

    fn over(self, base: Geometry) -> Geometry {
        let bytes = self.zone_bytes.unwrap_or(base.zone_bytes);
        Geometry {
            zones: self.zones.unwrap_or(base.zones),
            zone_bytes: bytes - bytes % BLOCK_BYTES as u64,
        }
    }
}
