//! Verifying all segments, on a schedule or on demand, to find damage while it can be repaired.

use std::ops::RangeInclusive;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use futures::{FutureExt, StreamExt};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::inspect::inspect_drives;
use super::verify::{Verified, verify_memory_bytes, verify_segment};
use crate::queue::Queue;
use crate::runtime::worker::Worker;
use crate::store::drives::Drive;
use crate::store::engine::{Engine, ScrubPosition};
use crate::store::ids::SegmentId;
use crate::store::segments::Segment;
use crate::store::shared::Shared;
use crate::{Result, ScrubReport};

/// One step adds up the sizes of this many segments.
const SUMMED_SEGMENTS_MAX: usize = 4096;
/// A scheduled pass aims to take this much of the interval, which leaves it time to catch up.
const PASS_PERCENT: u64 = 90;
/// An idle pool scrubs this many times in each interval, and lets its drives rest in between.
const BURSTS: u32 = 30;
/// A pass reads ahead with at most one part in this many of the memory budget.
const BUDGET_PARTS: u64 = 3;
/// A crash undoes at most this much of a pass, even if nothing else causes a checkpoint.
const SAVE_PERIOD_MAX: Duration = Duration::from_secs(600);
/// Passes that run back to back pause this long.
const PAUSE_MIN: Duration = Duration::from_millis(10);

/// Runs a demanded pass, or joins the one that is running, and waits for its repairs.
pub async fn scrub(shared: &Arc<Shared>) -> Result<ScrubReport> {
    let pass = shared.step(|engine| engine.reports_mut().demand_scrub());
    let report = |engine: &mut Engine| {
        let reports = engine.reports();
        (reports.scrubs_ended >= pass)
            .then_some(reports.last_scrub.clone()?)
            .map(Ok)
    };
    let report = shared.while_open(shared.until(report)).await?;
    Arc::unwrap_or_clone(report)
}

pub async fn run(shared: Arc<Shared>, worker: Worker) {
    loop {
        tokio::select! {
            biased;
            () = shared.wait_for(|engine| engine.reports().scrub.demanded) => demanded_pass(&shared, &worker).await,
            () = scheduled_pass(&shared, &worker) => {}
        }
    }
}

/// The first segment from `first` on.
pub fn next_segment(shared: &Shared, first: SegmentId) -> Option<SegmentId> {
    shared.look(|engine| engine.segments().iter_from(first).next().map(Segment::id))
}

fn position(shared: &Shared) -> ScrubPosition {
    shared.look(|engine| engine.reports().scrub)
}

/// Begins a pass over the segments that there are now, unless one is under way. Returns the first
/// and the last of those that it has yet to verify.
fn begin_pass(shared: &Arc<Shared>) -> RangeInclusive<SegmentId> {
    let now = shared.config.now_micros();
    shared.step(|engine| {
        let newest = engine.segments().last_id();
        let position = &mut engine.reports_mut().scrub;
        if position.last.is_none() {
            position.next = SegmentId::default();
            position.began_micros = now;
            position.stepped_micros = now;
        }
        // If the clock has been set back, the pass keeps the time that it has used up.
        let set_back = position.stepped_micros.saturating_sub(now);
        position.began_micros = position.began_micros.saturating_sub(set_back);
        position.stepped_micros -= set_back;
        position.next..=*position.last.get_or_insert(newest)
    })
}

fn end_pass(engine: &mut Engine) {
    let now = engine.config().now_micros();
    let position = &mut engine.reports_mut().scrub;
    position.last = None;
    position.ended_micros = Some(now);
    engine.want_checkpoint();
}

/// How many segments there are in a range, and what their members hold.
async fn measure(shared: &Shared, range: &RangeInclusive<SegmentId>) -> (u64, u64) {
    let mut first = *range.start();
    let mut count = 0;
    let mut bytes = 0;
    loop {
        let end = shared.look(|engine| {
            let segments = engine.segments().iter_from(first);
            let segments = segments.take_while(|segment| range.contains(&segment.id()));
            let counted = segments.take(SUMMED_SEGMENTS_MAX).inspect(|segment| {
                count += 1;
                bytes += segment.length() * segment.layout().members.len() as u64;
            });
            counted.last().map(Segment::id)
        });
        let Some(end) = end else {
            return (count, bytes);
        };
        first = end.next();
        tokio::task::yield_now().await;
    }
}

