//! What `/sys` knows about a block device.
//!
//! A fact that is missing is `None`. The only errors are shortages in the host, which must not pass
//! for a drive without limits or without a name.

use std::path::{Path, PathBuf};
use std::{fs, io};

use rustix::fs::{major, makedev, minor};

use crate::device::shortage::optional;

/// A whole disk's directory.
#[derive(Clone)]
pub(super) struct Disk(PathBuf);

/// What every path to one disk has in common. The serial number and the size tell apart disks
/// whose firmware gives them all one WWID.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct WorldWideName {
    wwid: String,
    serial: String,
    sectors: Option<u64>,
}

/// A disk or a partition, as one path to it shows it.
pub(super) struct Node {
    directory: PathBuf,
}

impl Node {
    pub(super) fn new(number: u64) -> Self {
        let directory = format!("/sys/dev/block/{}:{}", major(number), minor(number));
        Self::at(directory.into())
    }

    fn at(directory: PathBuf) -> Self {
        Self { directory }
    }

    pub(super) fn disk(&self) -> Disk {
        Disk::at(self.directory.clone())
    }

    /// The partition's number, or `None` for a whole disk.
    pub(super) fn partition(&self) -> io::Result<Option<u64>> {
        number(&self.directory.join("partition"))
    }

    /// The same disk or partition on every other path to it, each with its device number.
    pub(super) fn other_paths(&self) -> io::Result<Vec<(PathBuf, u64)>> {
        self.other_paths_among(Path::new("/sys/block"))
    }

    fn other_paths_among(&self, disks: &Path) -> io::Result<Vec<(PathBuf, u64)>> {
        let mut paths = Vec::new();
        let Some(name) = self.disk().world_wide_name()? else {
            return Ok(paths);
        };
        let own = self.device_number()?;
        let partition = self.partition()?;
        for disk in list(disks)? {
            let other = Disk(disk.clone());
            // The WWID alone rules out nearly every disk, at the cost of one read.
            if other.wwid()?.as_ref() != Some(&name.wwid)
                || other.world_wide_name()?.as_ref() != Some(&name)
            {
                continue;
            }
            let directories = match partition {
                Some(_) => list(&disk)?,
                None => vec![disk],
            };
            for node in directories.into_iter().map(Self::at) {
                if node.partition()? == partition
                    && let Some(number) = node.device_number()?.filter(|&n| Some(n) != own)
                    && let Some(file) = node.directory.file_name()
                {
                    paths.push((Path::new("/dev").join(file), number));
                }
            }
        }
        Ok(paths)
    }

    fn device_number(&self) -> io::Result<Option<u64>> {
        let parse = |text: String| {
            let (major, minor) = text.split_once(':')?;
            Some(makedev(major.parse().ok()?, minor.parse().ok()?))
        };
        Ok(text(&self.directory.join("dev"), 0)?.and_then(parse))
    }
}

impl Disk {
    pub(super) fn at(mut directory: PathBuf) -> Self {
        if directory.join("partition").exists() {
            directory.push("..");
        }
        Self(directory)
    }

    /// A number from the request queue's directory.
    pub(super) fn limit(&self, name: &str) -> io::Result<Option<u64>> {
        number(&self.0.join("queue").join(name))
    }

    pub(super) fn is_rotational(&self) -> io::Result<bool> {
        Ok(self.limit("rotational")? == Some(1))
    }

    /// Whether it is a SCSI or an ATA disk.
    pub(super) fn is_scsi(&self) -> bool {
        self.0.join("device/scsi_disk").exists()
    }

    pub(super) fn uses_mq_deadline(&self) -> io::Result<bool> {
        let choices = text(&self.0.join("queue/scheduler"), 0)?;
        Ok(choices.is_some_and(|choices| choices.contains("[mq-deadline]")))
    }

    /// The disks at the bottom of a device-mapper device; else this one.
    pub(super) fn lowest(&self) -> io::Result<Vec<Self>> {
        let mut disks = Vec::new();
        for below in list(&self.0.join("slaves"))? {
            disks.extend(Self::at(below).lowest()?);
        }
        if disks.is_empty() {
            disks.push(self.clone());
        }
        Ok(disks)
    }

    /// The serial number of the one NVMe, SCSI or virtio disk that this is or lies on; else empty.
    pub(super) fn serial(&self) -> io::Result<String> {
        // The SCSI page starts with a header of four bytes.
        let places = [("device/serial", 0), ("device/vpd_pg80", 4), ("serial", 0)];
        match &self.lowest()?[..] {
            [disk] => Ok(disk.first_of(&places)?.unwrap_or_default()),
            _ => Ok(String::new()),
        }
    }

    /// `None` for a path that is offline, so that it cannot stand in for one that works, and on
    /// USB, where an enclosure may give all of its disks the same name and serial number.
    pub(super) fn world_wide_name(&self) -> io::Result<Option<WorldWideName>> {
        let Some(wwid) = self.wwid()? else {
            return Ok(None);
        };
        let state = text(&self.0.join("device/state"), 0)?.unwrap_or_default();
        let place = optional(self.0.canonicalize())?.unwrap_or_default();
        if state.ends_with("offline") || place.to_string_lossy().contains("/usb") {
            return Ok(None);
        }
        Ok(Some(WorldWideName {
            wwid,
            serial: self.serial()?,
            sectors: number(&self.0.join("size"))?,
        }))
    }

