//! The operator's changes to the drive table. Each is durable before the next begins.

use std::sync::Arc;

use super::{checkpoint, monitor};
use crate::device::Access;
use crate::format::{DriveRecord, Role};
use crate::limits::DRIVES_MAX;
use crate::store::open::{check_geometry, probe, refusal};
use crate::store::shape::invalid;
use crate::store::shared::{Shared, closed};
use crate::store::state::{Drive, State};
use crate::{DriveId, Error, ErrorKind, Result};

fn ruled_out(message: String) -> Error {
    Error::new(ErrorKind::ConditionFailed, message)
}

impl State {
    fn drive(&self, id: DriveId) -> Result<&Drive> {
        self.drives
            .get(&id)
            .ok_or_else(|| crate::store::no_such_drive(id))
    }

    pub(super) fn set_role(&mut self, id: DriveId, role: Role) -> Result<()> {
        let drive = self.drive(id)?;
        let name = drive.describe();
        if drive.is_failed() {
            return Ok(());
        }
        if role == Role::Failed && drive.is_present() && self.failures_tolerated() == 0 {
            return Err(ruled_out(format!(
                "some data could not be read without {name}; drain or replace it instead"
            )));
        }
        let drive = self.drives.get_mut(&id).expect("just found");
        drive.record.set_role(role);
        if role == Role::Failed {
            drive.detach();
            self.mark_missing(id);
        }
        for tail in self.tails_where(|tail| tail.accepting) {
            if self
                .segments
                .get(tail)
                .is_some_and(|segment| segment.layout.places().any(|place| place.drive == id))
            {
                self.close_and_flush(tail);
            }
        }
        self.progress();
        self.assess_all();
        self.want_checkpoint();
        Ok(())
    }

    fn check_spare(&self, path: &str, record: &DriveRecord) -> Result<()> {
        if self.drives.len() >= DRIVES_MAX {
            return Err(invalid(format!(
                "the pool has {DRIVES_MAX} drives, which is the limit"
            )));
        }
        let (own, pool) = (record.zone_bytes, self.zone_bytes());
        if own < pool
            || self
                .drives
                .values()
                .any(|drive| drive.record.uid == record.uid)
        {
            let cause = if own < pool {
                format!("has zones of {own} bytes, and the pool's have {pool}")
            } else {
                "is in the pool already".into()
            };
            return Err(Error::new(
                ErrorKind::DriveRefused,
                format!("{path} {cause}"),
            ));
        }
        Ok(())
    }
}

/// Adds a spare, in place of another drive if one is given. It goes on if the caller gives up.
pub(in crate::store) async fn add_drive(
    shared: &Arc<Shared>,
    path: &str,
    replaced: Option<DriveId>,
) -> Result<DriveId> {
    let (own, path) = (shared.clone(), path.to_owned());
    let task = shared
        .tasks
        .spawn(async move { add(&own, &path, replaced).await });
    task.await.ok().flatten().unwrap_or_else(|| Err(closed()))
}

async fn add(shared: &Arc<Shared>, path: &str, replaced: Option<DriveId>) -> Result<DriveId> {
    let _turn = shared.drive_changes.lock().await;
    shared.step(|state| {
        replaced.map(|id| state.drive(id)).transpose()?;
        if state
            .drives
            .values()
            .any(|drive| drive.queue.is_some() && drive.name == path)
        {
            return Err(Error::new(
                ErrorKind::DriveRefused,
                format!("{path} is in the pool already"),
            ));
        }
        state.check_can_commit()
    })?;
    let found = probe(
        &*shared.source,
        path.into(),
        Access::ReadWrite,
        shared.shape.settings.io_timeout,
    )
    .await;
    let found = found.map_err(|(name, error)| refusal(&name, &error))?;
    let spare = found
        .label
        .newest
        .as_ref()
        .filter(|root| root.pool().is_none())
        .map(|root| root.drives[0].clone());
    let spare = spare.ok_or_else(|| {
        Error::new(
            ErrorKind::DriveRefused,
            format!("{path} is not a spare; label it with format --spare"),
        )
    })?;
    check_geometry(path, &found.geometry, found.device.info())?;

    let mut found = Some(found);
    let added = shared.until(|state| {
        if let Err(error) = state
            .check_spare(path, &spare)
            .and(state.checkpoints.stuck.clone().map_or(Ok(()), Err))
        {
            return Some(Err(error));
        }
        if state.drive_table() != state.checkpoints.drive_table {
            state.want_checkpoint();
            return None;
        }
        let id = state.next_drive;
        state.next_drive += 1;
        let mut drive = Drive::new(DriveRecord {
            id,
            ..spare.clone()
        });
        found.take()?.attach(shared, &mut drive);
        drive.missing_since = None;
        state.drives.insert(id, drive);
        state.count("drive_added");
        state.changed = true;
        Some(Ok(id))
    });
    let id = shared.while_open(added).await?;
    shared
        .while_open(shared.until(|state| {
            state
                .drives
                .get(&id)
                .is_none_or(|drive| drive.writable || !drive.is_present())
                .then_some(Ok(()))
        }))
        .await?;
    if let Some(old) = replaced {
        shared.step(|state| {
            let Ok(drive) = state.drive(old) else {
                return Ok(());
            };
            let role = if drive.is_present() {
                Role::Draining
            } else {
                Role::Failed
            };
            state.set_role(old, role)
        })?;
    }
    checkpoint(shared).await.map(|()| id)
}

