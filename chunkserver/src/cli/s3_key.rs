//! `s3-key`: a new entry for the keys file.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};

use anyhow::{Context, Result};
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
    make_output_private().context("all users may read the output, and that cannot be changed")?;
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
