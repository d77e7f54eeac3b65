//! `put`, `append` and `write`: stream a file or a pipe to the server.

use std::path::PathBuf;

use anyhow::Result;
use chunkserver::{ChunkUpload, Chunks, Lifetime, PutOptions};

use super::conditions::{Conditions, explain_doubt};
use super::input::Input;
use super::record::Record;
use crate::cli::builder::Builder;
use crate::cli::connection::Connection;
use crate::cli::output::Format;
use crate::cli::progress;
use crate::cli::units::parse_size;

#[derive(clap::Args)]
pub(super) struct AppendArgs {
    /// The length that the chunk must have now; 0 creates it
    #[arg(long, value_name = "LENGTH", value_parser = parse_size)]
    at: u64,
    #[command(flatten)]
    write: WriteArgs,
}

#[derive(clap::Args)]
pub(super) struct OverwriteArgs {
    /// Where the bytes go; a gap after the chunk's end reads as zeros
    #[arg(long, value_name = "OFFSET", value_parser = parse_size)]
    at: u64,
    #[command(flatten)]
    write: WriteArgs,
}

#[derive(clap::Args)]
pub(super) struct WriteArgs {
    /// The chunk's name; write -- before one that starts with a dash
    key: String,
    /// The file to read, or - for stdin
    file: PathBuf,
    #[command(flatten)]
    conditions: Conditions,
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

pub(super) fn parse_attribute(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, value)) if !name.is_empty() => Ok((name.into(), value.into())),
        _ => Err("write NAME=VALUE"),
    }
}

#[derive(Clone, Copy)]
enum Verb {
    Put,
    Append(u64),
    Write(u64),
}

pub(super) async fn put(args: WriteArgs) -> Result<()> {
    args.run(Verb::Put).await
}

pub(super) async fn append(args: AppendArgs) -> Result<()> {
    args.write.run(Verb::Append(args.at)).await
}

pub(super) async fn overwrite(args: OverwriteArgs) -> Result<()> {
    args.write.run(Verb::Write(args.at)).await
}

impl WriteArgs {
    fn options(&self) -> PutOptions {
        let options = PutOptions::new()
            .buffered(self.buffered)
            .condition(self.conditions.get())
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

    async fn run(&self, verb: Verb) -> Result<()> {
        let input = Input::open(&self.file)?;
        let options = self.options().with(input.length, PutOptions::length_hint);
        let client_options = self.connection.options().stripes(self.stripes);
        let client = self.connection.connect_with(client_options).await?;
        let (chunks, key): (&dyn Chunks, _) = (&client, &self.key);
        let (what, mut upload) = match verb {
            Verb::Put => ("put", chunks.put_stream(key, options).await?),
            Verb::Append(at) => ("append", chunks.append_stream(key, at, options).await?),
            Verb::Write(at) => ("write", chunks.write_stream(key, at, options).await?),
        };
        self.send(input, &mut *upload).await?;
        // An upload that fails before its end has stored nothing.
        let receipt = (upload.finish().await).map_err(|error| explain_doubt(error, what, key))?;
        let record = Record::from(&receipt);
        self.format.print(&record, &record)
    }

    async fn send(&self, mut input: Input, upload: &mut dyn ChunkUpload) -> Result<()> {
        let bar = progress::bytes(&self.key, input.length);
        while let Some(piece) = input.next().await? {
            bar.inc(piece.len() as u64);
            upload.write(piece).await?;
        }
        Ok(())
    }
}
