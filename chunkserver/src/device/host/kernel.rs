//! Zoned block devices of the kernel: SMR drives and ZNS SSDs. Every call here may block.

use std::io;
use std::ops::Range;

use rustix::io::Errno;

use super::{ioctl, limits::Limits, medium::Medium, zone_list::ZoneList};
use crate::device::{BLOCK_BYTES, DeviceError, Zone};
use crate::limits::ZONES_MAX;

/// Reports are slow on SMR drives, so each asks for many zones.
const REPORT_ZONES: usize = 4096;

pub(super) struct Kernel {
    zone_bytes: u64,
    drive_bytes: u64,
    pub limits: Limits,
}

impl Kernel {
    /// `None` if the medium is not a zoned block device.
    pub(super) fn detect(medium: &Medium) -> Result<Option<Self>, DeviceError> {
        let zone_bytes = match medium.is_block_device {
            true => ioctl::zone_bytes(&medium.file)?,
            false => 0,
        };
        if zone_bytes == 0 {
            return Ok(None);
        }
        let unsuitable = |cause| Err(DeviceError::Unsuitable(cause));
        let zones = medium.bytes.div_ceil(zone_bytes);
        if zones > ZONES_MAX as u64 {
            return unsuitable(format!("it has {zones} zones; the limit is {ZONES_MAX}"));
        }
        let Some(limits) = Limits::of(&medium.disk)? else {
            return unsuitable("its limits are not in /sys/dev/block; mount sysfs".into());
        };
        if limits.unit_bytes > BLOCK_BYTES as u64 {
            let unit = limits.unit_bytes;
            return unsuitable(format!(
                "it writes in units of {unit} bytes; the limit is {BLOCK_BYTES}"
            ));
        }
        Ok(Some(Self {
            zone_bytes,
            drive_bytes: medium.bytes,
            limits,
        }))
    }

    /// The last zone can be smaller than the others.
    pub(super) fn zone(&self, index: u32) -> Range<u64> {
        let start = u64::from(index) * self.zone_bytes;
        start..(start + self.zone_bytes).min(self.drive_bytes)
    }

    pub(super) fn report(&self, medium: &Medium) -> io::Result<ZoneList> {
        let count = self.drive_bytes.div_ceil(self.zone_bytes);
        let mut zones = ZoneList::with_room_for(count as u32);
        while let rest = self.zone(zones.len())
            && !rest.is_empty()
        {
            let batch = ioctl::report::<REPORT_ZONES>(&medium.file, rest.start)?;
            if batch.len() == 0 {
                return Err(Errno::NODEV.into());
            }
            batch.for_each(|zone| zones.push(zone));
        }
        Ok(zones)
    }

    pub(super) fn report_one(&self, medium: &Medium, index: u32) -> Option<Zone> {
        let zones = ioctl::report::<1>(&medium.file, self.zone(index).start);
        zones.ok()?.next()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_zone_ends_with_the_drive() {
        let kernel = Kernel {
            zone_bytes: 4 << 20,
            drive_bytes: 9 << 20,
            limits: Limits::default(),
        };
        assert_eq!(kernel.zone(2), 8 << 20..9 << 20);
        assert!(kernel.zone(3).is_empty());
    }
}
