//! Zoned block devices of the kernel: SMR drives and ZNS SSDs. Every call here may block.

use std::io;
use std::ops::Range;

use rustix::io::Errno;

use super::{ioctl, medium::Medium, sysfs::Disk, zone_list::ZoneList};
use crate::device::{BLOCK_BYTES, DeviceError, Zone};
use crate::limits::ZONES_MAX;

/// Reports are slow on SMR drives, so each asks for many zones.
const REPORT_ZONES: usize = 4096;
/// The kernel cuts a direct write into requests of at most this many pages.
const BIO_PAGES_MAX: u64 = 256;

pub(super) struct Kernel {
    zone_bytes: u64,
    drive_bytes: u64,
    pub active_zones_max: Option<u32>,
    pub write_bytes_max: usize,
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
        let disk = &medium.disk;
        let Some(write_bytes_max) = write_bytes_max(disk) else {
            return unsuitable("its limits are not in /sys/dev/block; mount sysfs".into());
        };
        let units = ["logical_block_size", "zone_write_granularity"];
        let unit = units.iter().filter_map(|name| disk.limit(name)).max();
        if let Some(unit) = unit.filter(|&unit| unit > BLOCK_BYTES as u64) {
            return unsuitable(format!(
                "it writes in units of {unit} bytes; the limit is {BLOCK_BYTES}"
            ));
        }
        Ok(Some(Self {
            zone_bytes,
            drive_bytes: medium.bytes,
            active_zones_max: active_zones_max(disk),
            write_bytes_max,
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

/// The longest write whose bytes are sure to reach the drive in order. The kernel splits a
/// longer one, and before Linux 6.10 only mq-deadline keeps the parts from overtaking each other.
fn write_bytes_max(disk: &Disk) -> Option<usize> {
    if disk.uses_mq_deadline() {
        return Some(usize::MAX);
    }
    let blocks = (disk.limit("max_sectors_kb")? * 1024 / BLOCK_BYTES as u64)
        .min(disk.limit("max_segments")?) // At worst every block is a segment.
        .clamp(1, BIO_PAGES_MAX);
    Some(blocks as usize * BLOCK_BYTES)
}

fn active_zones_max(disk: &Disk) -> Option<u32> {
    let limits = ["max_open_zones", "max_active_zones"].map(|name| disk.limit(name));
    let lowest = limits.into_iter().flatten().filter(|&n| n > 0).min()?;
    lowest.try_into().ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with_queue<T>(files: &[(&str, &str)], read: fn(&Disk) -> T) -> T {
        let root = tempfile::tempdir().unwrap();
        let queue = root.path().join("queue");
        std::fs::create_dir(&queue).unwrap();
        for (name, value) in files {
            std::fs::write(queue.join(name), format!("{value}\n")).unwrap();
        }
        read(&Disk::at(root.path().into()))
    }

    #[test]
    fn writes_stay_below_every_limit_unless_mq_deadline_orders_their_parts() {
        for (scheduler, kib, segments, bytes) in [
            ("[none] mq-deadline", "510", "2048", 508 << 10),
            ("[none] mq-deadline", "1280", "33", 132 << 10),
            ("mq-deadline [bfq] none", "4096", "2048", 1 << 20),
            ("[mq-deadline] none", "512", "33", usize::MAX),
        ] {
            let files = [
                ("scheduler", scheduler),
                ("max_sectors_kb", kib),
                ("max_segments", segments),
            ];
            assert_eq!(with_queue(&files, write_bytes_max), Some(bytes));
        }
    }

    #[test]
    fn the_lower_zone_limit_counts_and_zero_means_none() {
        for (open, active, limit) in [
            ("128", "0", Some(128)),
            ("12", "14", Some(12)),
            ("0", "0", None),
        ] {
            let files = [("max_open_zones", open), ("max_active_zones", active)];
            assert_eq!(with_queue(&files, active_zones_max), limit);
        }
    }

    #[test]
    fn the_last_zone_ends_with_the_drive() {
        let kernel = Kernel {
            zone_bytes: 4 << 20,
            drive_bytes: 9 << 20,
            active_zones_max: None,
            write_bytes_max: usize::MAX,
        };
        assert_eq!(kernel.zone(2), 8 << 20..9 << 20);
        assert!(kernel.zone(3).is_empty());
    }
}
