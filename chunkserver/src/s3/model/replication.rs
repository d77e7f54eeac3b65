//! A bucket's replication rules, and the records of what it has yet to send.
//!
//! The batch that adds or changes a version also writes a *work record*, and marks the version with
//! the rules' generation. A scan does the same for the versions that were there before the rules.
//! So a version has been sent if it has the mark and no work record.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::Backend;
use super::bucket::{self, Bucket, Settings};
use super::names::{Kind, ObjectName};
use super::record::{Micros, Record, holding};
use super::version::Version;
use crate::api::Priority;
use crate::s3::error::Result;
use crate::{Batch, Compose, Condition};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Replication {
    pub remote: String,
    /// At the remote.
    pub bucket: String,
    /// No prefix starts with another.
    pub rules: Vec<Rule>,
    /// A new one is drawn whenever all versions have to be looked at again.
    pub generation: u32,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    pub id: String,
    pub prefix: String,
    /// Its backlog grows, and nothing is sent.
    pub is_paused: bool,
    pub sends_markers: bool,
    /// What it was put with. Tools compare it, and nothing else uses it.
    pub priority: Option<i32>,
    pub storage_class: Option<String>,
}

/// What a version holds once it has been queued.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Mark {
    #[serde(rename = "g")]
    pub generation: u32,
    /// The id that it has got at a server which cannot keep ids.
    #[serde(rename = "i", default, skip_serializing_if = "Option::is_none")]
    pub remote_id: Option<String>,
}

/// A version that has yet to be sent.
#[derive(Clone, Serialize, Deserialize)]
pub struct Work {
    pub since: Micros,
    /// The version has just been put, so there is no use in asking whether the remote has it.
    pub is_new: bool,
    /// The remote was in order, and yet the last attempt failed.
    pub has_failed: bool,
}

/// How the replication of a bucket is getting on. Each change of the rules rewrites it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Progress {
    /// `None` once the rules are gone.
    pub remote: Option<String>,
    /// Is drawn anew with each change of the rules or of the remote.
    pub revision: u32,
    /// The process that sends, for as long as it holds this name.
    pub sender: String,
    /// Tells whether the destination is still the one that has had the replicas.
    pub destination: Option<String>,
    /// Some work records may be of rules that are gone.
    pub has_stale_work: bool,
    /// The key after which the scan goes on. `None` once it has ended.
    pub scanned_to: Option<String>,
    /// The scan has passed over a paused rule.
    pub has_skipped: bool,
    /// No work record is older.
    pub oldest: Option<Micros>,
    /// Why nothing can be sent.
    pub outage: Option<String>,
    /// Why the last version has failed, while some have.
    pub failure: Option<String>,
}

/// What `x-amz-replication-status` says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Status {
    Pending,
    Failed,
    Completed,
    Replica,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "PENDING",
            Self::Failed => "FAILED",
            Self::Completed => "COMPLETED",
            Self::Replica => "REPLICA",
        }
    }

    pub fn is_unsent(self) -> bool {
        matches!(self, Self::Pending | Self::Failed)
    }
}

impl Replication {
    pub fn rule_for(&self, key: &str) -> Option<&Rule> {
        self.rules.iter().find(|rule| key.starts_with(&rule.prefix))
    }

    /// A replica is never sent on, so two sites that replicate to each other make no loop.
    pub fn covers(&self, key: &str, version: &Version) -> bool {
        let rule = self.rule_for(key).filter(|_| !version.is_replica());
        rule.is_some_and(|rule| rule.sends_markers || !version.is_marker)
    }

    pub fn has_marked(&self, version: &Version) -> bool {
        (version.mark.as_ref()).is_some_and(|mark| mark.generation == self.generation)
    }

    /// Whether both send the same versions to the same place.
    pub fn is_like(&self, other: &Self) -> bool {
        let coverage = |rule: &Rule| (rule.prefix.clone(), rule.sends_markers);
        let coverages = |of: &Self| BTreeSet::from_iter(of.rules.iter().map(coverage));
        self.remote == other.remote
            && self.bucket == other.bucket
            && coverages(self) == coverages(other)
    }
}

impl Work {
    pub fn of_new(since: Micros) -> Self {
        Self {
            is_new: true,
            ..Self::of_known(since)
        }
    }

    pub fn of_known(since: Micros) -> Self {
        Self {
            since,
            is_new: false,
            has_failed: false,
        }
    }

    /// Adds this record to a batch that stores `version`, if the bucket's rules cover that.
    pub fn queue(
        &self,
        settings: &Settings,
        name: &ObjectName,
        version: &mut Version,
        batch: Batch,
    ) -> Batch {
        let replication = settings.replication.as_ref();
        let Some(replication) = replication.filter(|rules| rules.covers(&name.key, version)) else {
            return batch;
        };
        version.mark.get_or_insert_default().generation = replication.generation;
        let key = name.with_id(Kind::Work, &version.id);
        batch.compose(key, holding(Compose::new(), self))
    }
}

impl Progress {
    pub fn chunk_key(bucket: &str) -> String {
        Kind::Progress.prefix() + bucket
    }

    /// For rules with a new generation, or for none.
    pub fn at_start(replication: Option<&Replication>) -> Self {
        Self {
            remote: replication.map(|replication| replication.remote.clone()),
            revision: replication.map_or(0, |replication| replication.generation),
            has_stale_work: true,
            scanned_to: replication.map(|_| String::new()),
            ..Self::default()
        }
    }

    /// Stores this together with its bucket. A full pool takes that too: a backlog keeps lifecycle
    /// rules from freeing space.
    pub async fn save_with(
        &self,
        backend: &Backend,
        bucket: &Bucket,
        condition: Condition,
        batch: Batch,
    ) -> Result<()> {
        let key = Self::chunk_key(bucket::name_of(bucket));
        let batch = batch.compose(key, holding(Compose::new().condition(condition), self));
        let batch = bucket.save(batch.priority(Priority::Freeing))?;
        backend.batch(batch).await?;
        Ok(())
    }
}

/// `None` for a version that has nothing to do with replication.
pub async fn status(
    backend: &Backend,
    settings: &Settings,
    name: &ObjectName,
    version: &Version,
) -> Result<Option<Status>> {
    let replication = settings.replication.as_ref();
    let Some(replication) = replication.filter(|rules| rules.covers(&name.key, version)) else {
        return Ok(version.is_replica().then_some(Status::Replica));
    };
    if !replication.has_marked(version) {
        return Ok(Some(Status::Pending));
    }
    // Boxed, so that other requests do not carry the state of this read.
    let key = name.with_id(Kind::Work, &version.id);
    Ok(Some(
        match Box::pin(Record::<Work>::read(backend, &key)).await? {
            Some(work) if work.value.has_failed => Status::Failed,
            Some(_) => Status::Pending,
            None => Status::Completed,
        },
    ))
}
