//! `s3-rewind`: make the versions of an earlier time current again.

use std::time::SystemTime;

use anyhow::{Result, ensure};
use chunkserver::s3::{Rewinder, Rewound};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc3339;

use super::s3_access;
use crate::cli::output::{Format, printable};
use crate::cli::process;
use crate::cli::usage::Usage;

#[derive(clap::Args)]
#[command(
    after_help = "The key is read from AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. AWS_CA_BUNDLE names a \
                  file with the certificates to trust."
)]
pub(super) struct Args {
    /// A bucket with versioning
    bucket: String,
    /// The time to go back to, such as 2030-01-31T02:00:00Z
    #[arg(long, value_name = "TIME", value_parser = parse_time)]
    to: SystemTime,
    /// Take only the keys that start with this
    #[arg(long, default_value = "", hide_default_value = true)]
    prefix: String,
    /// List what would change, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// The S3 address of a node or a gateway
    #[arg(long, value_name = "URL", env = "AWS_ENDPOINT_URL")]
    endpoint_url: String,
    #[command(flatten)]
    format: Format,
}

fn parse_time(text: &str) -> Result<SystemTime, &'static str> {
    let time = OffsetDateTime::parse(text.trim(), &Rfc3339).map_err(
        |_| "give a time with its zone, such as 2030-01-31T02:00:00Z or 2030-01-31T03:00:00+01:00",
    )?;
    Ok(time.into())
}

fn line_of(rewound: &Rewound) -> String {
    let key = &rewound.key;
    printable(&match (&rewound.error, &rewound.version_id) {
        (Some(error), Some(id)) => format!("failed: {key}?versionId={id}: {error}"),
        (Some(error), None) => format!("failed: {key}: {error}"),
        (None, Some(id)) => format!("restore: {key}?versionId={id}"),
        (None, None) => format!("delete: {key}"),
    })
}

pub(super) async fn run(args: Args) -> Result<()> {
    let server = s3_access::from_environment(&args.endpoint_url, "AWS", "the server", None)?;
    let rewinder =
        Rewinder::new(&server, &args.bucket, args.to).map_err(|error| Usage(error.to_string()))?;
    let rewinder = rewinder.prefix(&args.prefix).dry_run(args.dry_run);
    // A rewind must not end because its output cannot be written. Its exit status still tells.
    let print = |rewound: Rewound| drop(args.format.print(&rewound, line_of(&rewound)));
    let totals = process::interruptible(async { Ok(rewinder.run(&print).await?) }).await?;
    let mut text = format!(
        "restored: {}; deleted: {}; unchanged: {}; failed: {}",
        totals.restored, totals.deleted, totals.unchanged, totals.failed
    );
    if args.dry_run {
        text += "; this was a dry run";
    }
    args.format.print(&totals, text)?;
    ensure!(
        totals.failed == 0,
        "not every key could be changed; see above"
    );
    Ok(())
}
