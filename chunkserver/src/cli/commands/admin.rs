//! `scrub`, and waiting for a background job of a running server.

use std::time::Duration;

use anyhow::{Result, ensure};
use chunkserver::{Client, Progress, ScrubReport, Status};
use serde_json::json;

use crate::cli::connection::Connection;
use crate::cli::output::{self, Format};
use crate::cli::{progress, units};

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
    conclude(report, args.format, advice)
}

/// Prints the outcome of a scrub or a check, and fails if damage remains.
pub(super) fn conclude(mut report: ScrubReport, format: Format, advice: &str) -> Result<()> {
    name_objects(&mut report.lost_chunks);
    let mut text = format!(
        "checked          {}\ndamaged shards   {}\nrepaired shards  {}\n{}",
        units::size(report.checked_bytes),
        report.damaged_shards,
        report.repaired_shards,
        lost_chunks(&report.lost_chunks),
    );
    if !report.missing_drives.is_empty() {
        text += &format!("\nmissing drives   {:?}", report.missing_drives);
    }
    format.print(&report, text)?;
    let lost = report.lost_chunks.len();
    let damaged = report.damaged_shards.saturating_sub(report.repaired_shards);
    ensure!(
        report.missing_drives.is_empty() || (lost == 0 && damaged == 0),
        "shards still damaged: {damaged}; the drives {:?} are missing, so some chunks may \
         be unreadable; bring them back, or replace them if they are gone for good",
        report.missing_drives
    );
    ensure!(
        !report.has_lost_pages,
        "pages of the index are beyond repair; `chunkserver status` says what to do"
    );
    ensure!(
        lost == 0,
        "chunks beyond repair: {lost}; put them again, or delete them"
    );
    ensure!(
        damaged == 0,
        "shards still damaged: {damaged}, but no chunk is lost; {advice}"
    );
    Ok(())
}

/// Gives the chunks of S3 objects the names of their buckets and keys.
pub(super) fn name_objects(keys: &mut [String]) {
    keys.iter_mut()
        .for_each(|key| *key = chunkserver::s3::describe(key));
}

/// A count, and then the keys, one a line.
pub(super) fn lost_chunks(keys: &[String]) -> String {
    let mut text = format!("lost chunks      {}", keys.len());
    for key in keys {
        text += &format!("\n  {}", output::printable(key));
    }
    text
}

/// Waits for `outcome`, and meanwhile shows how far the job has come.
pub(super) async fn follow<T>(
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
