//! `truncate`, `mv`, `cp` and `attr`: the edits that send no bytes.

use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use chunkserver::{ChunkInfo, Chunks, Client, Compose, Condition, GetOptions, Source, Version};

use super::conditions::{Conditions, explain_doubt};
use super::input::Input;
use super::put::parse_attribute;
use super::record::Record;
use crate::cli::builder::Builder;
use crate::cli::connection::Connection;
use crate::cli::output::Format;
use crate::cli::units::parse_size;

#[derive(clap::Args)]
struct EditArgs {
    #[command(flatten)]
    conditions: Conditions,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

impl EditArgs {
    /// Makes one call that changes `key`, and prints the chunk that it leaves.
    async fn run(
        &self,
        what: &str,
        key: &str,
        call: impl AsyncFnOnce(Client, Condition) -> chunkserver::Result<ChunkInfo>,
    ) -> Result<()> {
        let outcome = call(self.connection.connect().await?, self.conditions.get()).await;
        let chunk = outcome.map_err(|error| explain_doubt(error, what, key))?;
        let record = Record::from(&chunk);
        self.format.print(&record, &record)
    }

    async fn compose(&self, what: &str, key: &str, compose: Compose) -> Result<()> {
        let call = async |client: Client, condition| {
            client.compose(key, compose.condition(condition)).await
        };
        self.run(what, key, call).await
    }
}

#[derive(clap::Args)]
pub(super) struct TruncateArgs {
    /// The chunk's name; write -- before one that starts with a dash
    key: String,
    /// Its new length
    #[arg(value_parser = parse_size)]
    length: u64,
    #[command(flatten)]
    edit: EditArgs,
}

pub(super) async fn truncate(TruncateArgs { key, length, edit }: TruncateArgs) -> Result<()> {
    let compose = Compose::new().source(&key).length(length);
    edit.compose("truncation", &key, compose).await
}

#[derive(clap::Args)]
pub(super) struct MoveArgs {
    /// The chunk to rename; write -- before a name that starts with a dash
    source: String,
    /// Its new name, in place of any chunk that has it
    key: String,
    /// Only if SOURCE is at this version
    #[arg(long, value_name = "V")]
    if_source_version: Option<Version>,
    /// Only if SOURCE has the length and the CRC32C of this file
    #[arg(long, value_name = "FILE", conflicts_with = "if_source_version")]
    if_source_matches: Option<PathBuf>,
    #[command(flatten)]
    edit: EditArgs,
}

pub(super) async fn rename(args: MoveArgs) -> Result<()> {
    let version = match &args.if_source_matches {
        Some(path) => Some(matching_version(&args.source, path, &args.edit.connection).await?),
        None => args.if_source_version,
    };
    let source = Source::new(args.source).with(version, Source::if_version);
    let call = async |client: Client, condition| client.rename(source, &args.key, condition).await;
    args.edit.run("rename", &args.key, call).await
}

/// The version of a chunk, if that has the bytes of a file.
async fn matching_version(key: &str, path: &Path, connection: &Connection) -> Result<Version> {
    let mut input = Input::open(path)?;
    let chunk = connection.connect().await?.stat(key).await?;
    let mut length = 0;
    let mut crc = 0;
    while let Some(piece) = input.next().await? {
        length += piece.len() as u64;
        crc = crc32c::crc32c_append(crc, &piece);
    }
    ensure!(
        chunk.length == length && chunk.crc32c == crc,
        "{key:?} ({} bytes) differs from {} ({length} bytes), so it was not renamed; if the file \
         is the right one, remove {key:?} and upload it again",
        chunk.length,
        path.display()
    );
    Ok(chunk.version)
}

#[derive(clap::Args)]
pub(super) struct CopyArgs {
    /// The chunks to join, in order; write -- before a name that starts with a dash
    #[arg(required = true, value_name = "SOURCE")]
    sources: Vec<String>,
    /// The chunk to make; it gets the attributes of the first source
    key: String,
    #[command(flatten)]
    edit: EditArgs,
}

pub(super) async fn copy(CopyArgs { sources, key, edit }: CopyArgs) -> Result<()> {
    let compose = sources.into_iter().fold(Compose::new(), Compose::source);
    edit.compose("copy", &key, compose).await
}

#[derive(clap::Args)]
pub(super) struct AttributeArgs {
    /// The chunk's name; write -- before one that starts with a dash
    key: String,
    /// The attributes to set; with none to set or remove, the chunk is only described
    #[arg(value_name = "NAME=VALUE", value_parser = parse_attribute)]
    set: Vec<(String, String)>,
    /// Remove an attribute; may be repeated
    #[arg(long, value_name = "NAME")]
    unset: Vec<String>,
    #[command(flatten)]
    edit: EditArgs,
}

pub(super) async fn attributes(args: AttributeArgs) -> Result<()> {
    let AttributeArgs { key, edit, .. } = args;
    if args.set.is_empty() && args.unset.is_empty() {
        // An empty get checks the version, and needs no more than the read role.
        let options = match edit.conditions.get() {
            Condition::IfVersion(version) => GetOptions::new().if_version(version),
            _ => GetOptions::new(),
        };
        let client = edit.connection.connect().await?;
        let download = client.get_stream(&key, options.length(0)).await?;
        let record = Record::from(download.chunk());
        return edit.format.print(&record, &record);
    }
    let mut compose = Compose::new().source(&key);
    compose = args.unset.iter().fold(compose, Compose::unset_attribute);
    for (name, value) in args.set {
        compose = compose.attribute(name, value);
    }
    edit.compose("change", &key, compose).await
}
