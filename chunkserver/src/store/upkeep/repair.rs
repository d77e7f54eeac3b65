//! Deciding what to rebuild next, and where: the least protected segments first.

mod balance;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};
use zone_alloc::ZoneAddress;

use super::rebuild::{Job, rebuild};
use crate::format::Role;
use crate::store::memory::Use;
use crate::store::read::Walker;
use crate::store::shared::Shared;
use crate::store::state::{Drive, Member, State};
use crate::{DriveId, Progress};

#[derive(Default)]
pub(in crate::store) struct RepairState {
    /// The segments being rebuilt, and the zones that their new members go to.
    running: BTreeMap<u64, Vec<ZoneAddress>>,
    /// Segments whose rebuild has just failed or left damage, and is not tried again yet.
    resting: BTreeSet<u64>,
    /// How many times in a row each segment's rebuild has failed.
    pub(super) failures: BTreeMap<u64, u32>,
    /// When the present rebuild began, and what it has written.
    effort: Option<(Instant, u64)>,
    /// Chunks are being judged.
    pub judging: bool,
    /// Clients have been seen lately, so they keep most of the memory.
    pub clients_active: bool,
    /// Segments up to here have been tried for moving to an emptier drive.
    balance_from: u64,
}

impl State {
    /// Whether the pool has stopped counting on a drive.
    pub(in crate::store) fn is_given_up(&self, drive: &Drive) -> bool {
        drive.role() != Role::Active
            || drive
                .missing_since
                .is_some_and(|since| since.elapsed() >= self.shape.settings.rebuild_grace)
    }

    fn is_due(&self, member: &Member, length: u64) -> bool {
        let drive = member.place.and_then(|place| self.drives.get(&place.drive));
        drive.is_none_or(|drive| {
            self.is_given_up(drive) || (drive.is_present() && member.valid < length)
        })
    }

    fn is_destination(&self, drive: DriveId) -> bool {
        self.repair
            .running
            .values()
            .flatten()
            .any(|place| place.drive == drive)
    }

    /// The drives that a repair may take a zone from, without eating into the reserves.
    fn possible_destinations(&self) -> Vec<DriveId> {
        let (free, floor) = (self.free_segments(), self.client_floor());
        let reserve = self.checkpoint_reserve();
        let spares = |id: DriveId| {
            free >= floor
                // Where no whole segment fits any more, a narrow checkpoint still must.
|| (self.drives[&id].free.count() > reserve && self.placeable_by(|drive| {
                    drive
                        .free
                        .count()
                        .saturating_sub(u64::from(drive.record.id == id))
                }) >= free)
        };
        let usable = self.drives.values().filter(|drive| {
            drive.writable
                && drive.role() == Role::Active
                && !drive.leaving
                && drive.free.count() > 0
        });
        usable
            .map(|drive| drive.record.id)
            .filter(|&id| spares(id))
            .collect()
    }

    /// Finds a zone for each of `members`. `Err` if the drives that could take them are busy.
    fn plan_job(
        &mut self,
        id: u64,
        members: &[usize],
        drives: &[DriveId],
    ) -> Result<Option<Job>, ()> {
        let segment = self.segments.get(id).expect("a needy segment");
        let (layout, length) = (segment.layout.clone(), segment.length);
        let mut targets: Vec<(usize, ZoneAddress)> = Vec::new();
        let mut is_held_up = false;
        for &member in members {
            let others = layout
                .members
                .iter()
                .enumerate()
                .filter(|&(index, _)| index != member)
                .filter_map(|(_, other)| other.place);
            let taken: BTreeSet<DriveId> = others
                .chain(targets.iter().map(|&(_, place)| place))
                .map(|place| place.drive)
                .collect();
            let fits = drives.iter().map(|id| &self.drives[id]).filter(|drive| {
                !taken.contains(&drive.record.id) && drive.record.zone_bytes >= length
            });
            let (busy, idle): (Vec<&Drive>, Vec<&Drive>) =
                fits.partition(|drive| self.is_destination(drive.record.id));
            let in_domain = |drive: &Drive| {
                taken
                    .iter()
                    .filter_map(|id| self.drives.get(id))
                    .filter(|other| {
                        !drive.record.domain.is_empty()
                            && other.record.domain == drive.record.domain
                    })
                    .count()
            };
            let load = |drive: &Drive| {
                drive
                    .queue
                    .as_ref()
                    .map_or(0, |queue| queue.backlog_bytes() >> 20)
            };
            let best = idle.into_iter().min_by_key(|drive| {
                (
                    drive.slow,
                    in_domain(drive),
                    load(drive),
                    std::cmp::Reverse(drive.free.count()),
                )
            });
            is_held_up |= !busy.is_empty();
            targets.extend(best.and_then(|drive| {
                Some((
                    member,
                    ZoneAddress {
                        drive: drive.record.id,
                        zone: drive.free.aside()?,
                    },
                ))
            }));
        }
        if targets.is_empty() {
            return if is_held_up { Err(()) } else { Ok(None) };
        }
        for (_, place) in &targets {
            self.drives
                .entry(place.drive)
                .and_modify(|drive| drive.free.remove(place.zone));
        }
        self.repair
            .running
            .insert(id, targets.iter().map(|&(_, place)| place).collect());
        self.repair.effort.get_or_insert((Instant::now(), 0));
        Ok(Some(Job::new(self, layout, length, targets)))
    }

