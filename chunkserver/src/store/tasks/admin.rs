//! The operator's changes to the drive table. Each is durable before the next begins.

use std::sync::Arc;
use std::time::Duration;

use super::drives::search;
use crate::device::Access;
use crate::format::{DriveRecord, Role};
use crate::limits::DRIVES_MAX;
use crate::store::config::{PoolConfig, check_label};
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
    let found = found.map_err(|(name, error)| refusal(&name, error))?;
    let spare = found
        .root()
        .filter(|root| root.pool().is_none())
        .map(|root| root.drives[0].clone());
    let spare =
        spare.ok_or_else(|| refused(path, "is not a spare; label it with format --spare"))?;
    check_geometry(path, &found.geometry, found.device.info())?;
    Ok((found, spare))
}

fn set_role_in(table: &mut [DriveRecord], is_meant: impl Fn(&DriveRecord) -> bool, role: Role) {
    table
        .iter_mut()
        .filter(|record| is_meant(record))
        .for_each(|record| record.set_role(role));
}

/// Checks a spare, and gives it the domain of the drive that it replaces unless it has its own.
fn plan_addition(
    engine: &Engine,
    path: &str,
    spare: &DriveRecord,
    replaced: Option<DriveId>,
) -> Result<DriveRecord> {
    let (drives, mut spare) = (engine.pool().drives(), spare.clone());
    check_spare(drives, path, &spare)?;
    if let Some(old) = replaced.and_then(|id| drives.get(id)) {
        if spare.domain.is_empty() {
            spare.domain.clone_from(&old.record().domain);
        }
        engine.check_data_fits(
            &format!("replacing {} with {path}", old.describe()),
            |table| {
                set_role_in(table, |record| record.id == old.id(), Role::Draining);
                table.push(spare.clone());
            },
        )?;
    }
    engine.checkpoints().stuck().cloned().map_or(Ok(spare), Err)
}

