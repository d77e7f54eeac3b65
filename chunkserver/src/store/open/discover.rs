//! Finding a pool's drives among those that were named, in any order.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;

use super::Running;
use crate::device::{Access, DeviceError, DriveSource, ZonedDevice};
use crate::format::{Role, Root};
use crate::queue::{Geometry, Queue};
use crate::store::StoreOptions;
use crate::store::roots::{Label, read_label};
use crate::store::shape::{Shape, quorum};
use crate::store::shared::Shared;
use crate::store::state::Drive;
use crate::{Error, ErrorKind, PoolId, Result};

/// A drive that has been opened and looked at.
pub(in crate::store) struct Found {
    pub name: String,
    pub device: Arc<dyn ZonedDevice>,
    pub geometry: Geometry,
    pub label: Label,
}

impl Found {
    fn root(&self) -> Option<&Root> {
        self.label.newest.as_ref()
    }

    /// Gives the drive a queue.
    pub(in crate::store) fn attach(self, shared: &Shared, drive: &mut Drive) {
        let (queue, task) =
            Queue::new(self.name, self.device, self.geometry, shared.queues.clone());
        shared.tasks.spawn(task);
        drive.attach(queue, self.label.zones);
    }
}

/// Opens a drive and reads its roots. What it holds only in its cache is flushed first.
pub(in crate::store) async fn probe(
    source: &dyn DriveSource,
    name: String,
    access: Access,
    io_timeout: Duration,
) -> Result<Found, (String, DeviceError)> {
    let look = async {
        let device = source.open(&name, access).await?;
        if access == Access::ReadWrite && device.flush().await.is_err() {
            device.flush().await?;
        }
        let geometry = Geometry::new(&device.report_zones().await?);
        let label = read_label(&*device, &geometry).await?;
        Ok((device, geometry, label))
    };
    let timed_out = |_| {
        DeviceError::Io(io::Error::new(
            io::ErrorKind::TimedOut,
            "the drive does not answer",
        ))
    };
    match timeout(2 * io_timeout, look)
        .await
        .map_err(timed_out)
        .flatten()
    {
        Ok((device, geometry, label)) => Ok(Found {
            name,
            device,
            geometry,
            label,
        }),
        Err(error) => Err((name, error)),
    }
}

pub(in crate::store) fn refusal(name: &str, error: &DeviceError) -> Error {
    let kind = match error {
        DeviceError::NewerFormat(_) => {
            return Error::new(
                ErrorKind::NewerFormat,
                format!("{name}: {error}; use a newer release"),
            );
        }
        DeviceError::HostFull => ErrorKind::PoolFull,
        DeviceError::Io(_) | DeviceError::Rejected(_) => ErrorKind::Io,
        _ => ErrorKind::DriveRefused,
    };
    Error::new(kind, format!("{name}: {error}"))
}

/// What became of each name.
pub(in crate::store) struct Survey {
    pub found: Vec<Found>,
    /// The names that are of no use, each with its reason.
    unusable: Vec<String>,
}