    fn next_job(&mut self, running_max: usize) -> Option<Job> {
        if self.segments.unexamined.is_empty()
            || self.repair.running.len() >= running_max
            || !self.can_write_root()
            || self.closing
        {
            return None;
        }
        let (drives, held) = (self.possible_destinations(), self.held_segments());
        let mut held_up = Vec::new();
        let mut job = None;
        while job.is_none()
            && held_up.len() < 64
            && let Some((margin, id)) = self.segments.unexamined.pop_first()
        {
            let segment = self.segments.get(id).expect("a needy segment");
            if self.tails.contains_key(&id) || self.repair.running.contains_key(&id) {
                continue;
            }
            if self.repair.resting.contains(&id) {
                held_up.push((margin, id));
                continue;
            }
            if segment.is_checkpoint || (segment.live_bytes == 0 && !held.contains(&id)) {
                // A new checkpoint takes its place. One in progress sends it back here if need be.
                let staying = self
                    .eligible_drives()
                    .iter()
                    .filter(|drive| drive.role() == Role::Active)
                    .count();
                let would_help = !segment.is_checkpoint
                    || margin < self.shape.m as i8
                    || staying >= self.shape.k;
                if would_help && !self.checkpoints.is_pending() {
                    self.want_checkpoint();
                }
                continue;
            }
            let members = segment.layout.members.iter().enumerate();
            let due: Vec<usize> = members
                .filter(|(_, member)| self.is_due(member, segment.length))
                .map(|(index, _)| index)
                .collect();
            match self.plan_job(id, &due, &drives) {
                Ok(planned) => job = planned,
                Err(()) => held_up.push((margin, id)),
            }
        }
        self.segments.unexamined.extend(held_up);
        // Someone may be waiting for repair to run out of work.
        self.changed |= self.segments.unexamined.is_empty();
        job
    }

    /// Saves what has been rebuilt once there is no more to do, and lets emptied drives go.
    fn conclude_repairs(&mut self) {
        if !self.repair.running.is_empty()
            || !self.segments.unexamined.is_empty()
            || self.checkpoints.is_pending()
            || !self.can_write_root()
        {
            return;
        }
        if self
            .segments
            .limbo_awaits_checkpoint(self.checkpoints.durable)
            || self.checkpoints.unsaved_margin.is_some()
        {
            self.want_checkpoint();
        } else if let Some(id) = self.emptied_drive().filter(|&id| !self.is_still_read(id)) {
            self.drives
                .entry(id)
                .and_modify(|drive| drive.leaving = true);
            self.want_checkpoint();
        } else if self.segments.needy.is_empty() {
            self.repair.effort = None;
        }
    }

    /// A drive that can leave the table now. One does at a time, and k+m always stay.
    fn emptied_drive(&self) -> Option<DriveId> {
        let can_shrink = self.drives.len() > self.shape.width()
            && self.drive_table() == self.checkpoints.drive_table;
        let is_done = |drive: &&Drive| drive.members == 0 && self.is_given_up(drive);
        self.drives
            .values()
            .filter(|_| can_shrink)
            .filter(is_done)
            .min_by_key(|drive| drive.is_present())
            .map(|drive| drive.record.id)
    }

    /// Whether a read of an old copy may yet need a drive that holds no member.
    fn is_still_read(&self, id: DriveId) -> bool {
        self.drives[&id].is_present() && self.segments.is_pinned_on(id)
    }