/// Verifies the segments of a range, each once its `turn` has come. If turns come quickly, that is
/// enough at once to keep all drives busy.
async fn verify_range<Turn: Future<Output = ()>>(
    shared: &Arc<Shared>,
    worker: &Worker,
    range: RangeInclusive<SegmentId>,
    mut turn: impl FnMut() -> Turn,
    mut take: impl FnMut(&mut Engine, Verified),
) {
    let config = &shared.config;
    let by_drives = shared
        .look(|engine| engine.drives().count())
        .div_ceil(config.width());
    let by_memory =
        (config.memory_budget / BUDGET_PARTS / shared.look(verify_memory_bytes)) as usize;
    let ids = std::iter::successors(next_segment(shared, *range.start()), |id| {
        next_segment(shared, id.next())
    });
    let due = futures::stream::iter(ids.take_while(|id| range.contains(id)))
        .then(|id| turn().map(move |()| id));
    // Each runs in a task of its own, so that its CRCs can take another core.
    let results = due.map(|id| {
        let own = shared.clone();
        let worker = worker.clone();
        let task = shared.tasks.spawn(async move {
            let _round = worker.begin();
            verify_segment(&own, id).await
        });
        AbortOnDropHandle::new(task)
            .map(move |verified| (id, verified.ok().flatten().unwrap_or_default()))
    });
    let mut results = pin!(results.buffered(by_drives.min(by_memory).max(1)));
    let save_period = config
        .settings
        .scrub_interval
        .map_or(SAVE_PERIOD_MAX, |interval| {
            (interval / 8).min(SAVE_PERIOD_MAX)
        });
    let mut saved = Instant::now();
    while let Some((id, verified)) = results.next().await {
        shared.step(|engine| {
            let position = &mut engine.reports_mut().scrub;
            position.next = id.next();
            position.stepped_micros = config.now_micros();
            // Checkpoints save the pass's progress, so reading brings the next one nearer too.
            engine.count_towards_checkpoint(verified.checked_bytes / 16);
            if saved.elapsed() >= save_period {
                saved = Instant::now();
                engine.want_checkpoint();
            }
            take(engine, verified);
        });
    }
}

/// Sleeps until a time of day that is at most `longest` away. The clock may be set meanwhile.
/// Returns whether that time was still to come.
async fn sleep_until_micros(shared: &Shared, due_micros: u64, longest: Duration) -> bool {
    let started = Instant::now();
    let is_early = due_micros > shared.config.now_micros();
    loop {
        let by_clock = Duration::from_micros(due_micros.saturating_sub(shared.config.now_micros()));
        match by_clock.min(longest.saturating_sub(started.elapsed())) {
            Duration::ZERO => return is_early,
            left => sleep(left.min(Duration::from_secs(3600))).await,
        }
    }
}

/// Whether clients keep the drives spinning anyway.
fn is_in_use(engine: &Engine) -> bool {
    let mut queues = engine.drives().iter().filter_map(Drive::queue);
    engine.reports().clients_active && !queues.any(Queue::is_in_standby)
}

/// The pace of a scheduled pass.
struct Pace<'a> {
    shared: &'a Shared,
    /// The time between two turns.
    step: Duration,
    /// An idle pool rests this long, and then takes all the turns that it has saved up.
    rest: Duration,
    saved_turns: AtomicU64,
}

impl Pace<'_> {
    /// Waits for the turn that is due at a time of day.
    async fn await_turn(&self, due_micros: u64) {
        let take_saved = |turns: u64| turns.checked_sub(1);
        if self
            .saved_turns
            .fetch_update(Ordering::Relaxed, Ordering::Relaxed, take_saved)
            .is_ok()
            || !sleep_until_micros(self.shared, due_micros, self.step).await
        {
            return;
        }
        let began = Instant::now();
        let _ = timeout(
            self.rest.saturating_sub(self.step),
            self.shared.wait_for(is_in_use),
        )
        .await;
        let saved = began.elapsed().as_micros() / self.step.as_micros().max(1);
        self.saved_turns.store(saved as u64, Ordering::Relaxed);
    }
}

