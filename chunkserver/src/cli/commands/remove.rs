//! `rm`: delete some keys, or all that have a prefix.

use anyhow::{Context, Result, ensure};
use chunkserver::{Chunks, DeleteOptions, ErrorKind, Version};
use futures::{StreamExt, stream};
use serde_json::json;

use crate::cli::builder::Builder;
use crate::cli::connection::Connection;
use crate::cli::output::{self, Format};
use crate::cli::progress;
use crate::cli::usage::Usage;

/// Deletes that are in flight together share a cache flush.
const DELETES_AT_ONCE_MAX: usize = 32;

#[derive(clap::Args)]
pub(super) struct Args {
    /// The chunks to delete; write -- before one that starts with a dash
    #[arg(required_unless_present_any = ["prefix", "all"], value_name = "KEY")]
    keys: Vec<String>,
    /// Delete every chunk whose key starts with this
    #[arg(long, conflicts_with_all = ["keys", "if_version"])]
    prefix: Option<String>,
    /// Allow an empty or absent --prefix, which deletes every chunk
    #[arg(long, conflicts_with_all = ["keys", "if_version"])]
    all: bool,
    /// Delete only if the chunk is at this version
    #[arg(long, value_name = "V")]
    if_version: Option<Version>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

pub(super) async fn run(args: Args) -> Result<()> {
    if args.keys.is_empty() {
        remove_prefix(args).await
    } else {
        remove_keys(args).await
    }
}

async fn remove_prefix(args: Args) -> Result<()> {
    let prefix = args.prefix.as_deref().unwrap_or_default();
    let warning = "an empty prefix deletes every chunk; add --all to do that";
    ensure!(args.all || !prefix.is_empty(), Usage(warning.into()));
    let client = args.connection.connect().await?;
    let bar = progress::count("deleting", 0);
    let mut deleted = 0;
    let mut after = None;
    loop {
        let step = client.delete_some(prefix, after.as_deref()).await;
        let step = step.with_context(|| {
            format!("stopped after {deleted} chunks or more; run it again to go on")
        })?;
        deleted += step.deleted;
        after = step.next;
        bar.set_length(deleted + step.remaining);
        bar.set_position(deleted);
        if after.is_none() {
            break;
        }
    }
    drop(bar);
    let result = json!({ "deleted_chunks": deleted });
    let text = format!("deleted chunks  {deleted}");
    args.format.print(&result, text)
}

/// Goes on past a key that is refused, and stops at an error that would meet every key.
async fn remove_keys(args: Args) -> Result<()> {
    let client = &args.connection.connect().await?;
    let options = &DeleteOptions::new().with(args.if_version, DeleteOptions::if_version);
    let mut results = stream::iter(&args.keys)
        .map(|key| async move { (key, client.delete(key, options.clone()).await) })
        .buffered(DELETES_AT_ONCE_MAX);
    let mut deleted = Vec::new();
    let mut refused = Vec::new();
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
    let result = json!({ "deleted": deleted, "refused": refused });
    args.format.print_json(&result)?;
    ensure!(refused.is_empty(), super::Reported);
    Ok(())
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
