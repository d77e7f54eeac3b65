//! What `/sys` knows about a block device.

use std::fs;
use std::path::{Path, PathBuf};

use rustix::fs::{major, minor};

/// A whole disk's directory.
pub(super) struct Disk(PathBuf);

impl Disk {
    /// The disk that has the device number `number`, or a partition with it.
    pub(super) fn new(number: u64) -> Self {
        let directory = format!("/sys/dev/block/{}:{}", major(number), minor(number));
        Self::at(directory.into())
    }

    pub(super) fn at(mut directory: PathBuf) -> Self {
        if directory.join("partition").exists() {
            directory.push("..");
        }
        Self(directory)
    }

    /// A number from the request queue's directory.
    pub(super) fn limit(&self, name: &str) -> Option<u64> {
        self.queue(name)?.trim().parse().ok()
    }

    pub(super) fn is_rotational(&self) -> bool {
        self.limit("rotational") == Some(1)
    }

    pub(super) fn uses_mq_deadline(&self) -> bool {
        self.queue("scheduler")
            .is_some_and(|choices| choices.contains("[mq-deadline]"))
    }

    /// The serial number of an NVMe, SCSI or virtio disk; else empty.
    pub(super) fn serial(&self) -> String {
        // The SCSI page starts with a header of four bytes.
        let places = [("device/serial", 0), ("device/vpd_pg80", 4), ("serial", 0)];
        let found = places.into_iter().find_map(|(name, skip)| {
            let bytes = fs::read(self.0.join(name)).ok()?.into_iter().skip(skip);
            let printable = bytes.filter(|byte| (b' '..=b'~').contains(byte));
            Some(printable.map(char::from).collect::<String>())
        });
        found.unwrap_or_default().trim().to_owned()
    }

    fn queue(&self, name: &str) -> Option<String> {
        fs::read_to_string(self.0.join("queue").join(name)).ok()
    }
}

/// The name of a loop device that the file `path` backs.
pub(super) fn loop_device_over(path: &Path) -> Option<String> {
    let path = path.canonicalize().ok()?;
    let mut disks = fs::read_dir("/sys/block").ok()?.flatten();
    let disk = disks.find(|disk| {
        fs::read_to_string(disk.path().join("loop/backing_file"))
            .is_ok_and(|backing| Path::new(backing.trim_end_matches('\n')) == path)
    })?;
    Some(format!("/dev/{}", disk.file_name().display()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_has_the_serial_and_the_rotation_of_its_disk() {
        let root = tempfile::tempdir().unwrap();
        for (name, content) in [
            ("sda1/partition", "1\n"),
            ("queue/rotational", "1\n"),
            ("device/vpd_pg80", "\0\x01\0\x20   ZA1\x1b23\0"),
        ] {
            let path = root.path().join(name);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, content).unwrap();
        }
        let disk = Disk::at(root.path().join("sda1"));
        assert!(disk.is_rotational());
        assert_eq!(disk.serial(), "ZA123");
    }

    #[test]
    fn a_filesystem_without_a_disk_is_not_rotational() {
        assert!(!Disk::new(0).is_rotational());
    }
}
