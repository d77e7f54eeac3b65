//! `put` and `append`: stream a file or a pipe to the server.

use std::fs::File;
use std::io::{self, Read, Seek};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::{Bytes, BytesMut};
use chunkserver::client::Upload;
use chunkserver::{Condition, ErrorKind, Lifetime, PutOptions, Version};
use tokio::sync::mpsc;

use super::record::Record;
use crate::cli_common::connection::Connection;
use crate::cli_common::output::Format;
use crate::cli_common::progress;
use crate::cli_common::units::parse_size;

const PIECE_BYTES_MAX: usize = 1 << 20;
const PIECES_AHEAD_MAX: usize = 8;

#[derive(clap::Args)]
pub(super) struct PutArgs {
    /// Store only if the key does not exist
    #[arg(long, conflicts_with = "if_version")]
    if_absent: bool,
    #[command(flatten)]
    write: WriteArgs,
}

#[derive(clap::Args)]
pub(super) struct AppendArgs {
    /// The length that the chunk must have now; 0 creates it
    #[arg(long, value_name = "LENGTH", value_parser = parse_size)]
    at: u64,
    #[command(flatten)]
    write: WriteArgs,
}

#[derive(clap::Args)]
struct WriteArgs {
    /// The chunk's name; write -- before one that starts with a dash
    key: String,
    /// The file to read, or - for stdin
    file: PathBuf,
    /// Write only if the chunk is at this version
    #[arg(long, value_name = "V")]
    if_version: Option<Version>,
    /// Encode on this machine, and send stripes
    #[arg(long)]
    stripes: bool,
    /// Return before the data is durable, with a token for `flush`
    #[arg(long)]
    buffered: bool,
    /// How long the chunk is expected to live
    #[arg(long, default_value = "medium")]
    lifetime: LifetimeName,
    /// Store an attribute with the chunk; may be repeated
    #[arg(long = "attr", value_name = "NAME=VALUE", value_parser = parse_attribute)]
    attributes: Vec<(String, String)>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum LifetimeName {
    Short,
    Medium,
    Long,
}

fn parse_attribute(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err("write NAME=VALUE"),
    }
}

pub(super) async fn put(args: PutArgs) -> Result<()> {
    let mut options = args.write.options();
    if args.if_absent {
        options = options.condition(Condition::IfAbsent);
    }
    args.write.run(None, options).await
}

pub(super) async fn append(args: AppendArgs) -> Result<()> {
    args.write.run(Some(args.at), args.write.options()).await
}

impl WriteArgs {
    fn options(&self) -> PutOptions {
        let options = PutOptions::new()
            .buffered(self.buffered)
            .condition(
                self.if_version
                    .map_or(Condition::Always, Condition::IfVersion),
            )
            .lifetime(match self.lifetime {
                LifetimeName::Short => Lifetime::Short,
                LifetimeName::Medium => Lifetime::Medium,
                LifetimeName::Long => Lifetime::Long,
            });
        let attributes = self.attributes.iter();
        attributes.fold(options, |options, (name, value)| {
            options.attribute(name, value)
        })
    }

    async fn run(&self, append_at: Option<u64>, mut options: PutOptions) -> Result<()> {
        let input = Input::open(&self.file)
            .with_context(|| format!("cannot read {}", self.file.display()))?;
        if let Some(length) = input.length {
            options = options.length_hint(length);
        }
        let client_options = self.connection.options().stripes(self.stripes);
        let client = self.connection.connect_with(client_options).await?;
        let mut upload = match append_at {
            Some(at) => client.append_stream(&self.key, at, options).await?,
            None => client.put_stream(&self.key, options).await?,
        };
        self.send(input, &mut upload).await?;
        // An upload that fails before its end has stored nothing.
        let receipt = upload.finish().await.map_err(|error| match error.kind() {
            ErrorKind::Unavailable => {
                let (what, key) = (append_at.map_or("put", |_| "append"), &self.key);
                anyhow!(
                    "{error}\nthe {what} may still have happened, and may show only once the \
                     pool has recovered; check with stat {key:?} then"
                )
            }
            _ => error.into(),
        })?;
        let record = Record::from(&receipt);
        self.format.print(&record, &record)
    }

    async fn send(&self, input: Input, upload: &mut Upload) -> Result<()> {
        let bar = progress::bytes(&self.key, input.length);
        let mut pieces = input.read_ahead();
        loop {
            let piece = pieces.recv().await.context("the reading thread died")?;
            let piece = piece.with_context(|| format!("cannot read {}", self.file.display()))?;
            if piece.is_empty() {
                return Ok(());
            }
            bar.inc(piece.len() as u64);
            upload.write(piece).await?;
        }
    }
}

struct Input {
    file: File,
    /// What is left to read, if the file can tell.
    length: Option<u64>,
}

impl Input {
    fn open(path: &Path) -> Result<Self> {
        let mut file = match path.to_str() {
            Some("-") => File::from(io::stdin().as_fd().try_clone_to_owned()?),
            _ => File::open(path)?,
        };
        let metadata = file.metadata()?;
        ensure!(!metadata.is_dir(), "it is a directory");
        // Files under /proc claim to be empty.
        let length = if metadata.is_file() && metadata.len() > 0 {
            Some(metadata.len().saturating_sub(file.stream_position()?))
        } else {
            None
        };
        Ok(Self { file, length })
    }

    /// Passes on each read as it comes, so that a slow pipe keeps its upload alive. An empty
    /// piece marks the end.
    fn read_ahead(mut self) -> mpsc::Receiver<io::Result<Bytes>> {
        let (sender, receiver) = mpsc::channel(PIECES_AHEAD_MAX);
        std::thread::spawn(move || {
            let mut buffer = BytesMut::new();
            loop {
                if buffer.is_empty() {
                    buffer = BytesMut::zeroed(PIECE_BYTES_MAX);
                }
                let piece = match self.file.read(&mut buffer) {
                    Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                    read => read.map(|length| buffer.split_to(length).freeze()),
                };
                let more = piece.as_ref().is_ok_and(|piece| !piece.is_empty());
                if sender.blocking_send(piece).is_err() || !more {
                    return;
                }
            }
        });
        receiver
    }
}