impl Survey {
    pub(in crate::store) async fn take(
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
                Err((name, error @ (DeviceError::InUse(_) | DeviceError::NewerFormat(_)))) => {
                    return Err(refusal(&name, &error));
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
        Ok(survey)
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
    pub(in crate::store) fn newest_root(&self) -> Result<Root> {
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
            let (name, other, pool) = (&found.name, PoolId(other), PoolId(pool));
            let message = format!(
                "{name} belongs to pool {other}, not {pool}; remove it from the list, or wipe it \
                 with format --spare --force"
            );
            return Err(Error::new(ErrorKind::DriveRefused, message));
        }
        let newest = self
            .members()
            .map(|(_, root, _)| root)
            .max_by_key(|root| root.number);
        Ok(newest.expect("the pool has a member").clone())
    }

    pub(in crate::store) fn claimed_epoch(&self) -> u32 {
        self.members()
            .map(|(_, root, _)| root.claimed_epoch)
            .max()
            .unwrap_or(0)
    }

    /// The drives of the table that are not here, or whose roots could not all be read.
    pub(in crate::store) fn absent<'a>(
        &self,
        root: &'a Root,
    ) -> Vec<&'a crate::format::DriveRecord> {
        let is_here = |uid| {
            self.found.iter().any(|found| {
                !found.label.is_partial && found.root().is_some_and(|root| root.drive_uid == uid)
            })
        };
        root.drives
            .iter()
            .filter(|record| {
                record.role() != Role::WrittenOff
                    && (record.role() == Role::Failed || !is_here(record.uid))
            })
            .collect()
    }

    /// Refuses if so many drives are absent that they could hold a newer root.
    pub(in crate::store) fn check_quorum(&self, root: &Root) -> Result<()> {
        let voters = root
            .drives
            .iter()
            .filter(|record| record.role() != Role::WrittenOff)
            .count();
        self.check_present(root, quorum(voters, root.parity_shards as usize))
    }

    pub(in crate::store) fn check_present(&self, root: &Root, needed: usize) -> Result<()> {
        let voters = root
            .drives
            .iter()
            .filter(|record| record.role() != Role::WrittenOff)
            .count();
        let absent = self.absent(root);
        if voters - absent.len() >= needed {
            return Ok(());
        }
        let names: Vec<String> = absent
            .iter()
            .take(32)
            .map(|&record| Drive::new(record.clone()).describe())
            .collect();
        let message = format!(
            "{} of the pool's {voters} drives are absent, and it needs {needed} to open: {}{}. \
             Nothing was changed; bring them back, or see recover --accept-loss",
            absent.len(),
            names.join(", "),
            self.reasons(),
        );
        Err(Error::new(ErrorKind::Unavailable, message))
    }

    /// Makes a store with the root's drives, which only reads so far.
    pub(in crate::store) fn into_store(
        mut self,
        root: &Root,
        source: Box<dyn DriveSource>,
        options: StoreOptions,
    ) -> Result<Running> {
        let (k, m) = (root.data_shards as usize, root.parity_shards as usize);
        let shape = Shape::new(
            root.pool().unwrap_or(0),
            k,
            m,
            root.drives.len(),
            options.settings,
        )?;
        let running = Running(Shared::new(shape, options.allocator, source));
        // Of two copies of one drive, the one that was in use last is taken.
        self.found
            .sort_by_key(|found| std::cmp::Reverse(found.root().map(|root| root.number)));
        running.0.step(|state| {
            state.next_drive = root.next_drive;
            state.drives = root
                .drives
                .iter()
                .map(|record| (record.id, Drive::new(record.clone())))
                .collect();
            for found in self.found {
                let Some((uid, is_spare)) = found
                    .root()
                    .map(|root| (root.drive_uid, root.pool().is_none()))
                else {
                    continue;
                };
                match state
                    .drives
                    .values_mut()
                    .find(|drive| drive.record.uid == uid && drive.queue.is_none())
                {
                    Some(drive) if drive.is_failed() => drive.name = found.name,
                    Some(drive) => {
                        found.attach(&running.0, drive);
                        drive.missing_since = None;
                    }
                    None if is_spare => tracing::info!(path = ?found.name, "a spare is left alone"),
                    None => {
                        let what =
                            "a drive that has left the pool, or a copy of one, is left alone";
                        tracing::warn!(path = ?found.name, "{what}");
                    }
                }
            }
        });
        running
            .0
            .tasks
            .spawn(time_out_silent_drives(running.0.clone()));
        Ok(running)
    }
}

/// Keeps a drive that hangs from holding up recovery. Once the store writes, its monitor takes over.
async fn time_out_silent_drives(shared: Arc<Shared>) {
    let io_timeout = shared.shape.settings.io_timeout;
    while shared.state().checkpoints.started == 0 {
        for queue in shared
            .state()
            .drives
            .values()
            .filter_map(|drive| drive.queue.as_ref())
        {
            if queue.silence().is_some_and(|silence| silence >= io_timeout) {
                queue.time_out();
            }
        }
        tokio::time::sleep(io_timeout / 4).await;
    }
}
