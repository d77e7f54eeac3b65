//! Reading a file or a pipe to its end. A file that changes meanwhile is an error.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use anyhow::{Context, Result};
use bytes::{Bytes, BytesMut};
use tokio::sync::mpsc;

const PIECE_BYTES_MAX: usize = 1 << 20;
const PIECES_AHEAD_MAX: usize = 8;

pub(super) struct Input {
    path: PathBuf,
    /// What there is to read, if the file can tell.
    pub length: Option<u64>,
    /// An empty piece marks the end.
    pieces: mpsc::Receiver<io::Result<Bytes>>,
}

/// What tells one state of a regular file from another.
#[derive(PartialEq)]
struct Stamp {
    length: u64,
    modified: SystemTime,
}

impl Stamp {
    /// `None` for a pipe or a device.
    fn of(file: &File) -> io::Result<Option<Self>> {
        let metadata = file.metadata()?;
        if metadata.is_dir() {
            return Err(io::Error::other("it is a directory"));
        }
        let stamp = Self {
            length: metadata.len(),
            modified: metadata.modified()?,
        };
        Ok(metadata.is_file().then_some(stamp))
    }
}

impl Input {
    /// Takes `-` for stdin, and starts to read ahead.
    pub fn open(path: &Path) -> Result<Self> {
        Self::start(path).with_context(|| cannot_read(path))
    }

    fn start(path: &Path) -> io::Result<Self> {
        let mut file = match path.to_str() {
            Some("-") => File::from(io::stdin().as_fd().try_clone_to_owned()?),
            _ => File::open(path)?,
        };
        let stamp = Stamp::of(&file)?;
        let length = match &stamp {
            // Files under /proc claim to be empty.
            None | Some(Stamp { length: 0, .. }) => None,
            Some(stamp) => Some(stamp.length.saturating_sub(file.stream_position()?)),
        };
        let (sender, pieces) = mpsc::channel(PIECES_AHEAD_MAX);
        std::thread::Builder::new().spawn(move || read_ahead(file, stamp, sender))?;
        Ok(Self {
            path: path.into(),
            length,
            pieces,
        })
    }

    /// The next bytes, or `None` at the end.
    pub async fn next(&mut self) -> Result<Option<Bytes>> {
        let received = self.pieces.recv().await;
        let piece = received.context("the reading thread died")?;
        let piece = piece.with_context(|| cannot_read(&self.path))?;
        Ok((!piece.is_empty()).then_some(piece))
    }
}

fn cannot_read(path: &Path) -> String {
    format!("cannot read {}", path.display())
}

/// Passes on each read as it comes, so that a slow pipe keeps its upload alive.
fn read_ahead(mut file: File, stamp: Option<Stamp>, sender: mpsc::Sender<io::Result<Bytes>>) {
    let mut buffer = BytesMut::new();
    loop {
        if buffer.is_empty() {
            buffer = BytesMut::zeroed(PIECE_BYTES_MAX);
        }
        let piece = match file.read(&mut buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
            Ok(0) => check_unchanged(&file, &stamp).map(|()| Bytes::new()),
            read => read.map(|length| buffer.split_to(length).freeze()),
        };
        let more = piece.as_ref().is_ok_and(|piece| !piece.is_empty());
        if sender.blocking_send(piece).is_err() || !more {
            return;
        }
    }
}

fn check_unchanged(file: &File, before: &Option<Stamp>) -> io::Result<()> {
    if Stamp::of(file)? == *before {
        return Ok(());
    }
    Err(io::Error::other(
        "it changed while it was being read, so nothing was stored; try again when it is at rest",
    ))
}
