//! The locked file or block device behind a drive. Every call here may block.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::{FileExt, FileTypeExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::{FallocateFlags, Mode, OFlags, SeekFrom};
use rustix::io::Errno;

use super::ioctl;
use super::lock::{self, Locked};
use super::sysfs::{Disk, Node};
use crate::device::{Access, AlignedBuf, DeviceError, shortage};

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
    /// A range could not be released.
    keeps_ranges: AtomicBool,
    _other_paths: Vec<File>,
}

impl Medium {
    pub(super) fn open(path: &Path, access: Access) -> Result<Self, DeviceError> {
        Ok(Self::new(lock::open(path, access)?)?)
    }

    /// Creates an empty file, which must not exist.
    pub(super) fn create(path: &Path) -> io::Result<Self> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::open(path, flags, Mode::RUSR | Mode::WUSR)?);
        file.lock()?;
        let other_paths = Vec::new();
        Self::new(Locked { file, other_paths })
    }

    fn new(Locked { file, other_paths }: Locked) -> io::Result<Self> {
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
            disk: Node::new(match is_block_device {
                true => metadata.rdev(),
                false => metadata.dev(),
            })
            .disk(),
            file,
            is_block_device,
            is_memory,
            is_direct,
            gone: AtomicBool::new(false),
            keeps_ranges: AtomicBool::new(false),
            _other_paths: other_paths,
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
            Err(Errno::OPNOTSUPP) => self.keeps_ranges.store(true, Ordering::Relaxed),
            result => result?,
        }
        Ok(())
    }

    /// Whether all ranges that were released now read as zeros. A discard does not promise that.
    pub(super) fn release_erases(&self) -> bool {
        !self.is_block_device && !self.keeps_ranges.load(Ordering::Relaxed)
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
            || matches!(shortage::optional(self.probe()), Ok(None))
        {
            self.gone.store(true, Ordering::Relaxed);
            return DeviceError::Absent;
        }
        match errno {
            Some(Errno::NOSPC | Errno::DQUOT) => DeviceError::HostFull,
            _ => error.into(),
        }
    }
}

impl Drop for Medium {
    fn drop(&mut self) {
        // Closing is not enough while a child between fork and exec shares the descriptor.
        let _ = self.file.unlock();
    }
}
