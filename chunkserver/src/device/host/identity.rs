//! Whether two paths lead to the same drive.

use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::sysfs::{Node, WorldWideName};

/// What stays the same through symbolic links, hard links, device nodes and cables.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Identity {
    Disk {
        name: WorldWideName,
        partition: Option<u64>,
    },
    /// A block device without a WWID.
    Device(u64),
    File {
        filesystem: u64,
        inode: u64,
    },
    Missing(PathBuf),
}

impl Identity {
    /// Fails only for a shortage in the host.
    pub(super) fn of(path: &Path) -> io::Result<Self> {
        Ok(match fs::metadata(path) {
            Ok(found) if found.file_type().is_block_device() => {
                let node = Node::new(found.rdev());
                let partition = node.partition()?;
                match node.disk().world_wide_name()? {
                    Some(name) => Self::Disk { name, partition },
                    None => Self::Device(found.rdev()),
                }
            }
            Ok(found) => Self::File {
                filesystem: found.dev(),
                inode: found.ino(),
            },
            Err(_) => Self::Missing(match (directory(path).canonicalize(), path.file_name()) {
                (Ok(directory), Some(name)) => directory.join(name),
                _ => path.into(),
            }),
        })
    }
}

/// The directory that holds `path`.
pub(super) fn directory(path: &Path) -> &Path {
    let parent = path.parent().filter(|path| !path.as_os_str().is_empty());
    parent.unwrap_or(Path::new("."))
}
