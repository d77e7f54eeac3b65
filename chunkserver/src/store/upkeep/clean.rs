//! The cleaner: when it runs, which segments it empties, and what it does when it cannot.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::rescue::{Rescue, rescue};
use super::setbacks::Setbacks;
use super::{checkpoint, moves};
use crate::format::Entry;
use crate::store::shared::Shared;
use crate::store::state::{Blocked, State, Writer};
use crate::{Error, ErrorKind};

/// While nobody waits, only segments emptier than this are worth the drives' time.
const IDLE_LIVE_SHARE_MAX: f64 = 0.9;

#[derive(Default)]
pub(in crate::store) struct CleanerState {
    pub waiting_writers: usize,
    /// A spill found no space. Its upload may be waiting for memory, and so not be counted above.
    spill_waits: bool,
    /// How often it has told the waiting writers that no space will come.
    pub surrenders: u64,
    /// The segments that the current batch has written to.
    pub outputs: BTreeSet<u64>,
    /// The batch's notes whose stripes are sealed, each with its segment.
    pub notes: Vec<(u64, Entry)>,
    /// A stripe of the batch fell.
    pub failed: bool,
    /// The last batch did not empty these, so the next tries others, and fewer.
    stubborn: BTreeSet<u64>,
    pub busy: bool,
    pub(super) setbacks: Setbacks,
    pub cleaned_bytes: u64,
    pub(super) rescue: Rescue,
    /// The last segment of the rescue that failed last. The next begins after it.
    pub(super) rescue_after: Option<u64>,
}

impl CleanerState {
    /// Whether it is at work, and not just failing at the same segments again.
    pub(super) fn may_gain(&self) -> bool {
        self.busy && !self.setbacks.is_hopeless()
    }

    pub(super) fn is_stuck(&self) -> bool {
        self.busy && self.setbacks.is_stuck()
    }

    pub(in crate::store) fn is_awaited(&self) -> bool {
        self.waiting_writers > 0 || self.spill_waits
    }
}

enum Plan {
    Rest,
    /// Empties these segments, of which there may be none, then frees the dead by a checkpoint.
    Clean(BTreeSet<u64>),
    /// Copies the exposed chunks out of these segments.
    Rescue(BTreeSet<u64>),
    /// Writers wait, and there is nothing to clean.
    Starved,
}

impl State {
    pub(in crate::store) fn cleaner_must_make_room<T>(&mut self, spill: &Result<T, Blocked>) {
        if matches!(spill, Err(Blocked::Space)) {
            self.changed |= !std::mem::replace(&mut self.cleaner.spill_waits, true);
        }
    }

    fn plan_cleaning(&mut self) -> Plan {
        let (free, floor, reserve) = (
            self.free_segments(),
            self.client_floor(),
            self.cleaner_reserve(),
        );
        let is_pressed = free <= floor;
        self.cleaner.spill_waits &= is_pressed && !self.writers.is_empty();
        if let Some(segments) = self.segments_to_rescue() {
            self.cleaner.rescue = Rescue::Running;
            return Plan::Rescue(segments);
        }
        if free > floor + reserve / 2 || self.closing || !self.can_write_root() {
            return Plan::Rest;
        }
        let held = self.held_segments();
        let settled = self
            .segments
            .iter()
            .filter(|(id, segment)| !segment.is_checkpoint && !held.contains(id));
        let dead = self.dead_segments().len() as u64;
        let payload = self.segment_payload_bytes();
        let live_max = if is_pressed {
            self.worth_cleaning_bytes()
        } else {
            (payload as f64 * IDLE_LIVE_SHARE_MAX) as u64
        };
        let can_copy = self.eligible_drives().len() >= self.shape.min_write_shards;
        let worth = settled.filter(|(id, segment)| {
            can_copy
                && (1..live_max).contains(&segment.live_bytes)
                && segment.lost_chunks == 0
                && !self.segments.suspect.contains(id)
        });
        let mut candidates: Vec<_> = worth
            .map(|(id, segment)| (segment.live_bytes, id, segment.lifetime))
            .collect();
        let stubborn = &self.cleaner.stubborn;
        candidates.sort_unstable_by_key(|&(live, id, _)| (stubborn.contains(&id), live, id));
        candidates.truncate(if stubborn.is_empty() {
            usize::MAX
        } else {
            stubborn.len().div_ceil(2)
        });

        // Each lifetime's copies may open a segment of their own, and must fit what is free.
        let room = free.saturating_sub(self.checkpoint_reserve()).max(1);
        // One is kept in hand, in case a failing drive closes a segment early.
        let room = if room > 2 { room - 1 } else { room };
        let mut wanted_bytes = (floor + reserve + 1).saturating_sub(free + dead) * payload;
        let mut copied = std::collections::BTreeMap::new();
        let mut victims = BTreeSet::new();
        for (live, id, lifetime) in candidates {
            *copied.entry(lifetime).or_insert(0) += live;
            if wanted_bytes == 0
                || copied
                    .values()
                    .map(|bytes| bytes.div_ceil(payload))
                    .sum::<u64>()
                    > room
            {
                break;
            }
            wanted_bytes = wanted_bytes.saturating_sub(payload - live);
            victims.insert(id);
        }
        if dead > 0
            || !victims.is_empty()
            || self
                .segments
                .limbo_awaits_checkpoint(self.checkpoints.durable)
        {
            Plan::Clean(victims)
        } else if self.cleaner.is_awaited() && is_pressed {
            Plan::Starved
        } else {
            Plan::Rest
        }
    }

