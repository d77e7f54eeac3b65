//! One round of the cleaner: its lanes run until none has a victim left, or one has failed.

use std::sync::Arc;

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::backoff::CleanerBackoff;
use super::copier::Copier;
use super::finisher::{Outcome, finish};
use super::policy::Policy;
use super::reader::{BOOKKEEPING_PARTS, Reader};
use crate::runtime::memory::Use;
use crate::store::chunk::Chunk;
use crate::store::engine::Engine;
use crate::store::ids::SegmentId;
use crate::store::shared::Shared;

/// Which chunks a round moves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Goal {
    /// All chunks of the emptiest segments.
    Space,
    /// The exposed chunks of one segment.
    Rescue,
}

/// What the lanes of a round share. Lock it within a step of the engine.
struct Round<'a> {
    goal: Goal,
    policy: &'a mut Policy,
    backoff: &'a mut CleanerBackoff,
    /// The victim that started the round, until the first lane takes it.
    first: Option<SegmentId>,
    has_failed: bool,
    is_over: bool,
}

impl Round<'_> {
    /// A lane's next victim, `Some(None)` at the end of the round, or `None` if it has to wait.
    fn take_victim(&mut self, engine: &mut Engine, lane: usize) -> Option<Option<SegmentId>> {
        if let Some(first) = self.first.take_if(|_| lane == 0) {
            return Some(Some(first));
        }
        // A rescue goes ahead of any more cleaning.
        let goes_on = self.goal == Goal::Space
            && !self.has_failed
            && !self.is_over
            && engine.segment_to_rescue(SegmentId::default()).is_none();
        if let Some(victim) = goes_on
            .then(|| self.policy.next_victim(engine, lane, &engine.headroom()))
            .flatten()
        {
            engine.add_victim(victim, lane);
            return Some(Some(victim));
        }
        self.is_over |= lane == 0 && !engine.moves().has_victims();
        self.is_over.then_some(None)
    }

    fn conclude(
        &mut self,
        engine: &mut Engine,
        Outcome {
            victim,
            is_whole,
            outputs,
        }: Outcome,
    ) -> &'static str {
        let is_done =
            is_whole && (self.goal == Goal::Rescue || engine.index().is_unreferenced(victim));
        if !is_done {
            self.has_failed = true;
            self.policy.avoided.insert(victim);
            self.backoff
                .note_litter(outputs, |id| engine.segments().get(id).is_some());
            return "cleaning_failed";
        }
        if self.goal == Goal::Rescue {
            return "segments_rescued";
        }
        self.backoff.note_freed(&[victim]);
        engine.reports_mut().cleaner = self.backoff.activity();
        "segments_cleaned"
    }
}

/// Runs a round that begins with `first`, which is a victim of lane 0 already. Returns whether
/// all that it tried to move has moved.
pub async fn run_round(
    shared: &Arc<Shared>,
    goal: Goal,
    first: SegmentId,
    policy: &mut Policy,
    backoff: &mut CleanerBackoff,
) -> bool {
    let lanes = if goal == Goal::Space {
        shared.look(|engine| engine.headroom().lanes)
    } else {
        1
    };
    // What is not in a window or a sealed stripe: lists, notes, and each lane's gathered stripe.
    let config = &shared.config;
    let standing_bytes =
        config.memory_budget / BOOKKEEPING_PARTS + (lanes * config.stripe_bytes()) as u64;
    let _standing = shared.memory.overdraw(Use::CleanerWrite, standing_bytes);
    let round = Mutex::new(Round {
        goal,
        policy,
        backoff,
        first: Some(first),
        has_failed: false,
        is_over: false,
    });
    let free_as_it_goes = shared.until(|engine| {
        engine.free_if_needed();
        round.lock().is_over.then_some(())
    });
    let lanes = join_all((0..lanes).map(|lane| run_lane(shared, &round, lane, lanes)));
    tokio::join!(biased; lanes, free_as_it_goes);
    !round.into_inner().has_failed
}

/// Empties one segment in a pool that needs no cleaning, for a benchmark. Returns whether it did.
#[cfg(any(test, feature = "cli"))]
pub async fn clean_segment(shared: &Arc<Shared>, id: SegmentId) -> bool {
    shared.step(|engine| engine.add_victim(id, 0));
    let mut backoff = CleanerBackoff::default();
    run_round(
        shared,
        Goal::Space,
        id,
        &mut Policy::default(),
        &mut backoff,
    )
    .await
}

async fn run_lane(shared: &Arc<Shared>, round: &Mutex<Round<'_>>, lane: usize, lanes: usize) {
    let (to_copier, orders) = mpsc::unbounded_channel();
    let (to_finisher, moves) = mpsc::channel(2);
    let goal = round.lock().goal;
    let read = async {
        let mut reader = Reader::new(shared, lanes, to_copier);
        while let Some(victim) = shared
            .until(|engine| round.lock().take_victim(engine, lane))
            .await
        {
            let is_wanted = |engine: &Engine, chunk: &Chunk| {
                goal == Goal::Space || engine.is_exposed_in(chunk, victim)
            };
            reader
                .read(victim, is_wanted, || shared.look(Engine::is_closing))
                .await;
        }
    };
    let copy = Copier::new(shared, lane, to_finisher).run(orders);
    let conclude =
        |engine: &mut Engine, outcome| shared.events.count(round.lock().conclude(engine, outcome));
    tokio::join!(biased; read, copy, finish(shared, moves, conclude));
}