async fn change_role(shared: &Arc<Shared>, id: DriveId, role: Role) -> Result<()> {
    let _turn = shared.drive_changes.lock().await;
    shared.step(|state| {
        let name = state.drive(id)?.describe();
        state.check_can_commit()?;
        let stays = |other: &&Drive| other.role() == Role::Active && other.record.id != id;
        let staying = state.drives.values().filter(stays).count();
        let width = state.shape.width();
        if role == Role::Draining && staying < width {
            return Err(ruled_out(format!(
                "draining {name} would leave {staying} drives, and the pool needs {width}; \
                 use drive replace"
            )));
        }
        state.set_role(id, role)
    })?;
    checkpoint(shared).await
}

pub(in crate::store) async fn drain_drive(shared: &Arc<Shared>, id: DriveId) -> Result<()> {
    change_role(shared, id, Role::Draining).await
}

pub(in crate::store) async fn fail_drive(shared: &Arc<Shared>, id: DriveId) -> Result<()> {
    // What the drive has been given need not be cut short, if it can finish soon.
    let durable = shared.step(|state| state.durable(state.log.last));
    let _ = tokio::time::timeout(std::time::Duration::from_secs(2), durable).await;
    change_role(shared, id, Role::Failed).await
}

impl State {
    /// Whether a drive is about to be taken back, or may yet be before its data is rebuilt.
    fn awaits_drive(&self) -> bool {
        let serves = |drive: &&Drive| drive.is_present() && drive.role() == Role::Active;
        let has_spare_room =
            self.drives.values().filter(serves).count() >= self.shape.width() && self.has_quorum();
        self.drives.values().any(|drive| {
            let is_in_grace =
                !drive.is_present() && !drive.is_failed() && !drive.watch.was_given_up;
            drive.watch.is_returning || (is_in_grace && has_spare_room)
        })
    }

    /// How the rebuild has ended, if it has.
    fn rebuild_outcome(&mut self) -> Option<Result<()>> {
        self.progress();
        self.fail_hopeless_drive();
        if self.drives.values().any(|drive| drive.slow) {
            // Segments that go around a slow drive are repaired onto it once they are closed.
            let short = self.tails_where(|tail| {
                tail.accepting && tail.live_writers().count() < tail.writers.len()
            });
            short.into_iter().for_each(|id| self.close_and_flush(id));
        }
        if self.repair_is_active() || self.awaits_drive() {
            return None;
        }
        let what = if let Some(&(_, worst)) = self.segments.needy.first() {
            let segment = self.segments.get(worst).map(|segment| segment.to_record());
            let (free, floor) = (self.free_segments(), self.client_floor());
            tracing::debug!(?segment, free, floor, "the rebuild is held up");
            "the rebuild cannot go on until a drive returns, one is added, or chunks are deleted"
        } else if !self.segments.holes.is_empty() {
            "chunks that survive in damaged stripes have no parity yet; \
             copying them waits for free space, or for an upload beside them to end"
        } else {
            return Some(Ok(()));
        };
        Some(Err(self.drive_error(ErrorKind::ConditionFailed, what)))
    }
}

pub(in crate::store) async fn wait_for_rebuild(shared: &Arc<Shared>) -> Result<()> {
    let rebuilt = async {
        monitor::search(shared).await;
        shared.until(State::rebuild_outcome).await
    };
    shared.while_open(rebuilt).await
}
