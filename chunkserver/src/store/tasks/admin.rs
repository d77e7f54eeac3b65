//! The operator's changes to the drive table. Each is durable before the next begins.

use std::sync::Arc;
use std::time::Duration;

use super::drives::search;
use super::guard::Cost;
use crate::device::Access;
use crate::format::{DriveRecord, DriveRole};
use crate::limits::DRIVES_MAX;
use crate::store::config::{PoolConfig, check_label};
use crate::store::drives::probe::{Found, check_geometry, probe, refusal};
use crate::store::drives::{Drive, Drives};
use crate::store::engine::Engine;
use crate::store::errors::{closed, invalid, ruled_out};
use crate::store::shared::Shared;
use crate::{DriveChange, DriveId, Error, ErrorKind, OnLoss, Result};

fn refused(path: &str, cause: &str) -> Error {
    Error::new(ErrorKind::DriveRefused, format!("{path} {cause}"))
}

fn check_spare(drives: &Drives, path: &str, spare: &DriveRecord) -> Result<()> {
    let own = spare.zone_bytes;
    let pool = drives.zone_bytes();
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

/// Makes a change, and waits until it is durable. Returns the new drive, or else the changed one.
pub async fn change_drive(
    shared: &Arc<Shared>,
    change: DriveChange,
    on_loss: OnLoss,
) -> Result<DriveId> {
    match change {
        DriveChange::Add(path) => add_drive(shared, path, None, on_loss).await,
        DriveChange::Replace(id, path) => add_drive(shared, path, Some(id), on_loss).await,
        DriveChange::Drain(id) => drain_drive(shared, id, on_loss).await,
        DriveChange::Cancel(id) => cancel_drain(shared, id, on_loss).await,
        DriveChange::Label(id, domain) => label_drive(shared, id, &domain, on_loss).await,
        DriveChange::Fail(id) => fail_drive(shared, id, on_loss).await,
    }
}

/// Adds a spare, in place of another drive if one is given. It goes on if the caller gives up.
async fn add_drive(
    shared: &Arc<Shared>,
    path: String,
    replaced: Option<DriveId>,
    on_loss: OnLoss,
) -> Result<DriveId> {
    let own = shared.clone();
    let task = shared
        .tasks
        .spawn(async move { add(&own, &path, replaced, on_loss).await });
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

fn set_role_in(
    table: &mut [DriveRecord],
    is_meant: impl Fn(&DriveRecord) -> bool,
    role: DriveRole,
) {
    table
        .iter_mut()
        .filter(|record| is_meant(record))
        .for_each(|record| record.set_role(role));
}

/// The change of a drive table that gives one drive a role.
fn with_role(id: DriveId, role: DriveRole) -> impl FnOnce(&mut Vec<DriveRecord>) {
    move |table| set_role_in(table, |record| record.id == id, role)
}

/// Checks a spare, and gives it the domain of the drive that it replaces unless it has its own.
fn plan_addition(
    engine: &Engine,
    path: &str,
    spare: &DriveRecord,
    replaced: Option<DriveId>,
    on_loss: OnLoss,
) -> Result<DriveRecord> {
    let drives = engine.drives();
    let mut spare = spare.clone();
    check_spare(drives, path, &spare)?;
    if let Some(old) = replaced.and_then(|id| drives.get(id)) {
        if spare.domain.is_empty() {
            spare.domain.clone_from(&old.record().domain);
        }
        let what = format!("replacing {} with {path}", old.describe());
        let replace = |table: &mut Vec<DriveRecord>| {
            set_role_in(table, |record| record.id == old.id(), DriveRole::Draining);
            table.push(spare.clone());
        };
        engine.check_data_fits(&what, replace)?;
        engine.check_keeps_domains(&what, on_loss, replace)?;
    } else {
        let add = |table: &mut Vec<DriveRecord>| table.push(spare.clone());
        engine.check_keeps_domains(&format!("adding {path}"), on_loss, add)?;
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

/// The role of a drive that is replaced: a missing one is failed, if what that costs is accepted.
async fn role_when_replaced(
    shared: &Arc<Shared>,
    id: DriveId,
    on_loss: OnLoss,
) -> Result<DriveRole> {
    let is_present = |engine: &Engine| engine.drives().get(id).is_none_or(Drive::is_present);
    if shared.look(is_present) {
        return Ok(DriveRole::Draining);
    }
    let cost = Cost::of_giving_up(shared, id).await;
    shared.look(|engine| {
        if is_present(engine) {
            return Ok(DriveRole::Draining);
        }
        let name = engine.drives().find(id)?.describe();
        cost.check(
            engine,
            id,
            &format!("replacing the missing {name}"),
            on_loss,
        )?;
        Ok(DriveRole::Failed)
    })
}

async fn add(
    shared: &Arc<Shared>,
    path: &str,
    replaced: Option<DriveId>,
    on_loss: OnLoss,
) -> Result<DriveId> {
    let _turn = shared.drive_changes.lock().await;
    shared.look(|engine| {
        let drives = engine.drives();
        replaced.map(|id| drives.find(id)).transpose()?;
        if drives.queues().iter().any(|queue| queue.name() == path) {
            return Err(refused(path, "is in the pool already"));
        }
        engine.check_can_commit()
    })?;
    let (found, spare) = open_spare(shared, path).await?;
    let old_role = match replaced {
        Some(id) => role_when_replaced(shared, id, on_loss).await?,
        None => DriveRole::Draining,
    };
    let mut found = Some(found);
    let is_listed = is_listed(shared, path);
    let join = |engine: &mut Engine| {
        let spare = match plan_addition(engine, path, &spare, replaced, on_loss) {
            Ok(spare) => spare,
            Err(error) => return Some(Err(error)),
        };
        let drives = engine.drives();
        let checkpoints = engine.checkpoints();
        if !drives.has_table(checkpoints.drive_table()) {
            // The table changes by one drive at a time.
            if !checkpoints.is_pending() {
                engine.want_checkpoint();
            }
            return None;
        }
        let (queue, label) = found.take()?.start(&shared.tasks, &shared.queues);
        let id = engine.add_drive(spare, queue, label);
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
        .wait_for(|engine| engine.drives().get(id).is_none_or(is_prepared))
        .await;
    shared.step(|engine| {
        let Some(old) = replaced.and_then(|id| engine.drives().get(id)) else {
            return Ok(());
        };
        log_command(engine, "replace", old.id());
        let role = if old.is_present() {
            DriveRole::Draining
        } else {
            old_role
        };
        engine.set_role(old.id(), role)
    })?;
    shared.checkpoint().await.map(|()| id)
}

fn log_command(engine: &Engine, command: &str, id: DriveId) {
    let name = engine.drives().get(id).map(Drive::describe);
    tracing::info!(command, "drive {command}: {}", name.unwrap_or_default());
}

/// Makes a `change` to a drive of the pool, and waits until that is durable.
async fn apply(
    shared: &Arc<Shared>,
    command: &str,
    id: DriveId,
    change: impl FnOnce(&mut Engine, String) -> Result<()>,
) -> Result<DriveId> {
    let _turn = shared.drive_changes.lock().await;
    apply_in_turn(shared, command, id, change).await
}

/// Like [`apply`], for a caller that holds the lock on changes of drives.
async fn apply_in_turn(
    shared: &Arc<Shared>,
    command: &str,
    id: DriveId,
    change: impl FnOnce(&mut Engine, String) -> Result<()>,
) -> Result<DriveId> {
    shared.step(|engine| {
        let name = engine.drives().find(id)?.describe();
        engine.check_can_commit()?;
        change(engine, name).inspect(|()| log_command(engine, command, id))
    })?;
    shared.checkpoint().await.map(|()| id)
}

async fn drain_drive(shared: &Arc<Shared>, id: DriveId, on_loss: OnLoss) -> Result<DriveId> {
    let drain = |engine: &mut Engine, name| {
        let drives = engine.drives().iter();
        let staying = drives
            .filter(|other| other.role() == DriveRole::Active && other.id() != id)
            .count();
        let width = shared.config.width();
        if staying < width {
            return Err(ruled_out(format!(
                "draining {name} would leave {staying} drives, and the pool needs {width}; \
                 use drive replace"
            )));
        }
        let what = format!("draining {name}");
        engine.check_data_fits(&what, with_role(id, DriveRole::Draining))?;
        engine.check_keeps_domains(&what, on_loss, with_role(id, DriveRole::Draining))?;
        engine.set_role(id, DriveRole::Draining)
    };
    apply(shared, "drain", id, drain).await
}

async fn cancel_drain(shared: &Arc<Shared>, id: DriveId, on_loss: OnLoss) -> Result<DriveId> {
    let cancel = |engine: &mut Engine, name| {
        let drive = engine.drives().find(id)?;
        let cause = if drive.is_failed() {
            "has failed, which cannot be undone; if `status` says that it may be pulled, wipe it \
             with format --spare --force, and add it"
        } else if drive.is_leaving() {
            "is empty, and is leaving the pool this moment"
        } else if drive.has_bad_root_zone() {
            "has lost a zone that holds its roots, so it cannot stay"
        } else {
            let what = format!("keeping {name}");
            engine.check_keeps_domains(&what, on_loss, with_role(id, DriveRole::Active))?;
            return engine.set_role(id, DriveRole::Active);
        };
        Err(ruled_out(format!("{name} {cause}")))
    };
    apply(shared, "cancel", id, cancel).await
}

async fn label_drive(
    shared: &Arc<Shared>,
    id: DriveId,
    domain: &str,
    on_loss: OnLoss,
) -> Result<DriveId> {
    check_label(domain)?;
    let label = |engine: &mut Engine, name| {
        let what = format!("moving {name} to the domain {domain:?}");
        let relabel = |table: &mut Vec<DriveRecord>| {
            let records = table.iter_mut().filter(|record| record.id == id);
            records.for_each(|record| record.domain = domain.into());
        };
        engine.check_data_fits(&what, relabel)?;
        engine.check_keeps_domains(&what, on_loss, relabel)?;
        engine.set_domain(id, domain.into());
        engine.close_unfit_segments();
        Ok(())
    };
    apply(shared, "label", id, label).await
}

async fn fail_drive(shared: &Arc<Shared>, id: DriveId, on_loss: OnLoss) -> Result<DriveId> {
    // What the drive has been given need not be cut short, if it can finish soon.
    let _ = tokio::time::timeout(Duration::from_secs(2), shared.step(Engine::all_durable)).await;
    // Two drives that are failed at once must not each count on the other.
    let _turn = shared.drive_changes.lock().await;
    let cost = Cost::of_giving_up(shared, id).await;
    let fail = |engine: &mut Engine, name| {
        let drives = engine.drives();
        let drive = drives.find(id)?;
        if drives.is_domain_missing(drive) {
            let domain = &drive.record().domain;
            engine.check_data_fits(&format!("giving up the domain {domain:?}"), |table| {
                set_role_in(table, |record| record.domain == *domain, DriveRole::Failed)
            })?;
        }
        let what = format!("failing {name}");
        cost.check(engine, id, &what, on_loss)?;
        // A drive that is missing protects no domain any more, so failing it takes nothing.
        if drive.is_present() {
            engine.check_keeps_domains(&what, on_loss, with_role(id, DriveRole::Failed))?;
        }
        engine.set_role(id, DriveRole::Failed)
    };
    apply_in_turn(shared, "fail", id, fail).await
}

/// Whether a drive is about to be taken back, or may yet be before its data is rebuilt.
fn awaits_drive(drives: &Drives, config: &PoolConfig) -> bool {
    let serving = drives
        .iter()
        .filter(|drive| drive.is_present() && drive.role() == DriveRole::Active);
    let has_spare_room = serving.count() >= config.width() && drives.has_quorum();
    drives.iter().any(|drive| {
        let will_be_rebuilt =
            drive.may_return() && !drive.is_given_up() && !drives.is_domain_missing(drive);
        drive.is_returning() || (will_be_rebuilt && has_spare_room)
    })
}

/// How the rebuild has ended, if it has.
fn rebuild_outcome(engine: &mut Engine) -> Option<Result<()>> {
    engine.progress();
    engine.give_up_hopeless_drive();
    // A segment that was set aside has no need of repair, but holds its drives until it is freed.
    let is_held_up = |drive: &Drive| drive.is_failed() && drive.members().count() > 0;
    if !engine.repair_is_active()
        && engine.drives().iter().any(is_held_up)
        && engine.checkpoints().stuck().is_none()
    {
        engine.free_dead_segments();
    }
    let is_erasing = engine.drives().departures.drive_to_erase().is_some();
    if engine.repair_is_active() || is_erasing || awaits_drive(engine.drives(), engine.config()) {
        return None;
    }
    let what = if !engine.reports().index.unreadable.is_empty() {
        "pages of the index are beyond repair; see `chunkserver status`"
    } else if let Some(worst) = engine.segments().needs().iter().next() {
        let segment = engine
            .segments()
            .get(worst.segment)
            .map(|segment| segment.to_record());
        tracing::debug!(?segment, space = ?engine.space(), "the rebuild is held up");
        "the rebuild cannot go on until a drive returns, one is added, or chunks are deleted"
    } else if !engine.segments().holes().is_empty() {
        "chunks that survive in damaged stripes have no parity yet; \
         copying them waits for free space, or for an upload beside them to end"
    } else {
        return Some(Ok(()));
    };
    Some(Err(engine.drives().error(ErrorKind::ConditionFailed, what)))
}

pub async fn wait_for_rebuild(shared: &Arc<Shared>) -> Result<()> {
    let rebuilt = async {
        search(shared).await;
        shared.until(rebuild_outcome).await
    };
    shared.while_open(rebuilt).await
}
