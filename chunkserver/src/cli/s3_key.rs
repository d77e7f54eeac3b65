//! `s3-key`: a new entry for the keys file.

use anyhow::Result;
use clap::ValueEnum;
use glob::Pattern;
use rand::distr::{Alphanumeric, SampleString};
use serde::Serialize;

use crate::cli_common::output::Format;

#[derive(clap::Args)]
pub(super) struct Args {
    /// What the key may do; each role includes those before it
    #[arg(long, ignore_case = true)]
    role: Role,

    /// Allow only buckets that match, such as 'backup-*'; may be repeated [default: all]
    #[arg(long = "bucket", value_name = "PATTERN")]
    buckets: Vec<Pattern>,

    #[command(flatten)]
    format: Format,
}

#[derive(Clone, Copy, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
enum Role {
    /// Get and list
    Read,
    /// Add objects and versions, and destroy none
    Append,
    /// Overwrite and delete, and create and delete buckets
    Write,
    /// Set versioning, locks and lifecycle rules
    Admin,
}

#[derive(Serialize)]
struct Entry<'a> {
    access_key: String,
    secret_key: String,
    role: Role,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    buckets: Vec<&'a str>,
}

pub(super) fn run(args: Args) -> Result<()> {
    let random = |length| Alphanumeric.sample_string(&mut rand::rng(), length);
    let entry = Entry {
        access_key: random(20).to_uppercase(),
        secret_key: random(40),
        role: args.role,
        buckets: args.buckets.iter().map(Pattern::as_str).collect(),
    };
    // The first line break lets the entry be appended to a file whose last line has none.
    let text = format!("\n[[key]]\n{}", toml::to_string(&entry)?.trim_end());
    args.format.print(&entry, text)
}
