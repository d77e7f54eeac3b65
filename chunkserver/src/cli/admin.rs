//! `scrub` and `drive`: start background jobs on a running server, and wait for them.

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use chunkserver::{Client, DriveId, Progress, ScrubReport, Status};
use serde_json::json;

use crate::cli_common::connection::Connection;
use crate::cli_common::output::{self, Format};
use crate::cli_common::{progress, units};

#[derive(clap::Args)]
pub(super) struct ScrubArgs {
    /// Wait for the pass and report; exit 1 if damage remains
    #[arg(long)]
    wait: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

pub(super) async fn scrub(args: ScrubArgs) -> Result<()> {
    let client = args.connection.connect().await?;
    if !args.wait {
        client.start_scrub().await?;
        let text = "scrub started; `chunkserver status` shows its progress";
        return args.format.print(&json!({ "started": true }), text);
    }
    let report = follow(&client, "scrub", |status| status.scrub, client.scrub()).await?;
    let advice = "`chunkserver status` shows which drives to replace";
    conclude(&report, args.format, advice)
}

/// Prints the outcome of a scrub or a check, and fails if damage remains.
pub(super) fn conclude(report: &ScrubReport, format: Format, advice: &str) -> Result<()> {
    let text = format!(
        "checked          {}\ndamaged shards   {}\nrepaired shards  {}\n{}",
        units::size(report.checked_bytes),
        report.damaged_shards,
        report.repaired_shards,
        lost_chunks(&report.lost_chunks),
    );
    let printed = format.print(report, text);
    let lost = report.lost_chunks.len();
    ensure!(
        lost == 0,
        "chunks beyond repair: {lost}; put them again, or delete them"
    );
    let damaged = report.damaged_shards.saturating_sub(report.repaired_shards);
    ensure!(
        damaged == 0,
        "shards still damaged: {damaged}, but no chunk is lost; {advice}"
    );
    printed
}

/// A count, and then the keys, one a line.
pub(super) fn lost_chunks(keys: &[String]) -> String {
    let mut text = format!("lost chunks      {}", keys.len());
    text.extend(
        keys.iter()
            .map(|key| format!("\n  {}", output::printable(key))),
    );
    text
}

#[derive(clap::Args)]
pub(super) struct DriveArgs {
    #[command(subcommand)]
    change: Change,
    /// Wait until all data has moved
    #[arg(long, global = true)]
    wait: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Change {
    /// Add a spare to the pool
    Add {
        /// A drive labelled by `format --spare`, as the server sees it
        path: PathBuf,
    },
    /// Move a drive's data to a spare, and take the old drive out of the pool
    Replace {
        /// The old drive's number in `status`
        id: DriveId,
        /// A drive labelled by `format --spare`, as the server sees it
        path: PathBuf,
    },
    /// Move a drive's data to the other drives, and take it out of the pool
    Drain {
        /// The drive's number in `status`
        id: DriveId,
    },
    /// Stop using a drive at once, and rebuild its data from parity
    Fail {
        /// The drive's number in `status`
        id: DriveId,
    },
}

pub(super) async fn drive(args: DriveArgs) -> Result<()> {
    let client = args.connection.connect().await?;
    let (id, done) = args.change.apply(&client).await?;
    if args.wait {
        let rebuilt = client.wait_for_rebuild();
        follow(&client, "rebuild", |status| status.rebuild, rebuilt)
            .await
            .with_context(|| format!("{done}, but the wait for the rebuild failed"))?;
    }
    let outlook = if args.wait {
        "nothing is left to move"
    } else {
        "`chunkserver status` shows data that is still to move"
    };
    let report = json!({ "id": id, "finished": args.wait });
    args.format
        .print(&report, format_args!("{done}; {outlook}"))
}

impl Change {
    /// Returns the drive that is new, or else the one that changed, and what was done.
    async fn apply(&self, client: &Client) -> Result<(DriveId, String)> {
        let remind = |path| {
            output::note(format_args!(
                "note: the server's `drives` setting must cover {path} at its next start"
            ));
        };
        Ok(match *self {
            Self::Add { ref path } => {
                let path = for_server(path)?;
                let new = client.add_drive(&path).await?;
                remind(path);
                (new, format!("added drive {new}"))
            }
            Self::Replace { id, ref path } => {
                let path = for_server(path)?;
                let new = client.replace_drive(id, &path).await?;
                remind(path);
                (new, format!("drive {new} takes the place of drive {id}"))
            }
            Self::Drain { id } => {
                client.drain_drive(id).await?;
                (id, format!("drive {id} is leaving the pool"))
            }
            Self::Fail { id } => {
                client.fail_drive(id).await?;
                (id, format!("drive {id} is marked failed"))
            }
        })
    }
}

/// The server has a working directory of its own.
fn for_server(path: &Path) -> Result<String> {
    let path = std::path::absolute(path)?;
    let text = path.to_str().map(String::from);
    text.with_context(|| {
        format!(
            "{} is not UTF-8; link it under another name",
            path.display()
        )
    })
}

/// Waits for `outcome`, and meanwhile shows how far the job has come.
async fn follow<T>(
    client: &Client,
    label: &str,
    job: fn(&Status) -> Option<Progress>,
    outcome: impl Future<Output = chunkserver::Result<T>>,
) -> Result<T> {
    let bar = progress::bytes(label, Some(0));
    let show = async {
        loop {
            if let Some(job) = client.status().await.ok().as_ref().and_then(job) {
                bar.set_length(job.total_bytes);
                bar.set_position(job.done_bytes);
            }
            tokio::time::sleep(Duration::from_millis(500)).await;
        }
    };
    tokio::select! {
        result = outcome => Ok(result?),
        never = show, if !bar.is_hidden() => never,
    }
}
