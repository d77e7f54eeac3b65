//! What `key create` and `s3-key` share: the flags that describe a key, and care for its secret.

use std::fs::{File, Permissions};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use chunkserver::s3::{KeyRole, KeyTerms};
use clap::ValueEnum;

use crate::cli::units::parse_duration;
use crate::cli::usage::Usage;

const DAY_SECONDS: u64 = 24 * 3600;

#[derive(clap::Args)]
pub(super) struct KeyFlags {
    /// What the key may do; each role includes those before it
    #[arg(long, ignore_case = true)]
    role: RoleName,

    /// Allow only buckets that match, such as 'backup-*'; may be repeated [default: all]
    #[arg(long = "bucket", value_name = "PATTERN", value_parser = parse_pattern)]
    buckets: Vec<String>,

    /// How long the key works, such as '90 days' [default: until it is revoked]
    #[arg(long, value_name = "DURATION", value_parser = parse_lifetime)]
    pub expires: Option<Duration>,

    /// How far ahead a key below admin may lock, such as '400 days' [default: the bucket's default
    /// retention and a day, or else 130 days]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    retention_max: Option<Duration>,

    /// Mark a key below admin as one that may import versions
    #[arg(long)]
    import: bool,
}

#[derive(Clone, Copy, ValueEnum)]
enum RoleName {
    /// Get and list
    Read,
    /// Add objects and versions, set and extend retentions, and destroy nothing
    Append,
    /// Overwrite and delete, and create and delete buckets
    Write,
    /// Set versioning, lock defaults, legal holds and lifecycle rules
    Admin,
}

pub(super) fn parse_name(text: &str) -> chunkserver::Result<String> {
    let name = text.trim();
    chunkserver::s3::check_key_name(name).map(|()| name.into())
}

fn parse_pattern(text: &str) -> chunkserver::Result<String> {
    chunkserver::s3::check_bucket_pattern(text).map(|()| text.trim().into())
}

fn parse_lifetime(text: &str) -> Result<Duration, String> {
    let lifetime = parse_duration(text)?;
    let checked = chunkserver::s3::check_key_lifetime(lifetime);
    checked
        .map(|()| lifetime)
        .map_err(|error| error.to_string())
}

impl KeyFlags {
    pub(super) fn terms(&self, name: &str) -> Result<KeyTerms> {
        let role = match self.role {
            RoleName::Read => KeyRole::Read,
            RoleName::Append => KeyRole::Append,
            RoleName::Write => KeyRole::Write,
            RoleName::Admin => KeyRole::Admin,
        };
        ensure!(
            self.retention_max.is_none() || role != KeyRole::Admin,
            Usage("--retention-max cannot limit an admin; give the key a lower role".into())
        );
        let mut terms = KeyTerms::new(name, role);
        terms.buckets = Some(self.buckets.clone()).filter(|patterns| !patterns.is_empty());
        terms.retention_max = self.retention_max;
        terms.may_import = self.import;
        Ok(terms)
    }
}

/// Whole days stay days, where the library would write months of 30.44 days and a remainder.
pub(super) fn period_text(period: Duration) -> String {
    match period.as_secs() {
        seconds if seconds % DAY_SECONDS == 0 => format!("{} days", seconds / DAY_SECONDS),
        _ => humantime::format_duration(period).to_string(),
    }
}

/// If stdout is a file that is open to all users, closes it to them before a secret goes there.
pub(super) fn make_output_private() -> Result<()> {
    restrict_output().context("all users may read the output, and that cannot be changed")
}

fn restrict_output() -> io::Result<()> {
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
