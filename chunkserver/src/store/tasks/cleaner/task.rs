//! When the cleaner works, and what it does when it cannot.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{sleep, timeout};

use super::backoff::CleanerBackoff;
use super::policy::Policy;
use super::round::{Goal, run_round};
use crate::runtime::worker::Worker;
use crate::store::engine::{CleanerActivity, Engine, RescueActivity};
use crate::store::ids::SegmentId;
use crate::store::shared::Shared;

/// The pause after a failure, if nothing changes sooner.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// The pause after a rescue that failed, and when cleaning is hopeless and nobody waits for it.
const LONG_PAUSE: Duration = Duration::from_secs(60);

enum Plan {
    /// Runs a round that begins with this victim.
    Round(Goal, SegmentId),
    /// Waits for the checkpoint that frees dead segments. These are some of them.
    Free(Vec<SegmentId>),
    /// Writers wait, and there is nothing to clean.
    Starved,
}

struct Cleaner {
    shared: Arc<Shared>,
    worker: Worker,
    policy: Policy,
    backoff: CleanerBackoff,
    /// The next rescue begins with this segment, so that one that fails holds up no other.
    rescue_from: SegmentId,
}

pub async fn run(shared: Arc<Shared>, worker: Worker) {
    let mut cleaner = Cleaner {
        shared: shared.clone(),
        worker: worker.clone(),
        policy: Policy::default(),
        backoff: CleanerBackoff::default(),
        rescue_from: SegmentId::default(),
    };
    loop {
        let plan = shared.until(|engine| {
            let plan = cleaner.plan(engine);
            engine.reports_mut().cleaner = plan
                .as_ref()
                .map_or(CleanerActivity::Resting, |_| cleaner.backoff.activity());
            if plan.is_none() && engine.reports().rescue != RescueActivity::Resting {
                worker.clear_failure();
            }
            plan
        });
        let plan = plan.await;
        let _round = worker.begin();
        match plan {
            Plan::Round(Goal::Rescue, segment) => cleaner.rescue(segment).await,
            Plan::Round(Goal::Space, victim) => cleaner.clean(victim).await,
            Plan::Free(dead) => cleaner.free(&dead).await,
            Plan::Starved => {
                worker.fail("writers wait for space, and no segment is worth cleaning");
                cleaner.back_off(true).await;
            }
        }
    }
}

impl Cleaner {
    fn plan(&mut self, engine: &mut Engine) -> Option<Plan> {
        engine.release_leftovers_if_in_the_way();
        let headroom = engine.headroom();
        let has_room = headroom.space.has_room_for_clients();
        if has_room {
            engine.end_spill_wait();
            self.policy.has_one_lane = false;
        }
        if let Some(segment) = engine.segment_to_rescue(self.rescue_from) {
            engine.reports_mut().rescue = RescueActivity::Running;
            engine.add_victim(segment, 0);
            return Some(Plan::Round(Goal::Rescue, segment));
        } else if !engine.can_clean() {
            return None;
        }
        // An idle cleaner frees a little earlier, since no further victim would share the root.
        let is_freeing =
            headroom.space.free <= headroom.low_segments + 1 && engine.free_dead_segments();
        if let Some(victim) = self.policy.next_victim(engine, 0, &headroom) {
            engine.add_victim(victim, 0);
            return Some(Plan::Round(Goal::Space, victim));
        } else if is_freeing || (engine.has_converted_segment() && engine.free_dead_segments()) {
            return Some(Plan::Free(engine.dead_segments().take(64).collect()));
        }
        (!has_room && engine.uploads().wait_for_space()).then_some(Plan::Starved)
    }

    /// Returns whether all that the round tried to move has moved.
    async fn run_round(&mut self, goal: Goal, first: SegmentId) -> bool {
        let round = run_round(
            &self.shared,
            goal,
            first,
            &mut self.policy,
            &mut self.backoff,
        );
        let is_done = round.await;
        match goal {
            _ if is_done => self.worker.clear_failure(),
            Goal::Space => self.worker.fail("a segment could not be emptied"),
            Goal::Rescue => self
                .worker
                .fail("chunks in damaged stripes were not copied"),
        }
        is_done
    }

    async fn clean(&mut self, first: SegmentId) {
        if self.run_round(Goal::Space, first).await {
            self.policy.avoided.clear();
        } else {
            self.back_off(false).await;
        }
    }

    async fn free(&mut self, dead: &[SegmentId]) {
        let before = self.shared.look(|engine| engine.checkpoints().durable());
        let is_saved = self.shared.until(|engine| match engine.checkpoints() {
            checkpoints if checkpoints.durable() > before || !checkpoints.is_pending() => {
                Some(true)
            }
            checkpoints => checkpoints.stuck().map(|_| false),
        });
        if is_saved.await {
            self.backoff.note_freed(dead);
        } else {
            self.worker.fail("no checkpoint frees the dead segments");
            self.back_off(false).await;
        }
    }

    async fn rescue(&mut self, segment: SegmentId) {
        let is_done = self.run_round(Goal::Rescue, segment).await;
        self.rescue_from = segment.next();
        if is_done {
            return self.shared.step(|engine| {
                // The loss check drops the holes that no chunk is left in.
                engine.note_suspect(segment);
                engine.reports_mut().rescue = RescueActivity::Ready;
            });
        }
        self.shared
            .step(|engine| engine.reports_mut().rescue = RescueActivity::Resting);
        let shared = self.shared.clone();
        self.shared.tasks.spawn(async move {
            sleep(LONG_PAUSE).await;
            shared.step(|engine| engine.reports_mut().rescue = RescueActivity::Ready);
        });
    }

    /// Helps the writers that wait, and pauses. A round that has failed is no reason to fail them
    /// until several have, unless there was nothing to clean at all: the cleaner `is_starved`.
    async fn back_off(&mut self, is_starved: bool) {
        self.backoff.note_failure();
        let activity = self.backoff.activity();
        let outlook = |engine: &Engine| {
            (
                engine.awaited_state(),
                engine.space().free,
                engine.index().unreferenced_count(),
            )
        };
        let (is_awaited, before) = self.shared.step(|engine| {
            engine.reports_mut().cleaner = activity;
            engine.relieve_starvation(is_starved || activity.is_stuck());
            (engine.uploads().wait_for_space(), outlook(engine))
        });
        self.policy.has_one_lane |= is_awaited;
        sleep(Duration::from_millis(5)).await;
        let pause = if activity.may_gain() || is_awaited {
            RETRY_PAUSE
        } else {
            LONG_PAUSE
        };
        let _ = timeout(
            pause,
            self.shared.wait_for(|engine| outlook(engine) != before),
        )
        .await;
    }
}