/// Spreads the segments, and the drives' inspection, over most of the interval: evenly while the
/// pool is in use, and otherwise in bursts. A pass that has fallen behind does not pause.
async fn scheduled_pass(shared: &Arc<Shared>, worker: &Worker) {
    let Some(interval) = shared.config.settings.scrub_interval else {
        return std::future::pending().await;
    };
    let interval_micros = u64::try_from(interval.as_micros()).unwrap_or(u64::MAX);
    if let ScrubPosition {
        last: None,
        ended_micros: Some(_),
        began_micros,
        ..
    } = position(shared)
    {
        sleep(PAUSE_MIN).await;
        sleep_until_micros(
            shared,
            began_micros.saturating_add(interval_micros),
            interval,
        )
        .await;
    }
    let range = begin_pass(shared);
    let (segments, _) = measure(shared, &range).await;
    let ScrubPosition {
        began_micros,
        stepped_micros,
        ..
    } = position(shared);
    let end_micros = began_micros.saturating_add(interval_micros / 100 * PASS_PERCENT);
    let mut due_micros = stepped_micros;
    let step_micros = end_micros.saturating_sub(due_micros) / (segments + 1);
    let pace = Pace {
        shared,
        step: Duration::from_micros(step_micros),
        rest: interval / BURSTS,
        saved_turns: AtomicU64::new(0),
    };
    let mut turn = || {
        due_micros = due_micros.saturating_add(step_micros);
        pace.await_turn(due_micros)
    };
    verify_range(shared, worker, range, &mut turn, |_, _| {}).await;
    turn().await;
    let _round = worker.begin();

    inspect_drives(shared).await;
    shared.step(|engine| {
        // A demand that has just come has begun its own pass.
        if !engine.reports().scrub.demanded {
            end_pass(engine);
        }
    });
}

async fn demanded_pass(shared: &Arc<Shared>, worker: &Worker) {
    let _round = worker.begin();

    let show_progress = async |range: &RangeInclusive<SegmentId>| {
        let (_, left_bytes) = measure(shared, range).await;
        shared
            .step(|engine| engine.reports_mut().scrubbed = Some((Default::default(), left_bytes)));
    };
    show_progress(&(SegmentId::default()..=SegmentId(u64::MAX))).await;
    inspect_drives(shared).await;
    shared
        .wait_for(|engine| {
            !engine.checkpoints().is_pending() || engine.checkpoints().stuck().is_some()
        })
        .await;
    shared.step(Engine::seal_all);
    let range = begin_pass(shared);
    show_progress(&range).await;

    let mut all = Verified::default();
    let take = |engine: &mut Engine, verified: Verified| {
        if let Some((effort, left_bytes)) = &mut engine.reports_mut().scrubbed {
            effort.done_bytes += verified.checked_bytes;
            *left_bytes = left_bytes.saturating_sub(verified.checked_bytes);
        }
        all.add(verified);
    };
    verify_range(shared, worker, range, || async {}, take).await;
    shared.step(|engine| {
        let scrubbed = engine.reports_mut().scrubbed.iter_mut();
        scrubbed.for_each(|(_, left_bytes)| *left_bytes = 0)
    });
    shared.wait_for(|engine| !engine.repair_is_active()).await;
    let report = all.report(shared).await;
    match &report {
        Ok(report) => tracing::info!(
            report.checked_bytes,
            report.damaged_shards,
            report.repaired_shards,
            "a scrub has ended"
        ),
        Err(error) => tracing::warn!(%error, "a scrub cannot list the lost chunks"),
    }
    shared.step(|engine| {
        end_pass(engine);
        let reports = engine.reports_mut();
        reports.scrubbed = None;
        reports.last_scrub = Some(Arc::new(report));
        reports.scrub.demanded = false;
        reports.scrubs_ended += 1;
    });
}
