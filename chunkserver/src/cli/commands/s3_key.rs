//! `s3-key`: a new entry for the keys file.

use std::ops::Not;
use std::time::SystemTime;

use anyhow::Result;
use chunkserver::s3::KeyRole;
use rand::distr::{Alphanumeric, SampleString};
use serde::Serialize;

use super::s3_key_flags::{KeyFlags, make_output_private, parse_name, period_text};
use crate::cli::output::Format;

#[derive(clap::Args)]
pub(super) struct Args {
    /// What policies and the audit log call the key [default: its access key]
    #[arg(long, value_parser = parse_name)]
    name: Option<String>,
    #[command(flatten)]
    flags: KeyFlags,
    #[command(flatten)]
    format: Format,
}

#[derive(Serialize)]
struct Entry {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    access_key: String,
    secret_key: String,
    role: KeyRole,
    #[serde(skip_serializing_if = "Option::is_none")]
    buckets: Option<Vec<String>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    expires: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    retention_max: Option<String>,
    #[serde(skip_serializing_if = "Not::not")]
    import: bool,
}

pub(super) fn run(args: Args) -> Result<()> {
    let random = |length| Alphanumeric.sample_string(&mut rand::rng(), length);
    let access_key = random(20).to_uppercase();
    let terms = args.flags.terms(&access_key)?;
    make_output_private()?;
    let date = |lifetime| humantime::format_rfc3339_seconds(SystemTime::now() + lifetime);
    let entry = Entry {
        name: args.name,
        access_key,
        secret_key: random(40),
        role: terms.role,
        buckets: terms.buckets,
        expires: args.flags.expires.map(|time| date(time).to_string()),
        retention_max: terms.retention_max.map(period_text),
        import: terms.may_import,
    };
    // The first line break lets the entry be appended to a file whose last line has none.
    let text = format!("\n[[key]]\n{}", toml::to_string(&entry)?.trim_end());
    args.format.print(&entry, text)
}
