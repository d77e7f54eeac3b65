//! Follows a path down through links, filesystems, partitions, dm, md and loop devices to disks.

use std::collections::BTreeSet;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;

use super::disk;
use super::mount::{self, Mount};
use super::sysroot::{Sysroot, file_name};

/// The names of whole disks.
pub type Disks = BTreeSet<String>;

pub struct Stack<'a> {
    pub root: &'a Sysroot,
    pub mounts: &'a [Mount],
}

impl Stack<'_> {
    /// The disks that hold a file or a block device.
    pub fn disks_of(&self, path: &Path) -> Disks {
        self.descend(self.devices_of(path))
    }

    /// The disks that hold a filesystem.
    pub fn disks_of_mount(&self, mount: &Mount) -> Disks {
        self.descend(self.devices_of_mount(mount))
    }

    /// The filesystem that holds `path`, unless it is a block device.
    pub fn mount_of(&self, path: &Path) -> Option<&Mount> {
        if self.device_at(path).is_some() {
            return None;
        }
        // What is missing from /dev is not a file of the filesystem above it.
        let path = self.root.resolve(path);
        mount::holding(self.mounts, &path)
            .filter(|mount| mount.point.starts_with("/dev") || !path.starts_with("/dev"))
    }

    fn descend(&self, mut pending: Vec<String>) -> Disks {
        let mut seen = BTreeSet::new();
        let mut disks = Disks::new();
        while let Some(name) = pending.pop() {
            if !seen.insert(name.clone()) {
                continue;
            }
            let dir = disk::directory(&name);
            let slaves = self.root.list(dir.join("slaves"));
            if !self.root.exists(&dir) {
                pending.extend(self.disk_of_partition(&name));
            } else if let Some(file) = self.root.text(dir.join("loop/backing_file")) {
                pending.extend(self.devices_of(Path::new(&file)));
            } else if slaves.is_empty() {
                disks.insert(name);
            } else {
                pending.extend(slaves);
            }
        }
        disks
    }

    fn devices_of(&self, path: &Path) -> Vec<String> {
        match self.mount_of(path) {
            Some(mount) => self.devices_of_mount(mount),
            None => self.device_at(path).into_iter().collect(),
        }
    }

    fn devices_of_mount(&self, mount: &Mount) -> Vec<String> {
        let numbered = mount.device_number.as_deref();
        let device = numbered.and_then(|number| self.device_numbered(number));
        let Some(device) = device.or_else(|| self.device_at(&mount.source)) else {
            return Vec::new();
        };
        // The mount table names only one of a btrfs filesystem's devices.
        let mut sets = (self.root.list("/sys/fs/btrfs").into_iter())
            .map(|id| self.root.list(format!("/sys/fs/btrfs/{id}/devices")));
        sets.find(|set| set.contains(&device))
            .unwrap_or_else(|| vec![device])
    }

    /// The kernel's name for the block device at `path`. A snapshot need not have the node.
    fn device_at(&self, path: &Path) -> Option<String> {
        let path = self.root.resolve(path);
        let node = self.root.metadata(&path);
        if let Some(node) = node.filter(|node| node.file_type().is_block_device()) {
            let major = rustix::fs::major(node.rdev());
            let minor = rustix::fs::minor(node.rdev());
            return self.device_numbered(&format!("{major}:{minor}"));
        }
        let name = file_name(&path);
        match path.parent()?.to_str()? {
            "/dev" => (self.root.exists(disk::directory(name))
                || self.disk_of_partition(name).is_some())
            .then(|| name.to_owned()),
            "/dev/mapper" => self.root.list("/sys/block").into_iter().find(|device| {
                let mapped = self.root.text(disk::directory(device).join("dm/name"));
                mapped.as_deref() == Some(name)
            }),
            _ => None,
        }
    }

    fn device_numbered(&self, number: &str) -> Option<String> {
        let dir = self.root.resolve(format!("/sys/dev/block/{number}"));
        let name = file_name(&dir);
        (name != number).then(|| name.to_owned())
    }

    fn disk_of_partition(&self, name: &str) -> Option<String> {
        self.root.list("/sys/block").into_iter().find(|disk| {
            name.starts_with(disk) && self.root.exists(disk::directory(disk).join(name))
        })
    }
}