/// Whether the store's source names the drive at `path`, maybe through a link.
fn is_listed(shared: &Shared, path: &str) -> bool {
    let resolve = |name: &str| std::fs::canonicalize(name).unwrap_or_else(|_| name.into());
    let wanted = resolve(path);
    shared
        .source
        .names()
        .iter()
        .any(|name| resolve(name) == wanted)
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
    let (mut found, is_listed) = (Some(found), is_listed(shared, path));
    let join = |engine: &mut Engine| {
        let spare = match plan_addition(engine, path, &spare, replaced) {
            Ok(spare) => spare,
            Err(error) => return Some(Err(error)),
        };
        let (drives, checkpoints) = (engine.pool().drives(), engine.checkpoints());
        if !drives.has_table(checkpoints.drive_table()) {
            // The table changes by one drive at a time.
            if !checkpoints.is_pending() {
                engine.want_checkpoint();
            }
            return None;
        }
        let (queue, label) = found.take()?.start(&shared.tasks, &shared.queues);
        let id = engine.pool_mut().add_drive(spare, queue, label);
        engine
            .reports_mut()
            .unlisted_drives
            .extend((!is_listed).then_some(id));
        log_command(engine, "add", id);
        Some(Ok(id))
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
        log_command(engine, "replace", old.id());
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

fn log_command(engine: &Engine, command: &str, id: DriveId) {
    let name = engine.pool().drives().get(id).map(Drive::describe);
    tracing::info!(command, "drive {command}: {}", name.unwrap_or_default());
}

/// Makes a `change` to a drive of the pool, and waits until that is durable.
async fn change_drive(
    shared: &Arc<Shared>,
    command: &str,
    id: DriveId,
    change: impl FnOnce(&mut Engine, String) -> Result<()>,
) -> Result<()> {
    let _turn = shared.drive_changes.lock().await;
    shared.step(|engine| {
        let name = engine.pool().drives().find(id)?.describe();
        engine.check_can_commit()?;
        change(engine, name).inspect(|()| log_command(engine, command, id))
    })?;
    shared.checkpoint().await
}

pub async fn drain_drive(shared: &Arc<Shared>, id: DriveId) -> Result<()> {
    let drain = |engine: &mut Engine, name| {
        let drives = engine.pool().drives().iter();
        let staying = drives
            .filter(|other| other.role() == Role::Active && other.id() != id)
            .count();
        let width = shared.config.width();
        if staying < width {
            return Err(ruled_out(format!(
                "draining {name} would leave {staying} drives, and the pool needs {width}; \
                 use drive replace"
            )));
        }
        engine.check_data_fits(&format!("draining {name}"), |table| {
            set_role_in(table, |record| record.id == id, Role::Draining)
        })?;
        engine.set_role(id, Role::Draining)
    };
    change_drive(shared, "drain", id, drain).await
}

pub async fn cancel_drain(shared: &Arc<Shared>, id: DriveId) -> Result<()> {
    let cancel = |engine: &mut Engine, name| {
        let drive = engine.pool().drives().find(id)?;
        let cause = if drive.is_failed() {
            "has failed, which cannot be undone; wipe it with format --spare --force, and add it"
        } else if drive.is_leaving() {
            "is empty, and is leaving the pool this moment"
        } else if drive.has_bad_root_zone() {
            "has lost a zone that holds its roots, so it cannot stay"
        } else {
            return engine.set_role(id, Role::Active);
        };
        Err(ruled_out(format!("{name} {cause}")))
    };
    change_drive(shared, "cancel", id, cancel).await
}

pub async fn label_drive(shared: &Arc<Shared>, id: DriveId, domain: &str) -> Result<()> {
    check_label(domain)?;
    let label = |engine: &mut Engine, name| {
        engine.check_data_fits(
            &format!("moving {name} to the domain {domain:?}"),
            |table| {
                let record = table.iter_mut().find(|record| record.id == id);
                record
                    .into_iter()
                    .for_each(|record| record.domain = domain.into());
            },
        )?;
        engine.pool_mut().set_domain(id, domain.into());
        engine.close_unfit_segments();
        Ok(())
    };
    change_drive(shared, "label", id, label).await
}

pub async fn fail_drive(shared: &Arc<Shared>, id: DriveId) -> Result<()> {
    // What the drive has been given need not be cut short, if it can finish soon.
    let _ = tokio::time::timeout(Duration::from_secs(2), shared.step(Engine::all_durable)).await;
    let fail = |engine: &mut Engine, _| {
        let drives = engine.pool().drives();
        let drive = drives.find(id)?;
        if drives.is_domain_absent(drive) {
            let domain = &drive.record().domain;
            engine.check_data_fits(&format!("giving up the domain {domain:?}"), |table| {
                set_role_in(table, |record| record.domain == *domain, Role::Failed)
            })?;
        }
        engine.set_role(id, Role::Failed)
    };
    change_drive(shared, "fail", id, fail).await
}

/// Whether a drive is about to be taken back, or may yet be before its data is rebuilt.
fn awaits_drive(drives: &Drives, config: &PoolConfig) -> bool {
    let serving = drives
        .iter()
        .filter(|drive| drive.is_present() && drive.role() == Role::Active);
    let has_spare_room = serving.count() >= config.width() && drives.has_quorum();
    drives.iter().any(|drive| {
        let will_be_rebuilt =
            drive.may_return() && !drive.is_given_up() && !drives.is_domain_absent(drive);
        drive.is_returning() || (will_be_rebuilt && has_spare_room)
    })
}

/// How the rebuild has ended, if it has.
fn rebuild_outcome(engine: &mut Engine) -> Option<Result<()>> {
    engine.progress();
    engine.give_up_hopeless_drive();
    let pool = engine.pool();
    if engine.repair_is_active() || awaits_drive(pool.drives(), pool.config()) {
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