    /// Does what is left when nothing can be cleaned: closes open segments so that they can be,
    /// then aborts the uploads in the way, and at last fails the writers. A batch that has failed is no
    /// reason for that until smaller ones have too.
    fn relieve_starvation(&mut self, batch_failed: bool) {
        if self.free_segments() > self.client_floor() || !self.cleaner.is_awaited() {
            return;
        }
        let log_tails = self.tails_where(|tail| tail.lane.is_log() || !tail.accepting);
        log_tails.iter().for_each(|&id| self.close_and_flush(id));
        self.want_all_durable();
        self.release_limbo();
        let stall_timeout = self.shape.settings.stall_timeout;
        let mut holders: Vec<_> = self
            .writers
            .values_mut()
            .filter(|writer| !writer.extents.is_empty())
            .collect();
        // Staging that is locked belongs to an upload that is running.
        let idle = |writer: &Writer| writer.staging.try_lock().map(|staging| staging.idle_since);
        let is_stalled = |writer: &Writer| {
            idle(writer)
                .flatten()
                .is_some_and(|since| since.elapsed() >= stall_timeout)
        };
        let may_finish = |writer: &Writer| idle(writer) != Some(None);
        let is_quiet = log_tails.is_empty()
            && !self.segments.has_limbo()
            && !self.checkpoints.is_pending()
            && self.segments.suspect.is_empty()
            && (!batch_failed || self.cleaner.is_stuck());
        let (victim, error) = if let Some(stalled) =
            holders.iter().position(|writer| is_stalled(writer))
        {
            let message =
                "the upload stalled while others waited for the space that it held; start it again";
            (
                holders.swap_remove(stalled),
                Error::new(ErrorKind::Aborted, message),
            )
        } else if !is_quiet || holders.iter().any(|writer| may_finish(writer)) {
            return;
        } else if let Some(youngest) = holders.pop() {
            let message = "the pool is too full for this write: an old version keeps its space \
                           until the new one is whole; delete chunks, or add a drive";
            (youngest, Error::new(ErrorKind::PoolFull, message))
        } else {
            let error = Error::new(
                ErrorKind::PoolFull,
                "the pool is full: cleaning can free no more space; delete chunks, or add a drive",
            );
            self.writers
                .values_mut()
                .filter(|writer| writer.waits_for_space)
                .for_each(|writer| writer.failure = Some(error.clone()));
            (
                self.cleaner.surrenders,
                self.cleaner.spill_waits,
                self.changed,
            ) = (self.cleaner.surrenders + 1, false, true);
            return self.count("cleaner_surrendered");
        };
        victim.failure = Some(error);
        victim.extents.clear();
        self.count("upload_aborted");
        self.changed = true;
    }
}

/// Runs one round. Returns the segments that it has freed, unless a part of it failed.
async fn clean(shared: &Arc<Shared>, victims: BTreeSet<u64>) -> Option<Vec<u64>> {
    let emptied = victims.is_empty() || moves::empty(shared, victims.clone()).await;
    let dead = shared.step(|state| {
        state.cleaner.stubborn = if emptied { BTreeSet::new() } else { victims };
        state.dead_segments()
    });
    let is_saved = (emptied || !dead.is_empty()) && checkpoint(shared).await.is_ok();
    (is_saved && emptied).then_some(dead)
}

pub(super) async fn run(shared: Arc<Shared>) {
    loop {
        let plan = shared.until(|state| {
            let plan = state.plan_cleaning();
            let is_busy = !matches!(plan, Plan::Rest);
            state.changed |= std::mem::replace(&mut state.cleaner.busy, is_busy) != is_busy;
            is_busy.then_some(plan)
        });
        let plan = plan.await;
        let is_batch = matches!(plan, Plan::Clean(_));
        let freed = match plan {
            Plan::Clean(victims) => clean(&shared, victims).await,
            Plan::Rescue(segments) => {
                rescue(&shared, segments).await;
                continue;
            }
            Plan::Starved | Plan::Rest => None,
        };
        let is_hopeless = shared.step(|state| {
            let cleaner = &mut state.cleaner;
            match &freed {
                Some(freed) => cleaner.setbacks.note_success(freed),
                None => state.changed |= cleaner.setbacks.note_failure(),
            }
            !cleaner.may_gain() && !cleaner.is_awaited()
        });
        if freed.is_none() {
            shared.step(|state| state.relieve_starvation(is_batch));
            sleep(Duration::from_millis(5)).await;
            let pause = Duration::from_millis(if is_hopeless { 60_000 } else { 250 });
            let _ = timeout(pause, shared.changed.notified()).await;
        }
    }
}
