//! The operator's changes to the drive table. Each is durable before the next begins.

use std::sync::Arc;
use std::time::Duration;

use super::drives::search;
use crate::device::Access;
use crate::format::{DriveRecord, Role};
use crate::limits::DRIVES_MAX;
use crate::store::engine::Engine;
use crate::store::errors::{closed, invalid, ruled_out};
use crate::store::pool::{Drive, Drives};
use crate::store::probe::{Found, check_geometry, probe, refusal};
use crate::store::shared::Shared;
use crate::{DriveId, Error, ErrorKind, Result};

fn refused(path: &str, cause: &str) -> Error {
    Error::new(ErrorKind::DriveRefused, format!("{path} {cause}"))
}

fn check_spare(drives: &Drives, path: &str, spare: &DriveRecord) -> Result<()> {
    let (own, pool) = (spare.zone_bytes, drives.zone_bytes());
    if drives.count() >= DRIVES_MAX {
        Err(invalid(format!(
            "the pool has {DRIVES_MAX} drives, which is the limit"
        )))
    } else if own < pool {
        Err(refused(
            path,
            &format!("has zones of {own} bytes, and the pool's have {pool}"),
        ))
    } else if drives.iter().any(|drive| drive.record().uid == spare.uid) {
        Err(refused(path, "is in the pool already"))
    } else {
        Ok(())
    }
}

/// Adds a spare, in place of another drive if one is given. It goes on if the caller gives up.
pub async fn add_drive(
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

async fn open_spare(shared: &Shared, path: &str) -> Result<(Found, DriveRecord)> {
    let found = probe(
        &*shared.source,
        path.into(),
        Access::ReadWrite,
        shared.config.settings.io_timeout,
    )
    .await;
    let found = found.map_err(|(name, error)| refusal(&name, &error))?;
    let spare = found
        .root()
        .filter(|root| root.pool().is_none())
        .map(|root| root.drives[0].clone());
    let spare =
        spare.ok_or_else(|| refused(path, "is not a spare; label it with format --spare"))?;
    check_geometry(path, &found.geometry, found.device.info())?;
    Ok((found, spare))
}

async fn add(shared: &Arc<Shared>, path: &str, replaced: Option<DriveId>) -> Result<DriveId> {
    let _turn = shared.drive_changes.lock().await;
    shared.look(|engine| {
        let drives = engine.pool().drives();
        replaced.map(|id| drives.find(id)).transpose()?;
        if drives.queues().iter().any(|queue| queue.name() == path) {
            return Err(refused(path, "is in the pool already"));
        }
        engine.check_can_commit()
    })?;
    let (found, spare) = open_spare(shared, path).await?;
    let mut found = Some(found);
    let join = |engine: &mut Engine| {
        let (drives, checkpoints) = (engine.pool().drives(), engine.checkpoints());
        if let Some(error) = check_spare(drives, path, &spare)
            .err()
            .or(checkpoints.stuck().cloned())
        {
            return Some(Err(error));
        } else if !drives.has_table(checkpoints.drive_table()) {
            // The table changes by one drive at a time.
            if !checkpoints.is_pending() {
                engine.want_checkpoint();
            }
            return None;
        }
        let (queue, roots) = found.take()?.start(&shared.tasks, &shared.queues);
        Some(Ok(engine.pool_mut().add_drive(spare.clone(), queue, roots)))
    };
    let id = shared.until(join).await?;
    let is_prepared = |drive: &Drive| drive.is_writable() || !drive.is_present();
    shared
        .wait_for(|engine| engine.pool().drives().get(id).is_none_or(is_prepared))
        .await;
    shared.step(|engine| {
        let Some(old) = replaced.and_then(|id| engine.pool().drives().get(id)) else {
            return Ok(());
        };
        engine.set_role(
            old.id(),
            if old.is_present() {
                Role::Draining
            } else {
                Role::Failed
            },
        )
    })?;
    shared.checkpoint().await.map(|()| id)
}

async fn change_role(shared: &Arc<Shared>, id: DriveId, role: Role) -> Result<()> {
    let _turn = shared.drive_changes.lock().await;
    shared.step(|engine| {
        let drives = engine.pool().drives();
        let name = drives.find(id)?.describe();
        engine.check_can_commit()?;
        let staying = drives
            .iter()
            .filter(|other| other.role() == Role::Active && other.id() != id)
            .count();
        let width = shared.config.width();
        if role == Role::Draining && staying < width {
            return Err(ruled_out(format!(
                "draining {name} would leave {staying} drives, and the pool needs {width}; \
                 use drive replace"
            )));
        }
        engine.set_role(id, role)
    })?;
    shared.checkpoint().await
}

pub async fn drain_drive(shared: &Arc<Shared>, id: DriveId) -> Result<()> {
    change_role(shared, id, Role::Draining).await
}

pub async fn fail_drive(shared: &Arc<Shared>, id: DriveId) -> Result<()> {
    // What the drive has been given need not be cut short, if it can finish soon.
    let _ = tokio::time::timeout(Duration::from_secs(2), shared.step(Engine::all_durable)).await;
    change_role(shared, id, Role::Failed).await
}

/// Whether a drive is about to be taken back, or may yet be before its data is rebuilt.
fn awaits_drive(drives: &Drives, width: usize) -> bool {
    let serving = drives
        .iter()
        .filter(|drive| drive.is_present() && drive.role() == Role::Active);
    let has_spare_room = serving.count() >= width && drives.has_quorum();
    drives
        .iter()
        .any(|drive| drive.is_returning() || (drive.is_within_grace() && has_spare_room))
}

/// How the rebuild has ended, if it has.
fn rebuild_outcome(engine: &mut Engine) -> Option<Result<()>> {
    engine.progress();
    engine.give_up_hopeless_drive();
    if engine.pool().drives().iter().any(Drive::is_slow) {
        // Segments that go around a slow drive are repaired onto it once they are closed.
        engine.close_where(|open| open.is_accepting() && open.lacks_members());
    }
    let pool = engine.pool();
    if engine.repair_is_active() || awaits_drive(pool.drives(), pool.config().width()) {
        return None;
    }
    let what = if let Some(worst) = pool.needs().iter().next() {
        let segment = pool
            .segment(worst.segment)
            .map(|segment| segment.to_record());
        tracing::debug!(?segment, space = ?engine.space(), "the rebuild is held up");
        "the rebuild cannot go on until a drive returns, one is added, or chunks are deleted"
    } else if !pool.holes().is_empty() {
        "chunks that survive in damaged stripes have no parity yet; \
         copying them waits for free space, or for an upload beside them to end"
    } else {
        return Some(Ok(()));
    };
    Some(Err(pool.drives().error(ErrorKind::ConditionFailed, what)))
}

pub async fn wait_for_rebuild(shared: &Arc<Shared>) -> Result<()> {
    let rebuilt = async {
        search(shared).await;
        shared.until(rebuild_outcome).await
    };
    shared.while_open(rebuilt).await
}
