//! The locked file or block device behind a drive. Every call here may block.

use std::fs::{self, File, Metadata, TryLockError};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use rustix::fs::{FallocateFlags, Mode, OFlags, SeekFrom};
use rustix::io::Errno;

use super::{ioctl, sysfs::Disk};
use crate::device::{Access, AlignedBuf, DeviceError};

/// udev locks a disk for a moment to probe it, and io_uring lets go of a killed process's files
/// only some time after the process has gone.
const LOCK_PATIENCE: Duration = Duration::from_secs(2);
const TMPFS_MAGIC: rustix::fs::FsWord = 0x0102_1994;

/// Requests in flight share it, so that the lock outlives every write.
pub(super) struct Medium {
    pub file: File,
    /// The size when it was opened.
    pub bytes: u64,
    pub is_block_device: bool,
    /// A file on tmpfs: reads are copies, and there is nothing to flush.
    pub is_memory: bool,
    pub is_direct: bool,
    pub disk: Disk,
    gone: AtomicBool,
}

impl Medium {
    pub(super) fn open(path: &Path, access: Access) -> Result<Self, DeviceError> {
        let deadline = Instant::now() + LOCK_PATIENCE;
        loop {
            match open_locked(path, access) {
                Err(DeviceError::InUse(_)) if Instant::now() < deadline => {
                    std::thread::sleep(Duration::from_millis(20));
                }
                result => return Ok(Self::new(result?)?),
            }
        }
    }

    /// Creates an empty file, which must not exist.
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)?);
        file.lock()?;
        Self::new(file)
    }

    fn new(file: File) -> io::Result<Self> {
        let metadata = file.metadata()?;
        let is_block_device = metadata.file_type().is_block_device();
        let is_memory = !is_block_device && rustix::fs::fstatfs(&file)?.f_type == TMPFS_MAGIC;
        let is_direct = !is_memory
            && match rustix::fs::fcntl_setfl(&file, OFlags::DIRECT) {
                Ok(()) => true,
                Err(Errno::INVAL) if !is_block_device => false,
                Err(errno) => return Err(errno.into()),
            };
        Ok(Self {
            bytes: rustix::fs::seek(&file, SeekFrom::End(0))?,
            disk: Disk::new(match is_block_device {
                true => metadata.rdev(),
                false => metadata.dev(),
            }),
            file,
            is_block_device,
            is_memory,
            is_direct,
            gone: AtomicBool::new(false),
        })
    }

    pub(super) fn read(&self, position: u64, length: usize) -> io::Result<AlignedBuf> {
        let mut buffer = AlignedBuf::new(length);
        self.file.read_exact_at(&mut buffer, position)?;
        Ok(buffer)
    }

    /// Gives a range's space back to the filesystem or the SSD, where that is possible.
    pub(super) fn release(&self, range: Range<u64>) -> io::Result<()> {
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        let result = match self.is_block_device {
            true => ioctl::discard(&self.file, range),
            false => rustix::fs::fallocate(&self.file, punch, range.start, range.end - range.start),
        };
        match result {
            Ok(()) | Err(Errno::OPNOTSUPP) => Ok(()),
            Err(errno) => Err(errno.into()),
        }
    }

    /// A flush can succeed on a deleted file or a pulled drive, and then makes nothing durable.
    pub(super) fn flush(&self) -> io::Result<()> {
        self.file.sync_data()?;
        self.probe()
    }

    /// Fails if the drive was pulled, which sets its size to 0, or its file deleted or cut short.
    pub(super) fn probe(&self) -> io::Result<()> {
        let present = if self.is_block_device {
            rustix::fs::seek(&self.file, SeekFrom::End(0))? >= self.bytes
        } else {
            let metadata = self.file.metadata()?;
            metadata.nlink() > 0 && metadata.len() >= self.bytes
        };
        match present {
            true => Ok(()),
            false => Err(Errno::NODEV.into()),
        }
    }

    /// Whether a request has found the drive absent. Does not block.
    pub(super) fn is_gone(&self) -> bool {
        self.gone.load(Ordering::Relaxed)
    }

    /// Says what a failed request means. On a pulled drive reads hit the end of the file, writes
    /// get `ENOSPC` and resets `EINVAL`, so the error alone does not tell.
    pub(super) fn explain(&self, error: io::Error) -> DeviceError {
        let errno = Errno::from_io_error(&error);
        if error.kind() == io::ErrorKind::UnexpectedEof
            || matches!(errno, Some(Errno::NODEV | Errno::NXIO | Errno::NOMEDIUM))
            || self.probe().is_err()
        {
            self.gone.store(true, Ordering::Relaxed);
            return DeviceError::Absent;
        }
        match errno {
            Some(Errno::NOSPC | Errno::DQUOT) => DeviceError::HostFull,
            _ => DeviceError::Io(error),
        }
    }
}

impl Drop for Medium {
    fn drop(&mut self) {
        // Closing is not enough while a child between fork and exec shares the descriptor.
        let _ = self.file.unlock();
    }
}

/// Refuses what can be no drive before opening it: opening a pipe would hang.
pub(super) fn inspect(path: &Path) -> Result<Metadata, DeviceError> {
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

fn open_locked(path: &Path, access: Access) -> Result<File, DeviceError> {
    let mut flags = OFlags::CLOEXEC;
    flags.set(OFlags::RDWR, access == Access::ReadWrite);
    flags.set(OFlags::EXCL, inspect(path)?.file_type().is_block_device());
    let opened = rustix::fs::open(path, flags, Mode::empty());
    let file = File::from(opened.map_err(|errno| open_error(errno.into()))?);
    let locked = match access {
        Access::ReadOnly => file.try_lock_shared(),
        Access::ReadWrite => file.try_lock(),
    };
    match locked {
        Ok(()) => Ok(file),
        Err(TryLockError::WouldBlock) => Err(DeviceError::InUse(
            "a running server or another program has locked it; stop that first".into(),
        )),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

fn open_error(error: io::Error) -> DeviceError {
    match Errno::from_io_error(&error) {
        Some(Errno::NOENT | Errno::NODEV | Errno::NXIO | Errno::NOMEDIUM) => DeviceError::Absent,
        Some(Errno::BUSY | Errno::TXTBSY) => DeviceError::InUse(
            "it or one of its partitions is mounted, or held by a running server, swap, RAID or \
             LVM; release it first"
                .into(),
        ),
        _ => DeviceError::Io(error),
    }
}
