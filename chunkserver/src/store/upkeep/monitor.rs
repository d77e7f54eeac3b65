//! Following the drives: reviving one after an error, taking one back that returns, and giving
//! one up that keeps failing.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::sleep;

use super::slow::WINDOW;
use crate::DriveId;
use crate::device::{Access, BLOCK_BYTES};
use crate::format::Role;
use crate::queue::{Class, Condition, Queue};
use crate::store::open::{Found, probe};
use crate::store::shared::Shared;
use crate::store::state::State;

/// How often missing drives are looked for.
const SEARCH_PERIOD: Duration = Duration::from_secs(2);
/// An idle drive is read this often, so that a pulled one is noticed.
const HEARTBEAT: Duration = Duration::from_secs(60);
/// A drive with this many recent errors is failed, if its peers have few.
const ERRORS_MAX: usize = 10;
/// If it cannot be spared, it sits out this long after each further error. Every segment that it
/// joins ends at its first write, which wastes more space than the cleaner can win.
const REST: Duration = Duration::from_secs(5);

pub(super) async fn run(shared: Arc<Shared>) {
    shared.tasks.spawn(search_for_missing(shared.clone()));
    shared.tasks.spawn(revive_broken(shared.clone()));
    shared.step(State::fail_hopeless_drive);
    let mut requests = 0;
    loop {
        let is_idle = shared.step(|state| {
            state.drives.values().all(|drive| {
                !drive.slow
                    && drive
                        .queue
                        .as_ref()
                        .is_none_or(|queue| queue.silence().is_none())
            })
        });
        if is_idle
            && tokio::time::timeout(HEARTBEAT, shared.queues.active.notified())
                .await
                .is_err()
        {
            for queue in shared
                .state()
                .drives
                .values()
                .filter_map(|drive| drive.queue.as_ref())
            {
                shared.tasks.spawn(queue.read(
                    queue.geometry().root_zones[0],
                    0,
                    BLOCK_BYTES,
                    Class::Background,
                ));
            }
        }
        sleep(WINDOW).await;
        let reads = shared.read_times.lock().count;
        let now = reads + shared.write_times.lock().count;
        shared.step(|state| {
            state.repair.clients_active =
                std::mem::replace(&mut requests, now) != now || !state.writers.is_empty();
            state.watch_drives();
            state.fail_hopeless_drive();
        });
    }
}

impl State {
    pub(super) fn fail_hopeless_drive(&mut self) {
        let errors: Vec<(usize, DriveId)> = self
            .drives
            .iter_mut()
            .map(|(&id, drive)| (drive.watch.recent_errors(), id))
            .collect();
        let is_alone = errors
            .iter()
            .filter(|&&(count, _)| count >= ERRORS_MAX / 3)
            .count()
            <= 1;
        let hopeless = errors.iter().find_map(|&(count, id)| {
            let drive = &self.drives[&id];
            if count >= ERRORS_MAX && is_alone && !drive.is_failed() {
                Some((id, Role::Failed))
            } else {
                // Its shards are sound, so they keep protecting their stripes until they have moved.
                (drive.has_bad_root_zone() && drive.role() == Role::Active)
                    .then_some((id, Role::Draining))
            }
        });
        if let Some((id, role)) = hopeless
            && self
                .drives
                .values()
                .all(|drive| drive.is_present() || drive.record.id == id)
            && self.failures_tolerated() + 1 >= self.shape.m
            && self.set_role(id, role).is_ok()
        {
            tracing::error!(
                drive = id,
                ?role,
                "a drive keeps failing, and has been given up"
            );
            self.count("drive_given_up");
        }
    }

    /// A drive that can be read, and needs preparing before it takes writes.
    fn next_to_revive(&mut self) -> Option<(DriveId, Queue)> {
        self.drives.iter_mut().find_map(|(&id, drive)| {
            let queue = drive
                .queue
                .clone()
                .filter(|_| !drive.writable && !drive.watch.reviving)?;
            drive.watch.reviving = true;
            Some((id, queue))
        })
    }
}

async fn revive_broken(shared: Arc<Shared>) {
    loop {
        let (id, queue) = shared.until(State::next_to_revive).await;
        shared.tasks.spawn(revive(shared.clone(), id, queue));
    }
}

async fn revive(shared: Arc<Shared>, id: DriveId, queue: Queue) {
    let keeps_failing = shared.step(|state| {
        state.drives.get_mut(&id).is_some_and(|drive| {
            drive.is_present()
                && drive.watch.recent_errors() > ERRORS_MAX
                && drive.watch.errors_within(2 * REST) > 1
        })
    });
    if keeps_failing {
        sleep(REST).await;
    }
    let mut failures = 0;
    while queue.condition() != Condition::Gone && queue.prepare().await.is_err() {
        failures += 1;
        if failures >= 3 {
            shared.step(|state| {
                state.mark_missing(id);
                state.drives.entry(id).and_modify(|drive| {
                    state.changed |= std::mem::take(&mut drive.watch.is_returning)
                });
            });
        }
        sleep(Duration::from_millis(5 << failures.min(7))).await;
    }
    shared.step(|state| {
        state.progress();
        state.mark_writable(id);
        state.fail_hopeless_drive();
        state
            .drives
            .entry(id)
            .and_modify(|drive| (drive.watch.reviving, drive.watch.is_returning) = (false, false));
        state.changed = true;
    });
}

async fn search_for_missing(shared: Arc<Shared>) {
    loop {
        shared
            .until(|state| {
                state
                    .drives
                    .values()
                    .any(|drive| !drive.is_present() && !drive.is_failed())
                    .then_some(())
            })
            .await;
        sleep(SEARCH_PERIOD).await;
        search(&shared).await;
    }
}

/// Looks for the missing drives among those that the store does not have open.
pub(super) async fn search(shared: &Arc<Shared>) {
    let _turn = shared.drive_changes.lock().await;
    let open: Option<Vec<String>> = shared.step(|state| {
        let ids: Vec<DriveId> = state.drives.keys().copied().collect();
        for id in ids {
            let is_given_up = state.is_given_up(&state.drives[&id]);
            let watch = &mut state.drives.get_mut(&id).expect("just listed").watch;
            if std::mem::replace(&mut watch.was_given_up, is_given_up) != is_given_up {
                state.assess_all();
            }
        }
        let is_sought = state
            .drives
            .values()
            .any(|drive| drive.queue.is_none() && !drive.is_failed());
        is_sought.then(|| {
            state
                .drives
                .values()
                .filter_map(|drive| Some(drive.queue.as_ref()?.name().into()))
                .collect()
        })
    });
    let Some(open) = open else { return };
    let names = shared
        .source
        .names()
        .into_iter()
        .filter(|name| !open.contains(name));
    let probes = names.map(|name| {
        probe(
            &*shared.source,
            name,
            Access::ReadWrite,
            shared.shape.settings.io_timeout,
        )
    });
    for found in join_all(probes).await.into_iter().flatten() {
        take_back(shared, found);
    }
}

fn take_back(shared: &Arc<Shared>, found: Found) {
    let Some(uid) = found.label.newest.as_ref().map(|root| root.drive_uid) else {
        return;
    };
    shared.step(|state| {
        let Some(drive) = state
            .drives
            .values_mut()
            .find(|drive| drive.record.uid == uid && drive.queue.is_none() && !drive.is_failed())
        else {
            return;
        };
        tracing::info!(drive = drive.record.id, path = ?found.name, "a drive has returned");
        found.attach(shared, drive);
        drive.watch.is_returning = true;
        state.count("drive_returned");
        state.changed = true;
    });
}
