//! `get`: stream a chunk to a file, a pipe or stdout.

use std::fs::{self, File, Metadata, Permissions};
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use chunkserver::{GetOptions, Version};
use futures::TryStreamExt;
use tempfile::NamedTempFile;

use crate::cli::builder::Builder;
use crate::cli::connection::Connection;
use crate::cli::units::parse_size;
use crate::cli::{output, process, progress};

#[derive(clap::Args)]
pub(super) struct Args {
    /// The chunk's name; write -- before one that starts with a dash
    key: String,
    /// The file to write, or - for stdout
    #[arg(default_value = "-")]
    file: PathBuf,
    /// Start at this byte
    #[arg(long, value_name = "N", value_parser = parse_size, default_value = "0")]
    offset: u64,
    /// Stop after this many bytes, or at the chunk's end
    #[arg(long, value_name = "N", value_parser = parse_size)]
    length: Option<u64>,
    /// Read only if the chunk is at this version
    #[arg(long, value_name = "V")]
    if_version: Option<Version>,
    #[command(flatten)]
    connection: Connection,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let cannot_write = || format!("cannot write to {}", args.file.display());
    match Target::find(&args.file).with_context(cannot_write)? {
        Target::Stream(file) => copy(&args, &file).await,
        Target::File { path, permissions } => {
            process::interruptible(async {
                let directory = path.parent().unwrap_or(Path::new("."));
                let draft = draft_in(directory).with_context(cannot_write)?;
                if let Some(permissions) = permissions {
                    let kept = draft.as_file().set_permissions(permissions);
                    kept.with_context(cannot_write)?;
                }
                copy(&args, draft.as_file()).await?;
                replace_durably(draft, &path).with_context(cannot_write)
            })
            .await
        }
    }
}

async fn copy(args: &Args, mut file: &File) -> Result<()> {
    let options = GetOptions::new()
        .offset(args.offset)
        .with(args.length, GetOptions::length)
        .with(args.if_version, GetOptions::if_version);
    let client = args.connection.connect().await?;
    let mut download = client.get_stream(&args.key, options).await?;
    let rest = download.chunk().length.saturating_sub(args.offset);
    let total = rest.min(args.length.unwrap_or(u64::MAX));
    let bar = if file.is_terminal() {
        indicatif::ProgressBar::hidden()
    } else {
        progress::bytes(&args.key, Some(total))
    };
    while let Some(piece) = download.try_next().await? {
        file.write_all(&piece)
            .map_err(|cause| output::write_error(cause, args.file.display()))?;
        bar.inc(piece.len() as u64);
    }
    Ok(())
}

/// Gives a draft its final name. A power loss leaves the old file or the whole new one.
fn replace_durably(draft: NamedTempFile, path: &Path) -> io::Result<()> {
    draft.as_file().sync_all()?;
    let file = draft.persist(path)?;
    match File::open(path.parent().unwrap_or(Path::new("."))) {
        Ok(directory) => directory.sync_all(),
        // A directory that may be written but not read can only be synced with its filesystem.
        Err(_) => Ok(rustix::fs::syncfs(file)?),
    }
}

/// Makes a hidden file that is removed again unless it is given its final name.
fn draft_in(directory: &Path) -> io::Result<NamedTempFile> {
    tempfile::Builder::new()
        .prefix(".chunkserver-")
        .permissions(Permissions::from_mode(0o666))
        .tempfile_in(directory)
}

enum Target {
    /// Stdout, a pipe or a device, which takes bytes as they come.
    Stream(File),
    /// A regular file, which is replaced once all bytes have come.
    File {
        path: PathBuf,
        permissions: Option<Permissions>,
    },
}

impl Target {
    fn find(path: &Path) -> io::Result<Self> {
        let stdout = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        if path.as_os_str() == "-" {
            return Ok(Self::Stream(stdout));
        }
        let existing = match fs::metadata(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Ok(Self::File {
                    path: std::path::absolute(path)?,
                    permissions: None,
                });
            }
            found => found?,
        };
        // /dev/stdout may lead to a file that the shell has opened for appending.
        if identity(&existing) == identity(&stdout.metadata()?) {
            return Ok(Self::Stream(stdout));
        }
        // This also refuses a directory, and a file that the user may not write.
        let file = File::options().write(true).open(path)?;
        if !existing.is_file() {
            return Ok(Self::Stream(file));
        }
        Ok(Self::File {
            path: path.canonicalize()?,
            permissions: Some(Permissions::from_mode(existing.mode() & 0o777)),
        })
    }
}

fn identity(metadata: &Metadata) -> (u64, u64) {
    (metadata.dev(), metadata.ino())
}
