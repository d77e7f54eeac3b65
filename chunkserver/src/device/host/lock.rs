//! Keeping other programs off a drive. Every call here may block.
//!
//! A file is locked with `flock`. A block device is held with `O_EXCL` alone, because udev leaves
//! a disk unprobed, and `udevadm settle` waits, for as long as anyone has an `flock` on it.

use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;

use super::sysfs::Node;
use crate::device::{Access, DeviceError};

/// io_uring lets go of a killed process's files only some time after the process has gone.
const PATIENCE: Duration = Duration::from_secs(2);

/// An open drive that nothing else may write.
pub(super) struct Locked {
    pub file: File,
    /// `O_EXCL` holds only one path to a disk that is cabled twice, so the others are held too.
    pub other_paths: Vec<File>,
}

pub(super) fn open(path: &Path, access: Access) -> Result<Locked, DeviceError> {
    let deadline = Instant::now() + PATIENCE;
    loop {
        match try_open(path, access) {
            Err(DeviceError::InUse(_)) if Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(20));
            }
            result => return result,
        }
    }
}

fn try_open(path: &Path, access: Access) -> Result<Locked, DeviceError> {
    let metadata = inspect(path)?;
    let is_block_device = metadata.file_type().is_block_device();
    let mut flags = OFlags::empty();
    flags.set(OFlags::RDWR, access == Access::ReadWrite);
    flags.set(OFlags::EXCL, is_block_device);
    let file = match open_with(path, flags) {
        Err(DeviceError::InUse(cause)) if is_block_device => {
            // Whoever holds this path may know the drive by another.
            let other = Node::new(metadata.rdev()).other_paths()?.into_iter().next();
            return Err(match other {
                Some((other, _)) => in_use_as(&other, &cause),
                None => DeviceError::InUse(cause),
            });
        }
        opened => opened?,
    };
    let other_paths = if is_block_device {
        hold_other_paths(&file)?
    } else {
        lock_file(&file, access)?;
        Vec::new()
    };
    Ok(Locked { file, other_paths })
}

fn in_use_as(other_path: &Path, cause: &str) -> DeviceError {
    let other = other_path.display();
    DeviceError::InUse(format!("it is the same drive as {other}, and {cause}"))
}

/// Refuses what can be no drive before opening it: opening a pipe would hang.
fn inspect(path: &Path) -> Result<Metadata, DeviceError> {
    let metadata = fs::metadata(path).map_err(open_error)?;
    if metadata.is_dir() {
        let cause = "it is a directory; name the drive files in it";
        return Err(DeviceError::Unsuitable(cause.into()));
    }
    if !metadata.is_file() && !metadata.file_type().is_block_device() {
        let cause = "it is neither a block device nor an ordinary file";
        return Err(DeviceError::Unsuitable(cause.into()));
    }
    Ok(metadata)
}

fn lock_file(file: &File, access: Access) -> Result<(), DeviceError> {
    let locked = match access {
        Access::ReadOnly => file.try_lock_shared(),
        Access::ReadWrite => file.try_lock(),
    };
    locked.map_err(|error| match error {
        TryLockError::WouldBlock => DeviceError::InUse(
            "a running server or another program has locked it; stop that first".into(),
        ),
        TryLockError::Error(error) => error.into(),
    })
}

/// Passes over a path that is dead, or that this process may not open.
fn hold_other_paths(device: &File) -> Result<Vec<File>, DeviceError> {
    let mut held = Vec::new();
    for (path, number) in Node::new(device.metadata()?.rdev()).other_paths()? {
        // A container may have given the name to another device.
        if !fs::metadata(&path).is_ok_and(|node| node.rdev() == number) {
            continue;
        }
        match open_with(&path, OFlags::EXCL) {
            Ok(file) => held.push(file),
            Err(DeviceError::InUse(cause)) => return Err(in_use_as(&path, &cause)),
            Err(shortage @ DeviceError::HostShortage(_)) => return Err(shortage),
            Err(_) => {}
        }
    }
    Ok(held)
}

fn open_with(path: &Path, flags: OFlags) -> Result<File, DeviceError> {
    let opened = rustix::fs::open(path, flags | OFlags::CLOEXEC, Mode::empty());
    Ok(opened.map_err(|errno| open_error(errno.into()))?.into())
}

fn open_error(error: io::Error) -> DeviceError {
    match Errno::from_io_error(&error) {
        Some(Errno::NOENT | Errno::NODEV | Errno::NXIO | Errno::NOMEDIUM) => DeviceError::Absent,
        Some(Errno::BUSY | Errno::TXTBSY) => DeviceError::InUse(
            "it or one of its partitions is mounted, or held by a running server, swap, RAID, LVM \
             or multipath; release it first"
                .into(),
        ),
        _ => error.into(),
    }
}
