//! `stat`, `ls` and `flush`: the calls that neither move nor change chunk bytes.

use anyhow::Result;
use chunkserver::{ChunkInfo, FlushToken, ListOptions, s3};
use serde_json::json;

use super::record::Record;
use crate::cli::connection::Connection;
use crate::cli::output::{self, Format};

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
    /// List what keys share up to this text, such as /, in place of the keys themselves
    #[arg(long, short, value_name = "TEXT")]
    delimiter: Option<String>,
    /// List only chunks and S3 objects that are known to be beyond repair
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
    // The server does not know S3 objects by the names that are printed.
    let is_for_s3 = args.lost && prefix.starts_with("s3:");
    let mut options = ListOptions::new()
        .prefix(if is_for_s3 { "" } else { prefix })
        .lost_only(args.lost)
        .delimiter(args.delimiter.clone().unwrap_or_default());
    let mut first = true;
    loop {
        let page = client.list(options.clone()).await?;
        let mut text = String::new();
        let chunks = page.chunks.iter().map(|chunk| (&chunk.key, Some(chunk)));
        let mut entries: Vec<_> = chunks
            .chain(page.prefixes.iter().map(|prefix| (prefix, None)))
            .collect();
        entries.sort_by_key(|&(key, _)| key);
        for (key, chunk) in entries {
            let name = s3::describe(key);
            if name.starts_with(prefix) {
                text += &args.entry(&name, chunk, std::mem::take(&mut first))?;
            }
        }
        output::bytes(text.as_bytes())?;
        output::check_reader()?;
        match page.next() {
            Some(last) => options = options.start_after(last),
            _ if args.format.json => return output::line(if first { "[]" } else { "\n]" }),
            _ => return Ok(()),
        }
    }
}

impl ListArgs {
    /// A chunk's line, or a common prefix's if there is no chunk.
    fn entry(&self, key: &str, chunk: Option<&ChunkInfo>, first: bool) -> Result<String> {
        let before = if first { '[' } else { ',' };
        let record = chunk.map(|chunk| Record {
            key,
            ..chunk.into()
        });
        let shown = output::printable(key);
        Ok(match record {
            Some(record) if self.format.json => {
                format!("{before}\n{}", serde_json::to_string(&record)?)
            }
            None if self.format.json => format!("{before}\n{}", json!({ "prefix": key })),
            Some(Record {
                length,
                version,
                modified,
                ..
            }) if self.long => format!("{length:>11}  {modified}  {version}  {shown}\n"),
            None if self.long => format!("{:>11}  {:27}  {:13}  {shown}\n", "prefix", "-", "-"),
            _ => format!("{shown}\n"),
        })
    }
}

#[derive(clap::Args)]
pub(super) struct FlushArgs {
    /// The token of a buffered write [default: all writes, which fails after a crash of the server]
    token: Option<FlushToken>,
    /// Only the writes since the server started
    #[arg(long, conflicts_with = "token")]
    current_run: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

pub(super) async fn flush(args: FlushArgs) -> Result<()> {
    let client = args.connection.connect().await?;
    if args.current_run {
        client.flush_current_run().await?;
    } else {
        client.flush(args.token).await?;
    }
    args.format.print_json(&json!({ "durable": true }))
}
