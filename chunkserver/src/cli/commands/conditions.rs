//! What the commands that change a chunk share: their conditions, and the error that leaves doubt.

use anyhow::anyhow;
use chunkserver::{Condition, Error, ErrorKind, Version};

#[derive(clap::Args)]
pub(super) struct Conditions {
    /// Only if KEY does not exist
    #[arg(long, conflicts_with = "if_version")]
    if_absent: bool,
    /// Only if KEY is at this version
    #[arg(long, value_name = "V")]
    if_version: Option<Version>,
}

impl Conditions {
    pub fn get(&self) -> Condition {
        match self.if_version {
            Some(version) => Condition::IfVersion(version),
            None if self.if_absent => Condition::IfAbsent,
            None => Condition::Always,
        }
    }
}

/// Adds to an error that leaves the outcome of a change open how to find it out.
pub(super) fn explain_doubt(error: Error, what: &str, key: &str) -> anyhow::Error {
    match error.kind() {
        ErrorKind::Unavailable => anyhow!(
            "{error}\nthe {what} may still have happened, and may show only once the pool has \
             recovered; check with stat {key:?} then"
        ),
        _ => error.into(),
    }
}
