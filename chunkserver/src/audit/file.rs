//! The open file of the audit log. It may also be a pipe or a terminal.

use std::fs::File;
use std::io::{self, Write};
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub(super) struct LogFile {
    pub path: PathBuf,
    file: File,
    is_regular: bool,
    /// A crash or a full disk has left a part of a line at the end.
    is_torn: bool,
}

impl LogFile {
    pub fn open(path: &Path) -> io::Result<Self> {
        let mut options = File::options();
        let file = options.append(true).create(true).mode(0o600).open(path)?;
        let metadata = file.metadata()?;
        if metadata.file_type().is_block_device() {
            return Err(io::Error::other("it is a drive; name a file"));
        }
        let is_regular = metadata.is_file();
        let last = metadata.len().checked_sub(1).filter(|_| is_regular);
        let last = last.and_then(|offset| byte_at(path, offset).ok());
        Ok(Self {
            path: path.into(),
            file,
            is_regular,
            is_torn: last.is_some_and(|byte| byte != b'\n'),
        })
    }

    /// A slip may have named a drive's file or a file of keys. Either end of a log may be torn.
    pub fn check_holds_only_lines(&self) -> io::Result<()> {
        let length = self.file.metadata()?.len();
        let differs = |offset, wanted| byte_at(&self.path, offset).is_ok_and(|byte| byte != wanted);
        match self.is_regular && differs(0, b'{') && differs(length.saturating_sub(2), b'}') {
            true => Err(io::Error::other("it holds something else; name a new file")),
            false => Ok(()),
        }
    }

    /// Writes `lines` from the byte `written` on, and keeps that count also if it fails.
    pub fn append(&mut self, lines: &[u8], written: &mut usize) -> io::Result<()> {
        if self.is_torn {
            self.file.write_all(b"\n")?;
            self.is_torn = false;
        }
        while *written < lines.len() {
            match self.file.write(&lines[*written..]) {
                Ok(0) => return Err(io::ErrorKind::WriteZero.into()),
                Ok(bytes) => *written += bytes,
                Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
                Err(error) => return Err(error),
            }
        }
        if self.is_regular {
            self.file.sync_data()?;
        }
        Ok(())
    }
}

fn byte_at(path: &Path, offset: u64) -> io::Result<u8> {
    let mut byte = [0];
    File::open(path)?.read_exact_at(&mut byte, offset)?;
    Ok(byte[0])
}