    /// Whether only readers keep a drive from leaving.
    pub(in crate::store) fn drive_awaits_readers(&self) -> bool {
        self.emptied_drive()
            .is_some_and(|id| self.is_still_read(id))
    }

    /// Whether repair is at work, or will be without anyone's help.
    pub(in crate::store) fn repair_is_active(&self) -> bool {
        let is_closing =
            |&(_, id): &(i8, u64)| self.tails.get(&id).is_some_and(|tail| !tail.accepting);
        let repair = &self.repair;
        let is_working = !repair.running.is_empty()
            || !repair.resting.is_empty()
            || repair.judging
            || self.rescue_is_active()
            || !self.segments.unexamined.is_empty()
            || !self.segments.suspect.is_empty()
            || self.checkpoints.is_pending()
            || self.checkpoints.unsaved_margin.is_some()
            || self
                .segments
                .limbo_awaits_checkpoint(self.checkpoints.durable)
            || self.drive_is_recovering()
            || self.emptied_drive().is_some()
            || (self.cleaner.may_gain() && !self.segments.needy.is_empty())
            || self.segments.needy.iter().any(is_closing);
        is_working && self.has_quorum() && self.checkpoints.stuck.is_none()
    }

    pub(in crate::store) fn rebuild_progress(&self) -> Option<Progress> {
        let left = self.segments.needy_bytes;
        let (since, done) = self.repair.effort.unwrap_or((Instant::now(), 0));
        let is_moving = done > 0 && !self.repair.running.is_empty();
        let remaining_seconds =
            is_moving.then(|| since.elapsed().as_secs_f64() * left as f64 / done as f64);
        (left > 0).then_some(Progress {
            done_bytes: done,
            total_bytes: done + left,
            remaining_seconds,
        })
    }

    /// Ends a job. The members in `rebuilt` are durable in their new zones.
    fn end_job(&mut self, id: u64, rebuilt: &[(usize, ZoneAddress)], length: u64) {
        let exists = self.segments.get(id).is_some();
        let failures = self.repair.failures.remove(&id).unwrap_or(0);
        if exists && rebuilt.is_empty() {
            self.repair.failures.insert(id, failures + 1);
        }
        for place in self.repair.running.remove(&id).unwrap_or_default() {
            match rebuilt
                .iter()
                .find(|(_, new)| *new == place)
                .filter(|_| exists && self.drives.contains_key(&place.drive))
            {
                Some(&(member, _)) => {
                    self.replace_member(id, member, place);
                    self.count("member_rebuilt");
                    self.repair
                        .effort
                        .iter_mut()
                        .for_each(|(_, done)| *done += length);
                    self.checkpoints.bytes_since += length;
                }
                None => self.free_zone(place),
            }
        }
        self.checkpoint_if_due();
        self.changed = true;
    }
}

pub(super) async fn run(shared: Arc<Shared>) {
    let shape = &shared.shape;
    let job_bytes = Walker::burst_bytes(shape) * (3 * shape.k as u64 / 2 + 2);
    loop {
        let job = shared.until(|state| {
            let quarters = if state.repair.clients_active { 1 } else { 4 };
            let running_max = (shared.memory.cap(Use::Read) * quarters / 4 / job_bytes).max(1);
            let job = state
                .next_job(running_max as usize)
                .or_else(|| state.next_balancing_job());
            if job.is_none() {
                state.conclude_repairs();
            }
            job
        });
        let (job, shared) = (job.await, shared.clone());
        shared.clone().tasks.spawn(async move {
            let (id, length) = (job.segment(), job.length);
            let permit = shared
                .memory
                .take(Use::Read, job_bytes, shared.memory.ticket())
                .await;
            let rebuilt = rebuild(&shared, job).await;
            drop(permit);
            let rests = shared.step(|state| {
                state.end_job(id, &rebuilt, length);
                // Drives that spoil what they are given would keep a segment going round.
                let is_damaged = state.segments.get(id).is_some_and(|segment| {
                    (segment.layout.members.iter()).any(|member| member.valid < length)
                });
                (rebuilt.is_empty() || is_damaged) && state.repair.resting.insert(id)
            });
            if rests {
                sleep(Duration::from_secs(1)).await;
                shared.step(|state| {
                    state.repair.resting.remove(&id);
                    state.changed = true;
                    // If it waits for a drive, that drive's return brings it up again.
                    if state
                        .drives
                        .values()
                        .all(|drive| drive.is_present() || drive.is_failed())
                    {
                        state.assess(id);
                    }
                });
            }
        });
    }
}
