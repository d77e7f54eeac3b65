//! Finding a pool's drives among those that were named, in any order.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;

use super::running::Running;
use crate::device::{Access, DeviceError, DriveSource};
use crate::format::{DriveRecord, DriveRole, Root};
use crate::queue::QueueContext;
use crate::store::config::PoolConfig;
use crate::store::drives::old_copy::check_last_writes;
use crate::store::drives::probe::{Found, probe, refusal};
use crate::store::drives::quorum::quorum;
use crate::store::drives::root_zones::{Label, Remains};
use crate::store::drives::{Drive, Drives};
use crate::store::events::Events;
use crate::store::ids::SegmentId;
use crate::store::options::StoreOptions;
use crate::store::shared::Shared;
use crate::store::task_set::TaskSet;
use crate::{DriveId, Error, ErrorKind, PoolId, Result};

/// What became of each name.
pub struct Survey {
    pub found: Vec<Found>,
    /// The names that are of no use, each with its reason.
    unusable: Vec<String>,
}

impl Survey {
    pub async fn take(
        source: &dyn DriveSource,
        access: Access,
        io_timeout: Duration,
    ) -> Result<Self> {
        let mut names = source.names();
        names.sort();
        names.dedup();
        let mut survey = Self {
            found: Vec::new(),
            unusable: Vec::new(),
        };
        for outcome in join_all(
            names
                .into_iter()
                .map(|name| probe(source, name, access, io_timeout)),
        )
        .await
        {
            match outcome {
                Ok(found) => survey.found.push(found),
                Err((
                    name,
                    error @ (DeviceError::InUse(_)
                    | DeviceError::NewerFormat(_)
                    | DeviceError::HostShortage(_)),
                )) => {
                    return Err(refusal(&name, error));
                }
                Err((name, error)) => survey.unusable.push(format!("{name}: {error}")),
            }
        }
        let unlabelled = survey.found.iter().filter(|found| found.root().is_none());
        survey.unusable.extend(
            unlabelled.map(|found| format!("{}: it has no root that can be read", found.name)),
        );
        survey
            .unusable
            .iter()
            .for_each(|reason| tracing::warn!(?reason, "a drive is left out"));
        survey.find_recent_copies(io_timeout).await;
        Ok(survey)
    }

    /// A drive that lacks the newest root may only have missed it, or may be a copy from before it.
    async fn find_recent_copies(&mut self, io_timeout: Duration) {
        let Ok(root) = self.newest_root() else { return };
        let checks = self.found.iter_mut().filter_map(|found| {
            let own = found.root().filter(|own| own.number < root.number)?;
            let mut records = root.drives.iter();
            let note = root.note(records.find(|record| record.uid == own.drive_uid)?.id);
            Some(async move { check_last_writes(found, &note.last_writes, io_timeout).await })
        });
        join_all(checks).await;
    }

    fn members(&self) -> impl Iterator<Item = (&Found, &Root, u128)> {
        self.found
            .iter()
            .filter_map(|found| Some((found, found.root()?, found.root()?.pool()?)))
    }

    fn reasons(&self) -> String {
        self.unusable
            .iter()
            .take(32)
            .map(|reason| format!("; {reason}"))
            .collect()
    }

    /// The newest root of the one pool that the drives belong to.
    pub fn newest_root(&self) -> Result<Root> {
        let mut counts: BTreeMap<u128, usize> = BTreeMap::new();
        self.members()
            .for_each(|(.., pool)| *counts.entry(pool).or_default() += 1);
        let Some((&pool, _)) = counts.iter().max_by_key(|&(_, count)| count) else {
            let message = format!(
                "none of the drives holds a pool (format makes one){}",
                self.reasons()
            );
            return Err(Error::new(ErrorKind::Unavailable, message));
        };
        if let Some((found, _, other)) = self.members().find(|&(.., other)| other != pool) {
            let name = &found.name;
            let other = PoolId(other);
            let pool = PoolId(pool);
            let message = format!(
                "{name} belongs to pool {other}, not {pool}; remove it from the list. If that \
                 pool does not need it, format --spare --force wipes it"
            );
            return Err(Error::new(ErrorKind::DriveRefused, message));
        }
        let newest = self
            .members()
            .map(|(_, root, _)| root)
            .max_by_key(|root| root.number);
        Ok(newest.expect("the pool has a member").clone())
    }

    pub fn claimed_epoch(&self) -> u32 {
        let claims = self.members().map(|(found, ..)| found.label.claimed_epoch);
        claims.max().unwrap_or(0)
    }

    /// The labels of a drive that is in use, and of any copies of it.
    fn labels_of(&self, record: &DriveRecord) -> impl Iterator<Item = &Label> {
        let labels = self.found.iter().map(|found| &found.label);
        labels.filter(move |label| {
            record.role() != DriveRole::Failed
                && label
                    .newest
                    .as_ref()
                    .is_some_and(|root| root.drive_uid == record.uid)
        })
    }

    fn is_present(&self, record: &DriveRecord) -> bool {
        self.labels_of(record).next().is_some()
    }

    /// Whether a drive is sure to show the newest root that it was given.
    fn votes(&self, root: &Root, record: &DriveRecord) -> bool {
        let held_root = root.note(record.id).held_root;
        self.labels_of(record)
            .any(|label| !label.is_partial && !label.is_stale(held_root))
    }

