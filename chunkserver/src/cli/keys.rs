//! `stat`, `ls`, `rm` and `flush`: the calls that move no chunk bytes.

use anyhow::Result;
use chunkserver::{ChunkInfo, DeleteOptions, ErrorKind, FlushToken, ListOptions, Version};
use futures::{StreamExt, stream};
use serde_json::json;

use super::record::Record;
use crate::cli_common::connection::Connection;
use crate::cli_common::output::{self, Format};

/// Deletes that are in flight together share a cache flush.
const DELETES_AT_ONCE_MAX: usize = 32;

#[derive(clap::Args)]
pub(super) struct StatArgs {
    /// The chunk's name; write -- before one that starts with a dash
    key: String,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

pub(super) async fn stat(args: StatArgs) -> Result<()> {
    let chunk = args.connection.connect().await?.stat(&args.key).await?;
    let record = Record::from(&chunk);
    args.format.print(&record, &record)
}

#[derive(clap::Args)]
pub(super) struct ListArgs {
    /// List only keys that start with this
    prefix: Option<String>,
    /// List only chunks that are known to be beyond repair
    #[arg(long)]
    lost: bool,
    /// Print length, time and version before each key
    #[arg(long, short)]
    long: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

/// Prints page by page, so that memory does not grow with the pool.
pub(super) async fn list(args: ListArgs) -> Result<()> {
    let client = args.connection.connect().await?;
    let prefix = args.prefix.as_deref().unwrap_or_default();
    let mut options = ListOptions::new().prefix(prefix).lost_only(args.lost);
    let mut first = true;
    loop {
        let page = client.list(options.clone()).await?;
        let mut text = String::new();
        for chunk in &page.chunks {
            text += &args.entry(chunk, std::mem::take(&mut first))?;
        }
        output::bytes(text.as_bytes())?;
        match page.chunks.last() {
            Some(last) if page.truncated => options = options.start_after(&last.key),
            _ if args.format.json => return output::line(if first { "[]" } else { "\n]" }),
            _ => return Ok(()),
        }
    }
}

impl ListArgs {
    fn entry(&self, chunk: &ChunkInfo, first: bool) -> Result<String> {
        Ok(if self.format.json {
            let before = if first { '[' } else { ',' };
            format!("{before}\n{}", serde_json::to_string(&Record::from(chunk))?)
        } else if self.long {
            let Record {
                key,
                length,
                version,
                modified,
                ..
            } = chunk.into();
            format!("{length:>11}  {modified}  {version}  {key}\n")
        } else {
            format!("{}\n", chunk.key)
        })
    }
}

#[derive(clap::Args)]
pub(super) struct RemoveArgs {
    /// The chunks to delete; write -- before one that starts with a dash
    #[arg(required = true, value_name = "KEY")]
    keys: Vec<String>,
    /// Delete only if the chunk is at this version
    #[arg(long, value_name = "V")]
    if_version: Option<Version>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

/// Goes on past a key that is refused, and stops at an error that would meet every key.
pub(super) async fn remove(args: RemoveArgs) -> Result<()> {
    let client = &args.connection.connect().await?;
    let options = &match args.if_version {
        Some(version) => DeleteOptions::new().if_version(version),
        None => DeleteOptions::new(),
    };
    let mut results = stream::iter(&args.keys)
        .map(|key| async move { (key, client.delete(key, options.clone()).await) })
        .buffered(DELETES_AT_ONCE_MAX);
    let (mut deleted, mut refused) = (Vec::new(), Vec::new());
    while let Some((key, result)) = results.next().await {
        match result {
            Ok(()) => deleted.push(key),
            Err(error) => match error.kind() {
                ErrorKind::NotFound | ErrorKind::InvalidArgument | ErrorKind::ConditionFailed => {
                    output::note(format_args!("error: {error}"));
                    refused.push(key);
                }
                ErrorKind::Unavailable => {
                    let unanswered = &args.keys[deleted.len() + refused.len()..];
                    anyhow::bail!("{error}\n{}", deletes_in_doubt(unanswered));
                }
                _ => return Err(error.into()),
            },
        }
    }
    let printed = args
        .format
        .print_json(&json!({ "deleted": deleted, "refused": refused }));
    anyhow::ensure!(refused.is_empty(), super::Reported);
    printed
}

/// Describes the keys from the one that failed on. The first of them were in flight together.
fn deletes_in_doubt(unanswered: &[String]) -> String {
    let (sent, unsent) = unanswered.split_at(unanswered.len().min(DELETES_AT_ONCE_MAX));
    let keys: Vec<_> = sent.iter().map(|key| format!("{key:?}")).collect();
    let mut text = format!(
        "the delete of {} may still have happened, and may show only once the pool has \
         recovered; check with stat then",
        keys.join(", ")
    );
    if let Some(first) = unsent.first() {
        text += &format!("\nthe keys from {first:?} on were not tried");
    }
    text
}

#[derive(clap::Args)]
pub(super) struct FlushArgs {
    /// The token of a buffered write [default: everything acknowledged so far]
    token: Option<FlushToken>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

pub(super) async fn flush(args: FlushArgs) -> Result<()> {
    args.connection.connect().await?.flush(args.token).await?;
    args.format.print_json(&json!({ "durable": true }))
}
