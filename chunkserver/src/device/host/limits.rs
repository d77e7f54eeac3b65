//! What a zoned block device allows, by `/sys`.

use std::io;

use super::sysfs::Disk;
use crate::device::BLOCK_BYTES;

/// The kernel cuts a direct write into requests of at most this many pages.
const BIO_PAGES_MAX: u64 = 256;

#[derive(Default)]
pub(super) struct Limits {
    /// The lower of the limits on open and on active zones.
    pub zones_max: Option<u32>,
    /// Whether a zone counts against `zones_max` until it is full or reset.
    pub limits_active_zones: bool,
    pub write_bytes_max: usize,
    /// Writes are multiples of this.
    pub unit_bytes: u64,
}

impl Limits {
    /// `None` if `/sys` does not know the disk.
    pub(super) fn of(disk: &Disk) -> io::Result<Option<Self>> {
        let Some(write_bytes_max) = write_bytes_max(disk)? else {
            return Ok(None);
        };
        let mut limits = Self {
            write_bytes_max,
            ..Self::default()
        };
        for name in ["logical_block_size", "zone_write_granularity"] {
            limits.unit_bytes = limits.unit_bytes.max(disk.limit(name)?.unwrap_or(0));
        }
        // Before Linux 6.10, a device-mapper device shows no zone limits of its own.
        for disk in disk.lowest()? {
            let open = zone_limit(&disk, "max_open_zones")?;
            let active = zone_limit(&disk, "max_active_zones")?;
            limits.zones_max = [limits.zones_max, open, active].into_iter().flatten().min();
            // An SMR drive must close a zone to open another. An NVMe drive may refuse instead.
            limits.limits_active_zones |= active.is_some() || (open.is_some() && !disk.is_scsi());
        }
        Ok(Some(limits))
    }
}

/// The longest write whose bytes are sure to reach the drive in order. The kernel splits a
/// longer one, and before Linux 6.10 only mq-deadline keeps the parts from overtaking each other.
fn write_bytes_max(disk: &Disk) -> io::Result<Option<usize>> {
    if disk.uses_mq_deadline()? {
        return Ok(Some(usize::MAX));
    }
    let limits = disk
        .limit("max_sectors_kb")?
        .zip(disk.limit("max_segments")?);
    Ok(limits.map(|(kib, segments)| {
        let blocks = (kib * 1024 / BLOCK_BYTES as u64)
            .min(segments) // At worst every block is a segment.
            .clamp(1, BIO_PAGES_MAX);
        blocks as usize * BLOCK_BYTES
    }))
}

fn zone_limit(disk: &Disk, name: &str) -> io::Result<Option<u32>> {
    let zones = disk.limit(name)?.filter(|&zones| zones > 0);
    Ok(zones.and_then(|zones| zones.try_into().ok()))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::device::host::sysfs::tree;

    fn limits(files: &[(&str, &str)]) -> Limits {
        let root = tree(&[&[("queue/scheduler", "[mq-deadline]")], files].concat());
        Limits::of(&Disk::at(root.path().into())).unwrap().unwrap()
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
                ("queue/scheduler", scheduler),
                ("queue/max_sectors_kb", kib),
                ("queue/max_segments", segments),
            ];
            assert_eq!(limits(&files).write_bytes_max, bytes);
        }
    }

    #[test]
    fn the_lower_zone_limit_counts_and_zero_means_none() {
        for (kind, open, active, expected) in [
            ("device/scsi_disk", "128", "0", (Some(128), false)),
            ("device/nvme", "128", "0", (Some(128), true)),
            ("device/nvme", "12", "14", (Some(12), true)),
            ("device/nvme", "0", "0", (None, false)),
        ] {
            let found = limits(&[
                (kind, ""),
                ("queue/max_open_zones", open),
                ("queue/max_active_zones", active),
            ]);
            assert_eq!((found.zones_max, found.limits_active_zones), expected);
        }
    }

    #[test]
    fn a_mapped_device_has_the_lowest_zone_limit_of_the_drives_below_it() {
        let found = limits(&[
            ("queue/max_active_zones", "0"),
            ("slaves/nvme0n1/queue/max_active_zones", "14"),
            ("slaves/dm-1/queue/max_active_zones", "0"),
            ("slaves/dm-1/slaves/nvme1n1/queue/max_active_zones", "12"),
        ]);
        assert_eq!(
            (found.zones_max, found.limits_active_zones),
            (Some(12), true)
        );
    }
}