    fn wwid(&self) -> io::Result<Option<String>> {
        let wwid = self.first_of(&[("wwid", 0), ("device/wwid", 0)])?;
        Ok(wwid.filter(|wwid| !wwid.is_empty()))
    }

    /// The first of some files that exists. Each comes with the length of its header.
    fn first_of(&self, places: &[(&str, usize)]) -> io::Result<Option<String>> {
        let read = |&(name, skip): &(&str, usize)| text(&self.0.join(name), skip).transpose();
        places.iter().find_map(read).transpose()
    }
}

/// What is printable of a file, after its first `skip` bytes.
fn text(path: &Path, skip: usize) -> io::Result<Option<String>> {
    Ok(optional(fs::read(path))?.map(|bytes| {
        let bytes = bytes.into_iter().skip(skip);
        let printable = bytes.filter(|byte| (b' '..=b'~').contains(byte));
        printable.map(char::from).collect::<String>().trim().into()
    }))
}

fn number(path: &Path) -> io::Result<Option<u64>> {
    Ok(text(path, 0)?.and_then(|text| text.parse().ok()))
}

fn list(directory: &Path) -> io::Result<Vec<PathBuf>> {
    let entries = optional(fs::read_dir(directory))?.into_iter().flatten();
    Ok(entries.flatten().map(|entry| entry.path()).collect())
}

/// The name of a loop device that the file `path` backs.
pub(super) fn loop_device_over(path: &Path) -> io::Result<Option<String>> {
    let Some(path) = optional(path.canonicalize())? else {
        return Ok(None);
    };
    for disk in list(Path::new("/sys/block"))? {
        let backing = optional(fs::read_to_string(disk.join("loop/backing_file")))?;
        if backing.is_some_and(|backing| Path::new(backing.trim_end_matches('\n')) == path) {
            return Ok((disk.file_name()).map(|name| format!("/dev/{}", name.display())));
        }
    }
    Ok(None)
}

/// A made-up directory of sysfs.
#[cfg(test)]
pub(super) fn tree(files: &[(&str, &str)]) -> tempfile::TempDir {
    let root = tempfile::tempdir().unwrap();
    for (name, content) in files {
        let path = root.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{content}\n")).unwrap();
    }
    root
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_partition_has_the_serial_and_the_rotation_of_its_disk() {
        let root = tree(&[
            ("sda1/partition", "1"),
            ("queue/rotational", "1"),
            ("device/vpd_pg80", "\0\x01\0\x20   ZA1\x1b23\0"),
        ]);
        let disk = Disk::at(root.path().join("sda1"));
        assert!(disk.is_rotational().unwrap());
        assert_eq!(disk.serial().unwrap(), "ZA123");
    }

    #[test]
    fn a_filesystem_without_a_disk_is_not_rotational() {
        assert!(!Node::new(0).disk().is_rotational().unwrap());
    }

    #[test]
    fn a_disk_and_its_partitions_are_found_on_every_path_with_its_wwid_and_serial() {
        let root = tree(&[
            ("sda/dev", "8:0"),
            ("sda/device/wwid", "naa.1"),
            ("sda/sda2/dev", "8:2"),
            ("sda/sda2/partition", "2"),
            ("sdb/dev", "8:16"),
            ("sdb/device/wwid", "naa.1"),
            ("sdb/sdb1/dev", "8:17"),
            ("sdb/sdb1/partition", "1"),
            ("sdb/sdb2/dev", "8:18"),
            ("sdb/sdb2/partition", "2"),
            ("sdc/dev", "8:32"),
            ("sdc/device/wwid", "naa.2"),
            ("sdd/dev", "8:48"),
            ("sdd/device/wwid", "naa.1"),
            ("sdd/device/serial", "another"),
            ("sde/dev", "8:64"),
            ("sde/device/wwid", "naa.1"),
            ("sde/device/state", "transport-offline"),
            ("vda/dev", "254:0"),
            ("vdb/dev", "254:16"),
        ]);
        let others = |name| {
            let node = Node::at(root.path().join(name));
            node.other_paths_among(root.path()).unwrap()
        };
        assert_eq!(others("sda"), [("/dev/sdb".into(), makedev(8, 16))]);
        assert_eq!(others("sda/sda2"), [("/dev/sdb2".into(), makedev(8, 18))]);
        for alone in ["sdb/sdb1", "sdc", "sdd", "vda"] {
            assert_eq!(others(alone), [], "{alone}");
        }
    }

    #[test]
    fn disks_on_usb_are_never_taken_for_each_other() {
        let root = tree(&[("usb2/sda/device/wwid", "naa.5000000000000001")]);
        let disk = Disk::at(root.path().join("usb2/sda"));
        assert_eq!(disk.world_wide_name().unwrap(), None);
    }
}
