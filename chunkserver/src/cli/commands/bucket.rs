//! `bucket`: show what S3's buckets hold, and set their quotas.

use std::time::Duration;

use anyhow::{Result, ensure};
use chunkserver::{BucketUsage, Client, Quota, S3Usage};
use serde_json::json;
use tokio::time::{Instant, sleep};

use crate::cli::connection::Connection;
use crate::cli::output::{self, Format};
use crate::cli::units::{parse_size, size};

/// A small cluster has counted its buckets this soon after its upgrade.
const COUNTING_TIME: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

#[derive(clap::Subcommand)]
enum Command {
    /// List the buckets, with their usage and their quotas
    Ls,
    /// Set or remove a quota; without arguments, list the quotas
    Quota {
        /// A bucket's name, or a quoted pattern such as 'team-*'; all buckets that match share the quota
        #[arg(requires = "size")]
        pattern: Option<String>,
        /// The limit, such as 10TB, or `none` to remove it
        #[arg(value_parser = parse_limit)]
        size: Option<Limit>,
    },
}

#[derive(Clone, Copy)]
struct Limit(Option<u64>);

fn parse_limit(text: &str) -> Result<Limit, String> {
    match text {
        "none" => Ok(Limit(None)),
        _ => parse_size(text).map(Some).map(Limit),
    }
}

pub(super) async fn run(args: Args) -> Result<()> {
    let client = args.connection.connect().await?;
    let format = args.format;
    let usage = counted_usage(&client).await?;
    if let Command::Quota {
        pattern: Some(pattern),
        size: Some(Limit(bytes)),
    } = args.command
    {
        return set_quota(&client, format, pattern.trim(), bytes).await;
    }
    match args.command {
        Command::Ls => format.print(&usage.buckets, bucket_table(&usage.buckets))?,
        Command::Quota { .. } => format.print(&usage.quotas, quota_table(&usage.quotas))?,
    }
    ensure!(
        usage.is_exact,
        "these figures are not exact, because the cluster is still counting what it holds; it has \
         finished when `chunkserver cluster status` gives no advice on the log"
    );
    Ok(())
}

async fn counted_usage(client: &Client) -> Result<S3Usage> {
    let deadline = Instant::now() + COUNTING_TIME;
    loop {
        let usage = client.s3_usage().await?;
        if usage.is_exact || Instant::now() > deadline {
            return Ok(usage);
        }
        sleep(COUNTING_TIME / 20).await;
    }
}

fn bucket_table(buckets: &[BucketUsage]) -> String {
    let titles = [
        "BUCKET",
        ">OBJECTS",
        ">VERSIONS",
        ">UPLOADS",
        ">SIZE",
        ">LOCKED",
        "QUOTA",
    ];
    let row = |bucket: &BucketUsage| {
        let quota = || {
            let used = size(bucket.quota_used_bytes?);
            let limit = size(bucket.quota_bytes?);
            Some(format!(
                "{used} of {limit} ({})",
                bucket.quota_pattern.as_ref()?
            ))
        };
        vec![
            bucket.name.clone(),
            bucket.objects.to_string(),
            bucket.versions.to_string(),
            bucket.uploads.to_string(),
            size(bucket.bytes),
            size(bucket.locked_bytes),
            quota().unwrap_or("none".into()),
        ]
    };
    output::table(&titles, buckets.iter().map(row))
}

fn quota_table(quotas: &[Quota]) -> String {
    let row = |quota: &Quota| {
        vec![
            quota.pattern.clone(),
            quota.buckets.to_string(),
            size(quota.used_bytes),
            size(quota.quota_bytes),
        ]
    };
    output::table(
        &["PATTERN", ">BUCKETS", ">USED", ">QUOTA"],
        quotas.iter().map(row),
    )
}

async fn set_quota(
    client: &Client,
    format: Format,
    pattern: &str,
    bytes: Option<u64>,
) -> Result<()> {
    let old = client.set_quota(pattern, bytes).await?;
    let usage = client.s3_usage().await?;
    let quota = usage.quotas.iter().find(|quota| quota.pattern == pattern);
    let mut text = match (bytes, old) {
        (Some(bytes), _) => format!("the quota of {pattern} is now {}", size(bytes)),
        (None, Some(old)) => format!("the quota of {pattern} was {}, and is removed", size(old)),
        (None, None) => {
            format!("{pattern} has no quota; `chunkserver bucket quota` lists the patterns that do")
        }
    };
    match quota {
        Some(_) if !usage.is_exact => text += "; the cluster is counting its buckets again",
        Some(quota) if quota.buckets == 0 => {
            text += "; no bucket matches it yet";
            // A gateway has no drives.
            if usage.buckets.is_empty() && !client.status().await?.drives.is_empty() {
                text +=
                    "\nthis server has no buckets at all; in a cluster, give a gateway as --server";
            }
        }
        Some(quota) => {
            text += &format!(
                "; buckets that match: {}, using {}",
                quota.buckets,
                size(quota.used_bytes)
            );
            if quota.room_bytes() == 0 {
                text += ", so they take no more puts";
            }
        }
        None => {}
    }
    let result = json!({
        "pattern": pattern,
        "quota_bytes": bytes,
        "old_quota_bytes": old,
        "used_bytes": quota.map(|quota| quota.used_bytes),
        "buckets": quota.map(|quota| quota.buckets),
    });
    format.print(&result, text)
}
