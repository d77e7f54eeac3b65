//! `s3-key`: a new entry for the keys file.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::ValueEnum;
use rand::distr::{Alphanumeric, SampleString};
use serde::Serialize;

use crate::cli::output::Format;
use crate::cli::units::parse_duration;
use crate::cli::usage::Usage;

#[derive(clap::Args)]
pub(super) struct Args {
    /// What the key may do; each role includes those before it
    #[arg(long, ignore_case = true)]
    role: KeyRole,

    /// Allow only buckets that match, such as 'backup-*'; may be repeated [default: all]
    #[arg(long = "bucket", value_name = "PATTERN", value_parser = parse_pattern)]
    buckets: Vec<String>,

    /// How far ahead a key below admin may lock, such as '400 days' [default: the bucket's default
    /// retention and a day, or else 130 days]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    retention_max: Option<Duration>,

    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum KeyRole {
    /// Get and list
    Read,
    /// Add objects and versions, set and extend retentions, and destroy nothing
    Append,
    /// Overwrite and delete, and create and delete buckets
    Write,
    /// Set versioning, lock defaults, legal holds and lifecycle rules
    Admin,
}

#[derive(Serialize)]
struct Entry {
    access_key: String,
    secret_key: String,
    role: KeyRole,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    buckets: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retention_max: Option<String>,
}

fn parse_pattern(text: &str) -> chunkserver::Result<String> {
    chunkserver::s3::check_bucket_pattern(text).map(|()| text.trim().into())
}

/// Whole days stay days, where the library would write months of 30.44 days and a remainder.
fn period_text(period: Duration) -> String {
    const DAY_SECONDS: u64 = 24 * 3600;
    match period.as_secs() {
        seconds if seconds % DAY_SECONDS == 0 => format!("{} days", seconds / DAY_SECONDS),
        _ => humantime::format_duration(period).to_string(),
    }
}

/// If stdout is a file that is open to all users, closes it to them before a secret goes there.
fn make_output_private() -> io::Result<()> {
    let file = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    let metadata = file.metadata()?;
    if !metadata.is_file() || metadata.mode() & 0o007 == 0 {
        return Ok(());
    }
    // A group other than the default one was chosen, most likely for the server.
    let has_default_group = metadata.gid() == rustix::process::getegid().as_raw();
    let kept = if has_default_group { 0o700 } else { 0o740 };
    file.set_permissions(Permissions::from_mode(metadata.mode() & kept))
}

pub(super) fn run(args: Args) -> Result<()> {
    if args.retention_max.is_some() && matches!(args.role, KeyRole::Admin) {
        let message = "--retention-max cannot limit an admin; give the key a lower role";
        return Err(Usage(message.into()).into());
    }
    make_output_private().context("all users may read the output, and that cannot be changed")?;
    let random = |length| Alphanumeric.sample_string(&mut rand::rng(), length);
    let entry = Entry {
        access_key: random(20).to_uppercase(),
        secret_key: random(40),
        role: args.role,
        buckets: args.buckets,
        retention_max: args.retention_max.map(period_text),
    };
    // The first line break lets the entry be appended to a file whose last line has none.
    let text = format!("\n[[key]]\n{}", toml::to_string(&entry)?.trim_end());
    args.format.print(&entry, text)
}