    /// The drives of the table that have failed or are not here.
    pub fn missing<'a>(&self, root: &'a Root) -> Vec<&'a DriveRecord> {
        let voters = root.drives.iter().filter(|record| record.is_voter());
        voters.filter(|record| !self.is_present(record)).collect()
    }

    /// Refuses if the drives that do not vote could hold a newer root.
    pub fn check_quorum(&self, root: &Root) -> Result<()> {
        let rotten = self.with_rotten_root(root);
        self.check_enough(root, |record| {
            self.votes(root, record) && !rotten.contains(&record.id)
        })
    }

    /// The drives on which a root after their newest may have rotted. Rot does not strike more than
    /// m drives in the same place: those are left-overs, or a root that a power loss has torn.
    fn with_rotten_root(&self, root: &Root) -> Vec<DriveId> {
        let showing = |least: Remains| -> Vec<DriveId> {
            let records = root.drives.iter().filter(|record| {
                let mut labels = self.labels_of(record);
                self.votes(root, record) && labels.all(|label| label.remains >= Some(least))
            });
            records.map(|record| record.id).collect()
        };
        let sets = [Remains::Unrecognisable, Remains::DamagedRoot].map(showing);
        let is_credible = |drives: &Vec<DriveId>| drives.len() <= root.parity_shards as usize;
        sets.into_iter().find(is_credible).unwrap_or_default()
    }

    /// Refuses without a quorum of drives that are here, whatever their roots are worth.
    pub fn check_present(&self, root: &Root) -> Result<()> {
        self.check_enough(root, |record| self.is_present(record))
    }

    fn check_enough(&self, root: &Root, counts: impl Fn(&DriveRecord) -> bool) -> Result<()> {
        let voters = root.drives.iter().filter(|record| record.is_voter());
        let missing: Vec<_> = voters.clone().filter(|record| !counts(record)).collect();
        let voters = voters.count();
        let needed = quorum(voters, root.parity_shards as usize);
        if voters - missing.len() >= needed {
            return Ok(());
        }
        let name = |&record: &&DriveRecord| {
            let name = Drive::new(record.clone(), root.note(record.id)).describe();
            if self.is_present(record) {
                format!("{name}, which is here without its newest root")
            } else {
                name
            }
        };
        let names: Vec<String> = missing.iter().take(32).map(name).collect();
        let message = format!(
            "{} of the pool's {voters} drives are absent, and it needs {needed} to open: {}{}. \
             Nothing was changed; bring them back, or see recover --accept-loss",
            missing.len(),
            names.join(", "),
            self.reasons(),
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// Makes a store with the root's drives, which only reads so far.
    pub fn into_store(
        mut self,
        root: &Root,
        source: Box<dyn DriveSource>,
        options: StoreOptions,
    ) -> Result<Running> {
        let config = Arc::new(PoolConfig::new(root, options.settings)?);
        let events = Events::default();
        let tasks = TaskSet::new();
        let settings = &config.settings;
        let queues = QueueContext::new(
            settings.commit_interval,
            settings.background_share,
            settings.standby_after,
        );
        // Of two copies of one drive, the one that was in use last is taken.
        self.found
            .sort_by_key(|found| std::cmp::Reverse(found.root().map(|root| root.number)));
        let mut failed = Vec::new();
        let mut returned = Vec::new();
        let drives = root.drives.iter().map(|record| {
            let drive = Drive::new(record.clone(), root.note(record.id));
            let is_this = |found: &Found| {
                found
                    .root()
                    .is_some_and(|root| root.drive_uid == record.uid)
            };
            let Some(index) = self.found.iter().position(is_this) else {
                return drive;
            };
            let (queue, label) = self.found.remove(index).start(&tasks, &queues);
            if drive.is_failed() {
                failed.push((record.id, queue));
                return drive;
            }
            if (label.newest.as_ref()).is_some_and(|own| own.number < root.number) {
                returned.push(record.id);
            }
            drive.present(queue, label)
        });
        let mut drives = Drives::new(config.clone(), events.clone(), drives.collect(), root);
        // The checkpoint may need them. They are let go soon after the start if nothing does.
        for (id, queue) in failed {
            drives.attach_last_resort(id, queue);
        }
        returned.into_iter().for_each(|id| drives.want_review(id));
        for found in &self.found {
            let Some(own) = found.root() else { continue };
            let path = &found.name;
            if own.pool().is_none() {
                tracing::info!(?path, "a spare is left alone");
            } else if root.drives.iter().any(|record| record.uid == own.drive_uid) {
                tracing::warn!(?path, "a second copy of a drive is left alone");
            } else {
                tracing::warn!(?path, "a drive that has left the pool is left alone");
                drives.departures.note_earlier(own, path);
            }
        }
        let shared = Shared::new(drives, options.allocator, events, tasks, queues, source);
        shared.step(|engine| engine.resume_conversion(SegmentId(root.converts_before)));
        shared.tasks.spawn(time_out_silent_drives(shared.clone()));
        Ok(Running::new(shared))
    }
}

/// Keeps a drive that hangs from holding up recovery. Once the store writes, its drive watch does.
async fn time_out_silent_drives(shared: Arc<Shared>) {
    let io_timeout = shared.config.settings.io_timeout;
    while !shared.look(|engine| engine.checkpoints().has_started()) {
        for queue in shared.look(|engine| engine.drives().queues()) {
            if queue.silence().is_some_and(|silence| silence >= io_timeout) {
                queue.time_out();
            }
        }
        tokio::time::sleep(io_timeout / 4).await;
    }
}
