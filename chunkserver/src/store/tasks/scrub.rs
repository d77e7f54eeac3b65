//! Verifying all segments, on a schedule or on demand, to find damage while it can be repaired.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::time::{sleep, timeout};

use super::inspect::inspect_drives;
use super::verify::{Findings, verify_segment};
use crate::store::engine::{Engine, ScrubPosition};
use crate::store::ids::SegmentId;
use crate::store::pool::Segment;
use crate::store::shared::Shared;
use crate::{Result, ScrubReport};

/// One step adds up the sizes of this many segments.
const SUMMED_SEGMENTS_MAX: usize = 4096;

/// Runs a demanded pass, or joins the one that is running, and waits for its repairs.
pub async fn scrub(shared: &Arc<Shared>) -> Result<ScrubReport> {
    let pass = shared.step(|engine| engine.reports_mut().demand_scrub());
    let report = |engine: &mut Engine| {
        let reports = engine.reports();
        (reports.scrubs_ended >= pass).then(|| Ok(reports.last_scrub.clone()))
    };
    let report = shared.while_open(shared.until(report)).await?;
    Ok(Arc::unwrap_or_clone(report))
}

pub async fn run(shared: Arc<Shared>) {
    loop {
        let demanded = shared.wait_for(|engine| engine.reports().scrub.demanded);
        let wait = time_to_next(&shared).map_or(Duration::from_secs(86_400), |wait| {
            wait.min(Duration::from_secs(3600))
        });
        if timeout(wait, demanded).await.is_ok() {
            demanded_pass(&shared).await;
        } else if time_to_next(&shared) == Some(Duration::ZERO) {
            scheduled_step(&shared).await;
        }
    }
}

/// The schedule spreads the segments, and the drives' inspection, evenly over the interval.
fn time_to_next(shared: &Shared) -> Option<Duration> {
    let (segments, position) =
        shared.look(|engine| (engine.pool().segment_count(), engine.reports().scrub));
    let each = shared.config.settings.scrub_interval? / (segments + 1) as u32;
    let since = shared
        .config
        .now_micros()
        .saturating_sub(position.stepped_micros);
    Some(each.saturating_sub(Duration::from_micros(since)))
}

/// The first segment from `first` on.
pub fn next_segment(shared: &Shared, first: SegmentId) -> Option<SegmentId> {
    shared.look(|engine| engine.pool().segments_from(first).next().map(Segment::id))
}

async fn scheduled_step(shared: &Arc<Shared>) {
    let started = shared.config.now_micros();
    let next = next_segment(shared, shared.look(|engine| engine.reports().scrub.next));
    match next {
        Some(id) => drop(verify_segment(shared, id).await),
        None => inspect_drives(shared).await,
    }
    shared.step(|engine| {
        let position = &mut engine.reports_mut().scrub;
        position.stepped_micros = started;
        if !position.demanded {
            position.next = next.map(SegmentId::next).unwrap_or_default();
        }
    });
    sleep(Duration::from_millis(1)).await;
}

/// What the members of the segments from `first` to `last` hold.
async fn stored_bytes(shared: &Shared, mut first: SegmentId, last: SegmentId) -> u64 {
    let mut total = 0;
    loop {
        let end = shared.look(|engine| {
            let segments = engine
                .pool()
                .segments_from(first)
                .take_while(|segment| segment.id() <= last);
            let segments = segments.take(SUMMED_SEGMENTS_MAX);
            segments
                .inspect(|segment| {
                    total += segment.length() * segment.layout().members.len() as u64
                })
                .last()
                .map(Segment::id)
        });
        let Some(end) = end else { return total };
        first = end.next();
        tokio::task::yield_now().await;
    }
}

async fn demanded_pass(shared: &Arc<Shared>) {
    let set_progress = async || {
        let (first, last) =
            shared.look(|engine| (engine.reports().scrub.next, engine.pool().last_segment_id()));
        let left_bytes = stored_bytes(shared, first, last).await;
        shared
            .step(|engine| engine.reports_mut().scrubbed = Some((Default::default(), left_bytes)));
        (first, last)
    };
    set_progress().await;
    inspect_drives(shared).await;
    shared
        .wait_for(|engine| {
            !engine.checkpoints().is_pending() || engine.checkpoints().stuck().is_some()
        })
        .await;
    shared.step(Engine::seal_all);
    let (first, last) = set_progress().await;

    let at_once =
        shared.look(|engine| (engine.pool().drives().count() / shared.config.width()).clamp(1, 8));
    let ids = std::iter::successors(next_segment(shared, first), |id| {
        next_segment(shared, id.next())
    });
    let verified = futures::stream::iter(ids.take_while(|&id| id <= last))
        .map(|id| async move { (id, verify_segment(shared, id).await) });
    let (mut verified, mut all) = (verified.buffered(at_once), Findings::default());
    while let Some((id, findings)) = verified.next().await {
        let bytes = findings.checked_bytes;
        all.add(findings);
        shared.step(|engine| {
            let reports = engine.reports_mut();
            reports.scrub.next = id.next();
            if let Some((effort, left_bytes)) = &mut reports.scrubbed {
                effort.done_bytes += bytes;
                *left_bytes = left_bytes.saturating_sub(bytes);
            }
            // Checkpoints save the pass's progress, so reading brings the next one nearer too.
            engine.count_towards_checkpoint(bytes / 16);
        });
    }
    shared.step(|engine| {
        engine
            .reports_mut()
            .scrubbed
            .iter_mut()
            .for_each(|(_, left_bytes)| *left_bytes = 0)
    });
    shared.wait_for(|engine| !engine.repair_is_active()).await;
    let report = all.report(shared).await;
    tracing::info!(
        report.checked_bytes,
        report.damaged_shards,
        report.repaired_shards,
        "a scrub has ended"
    );
    shared.step(|engine| {
        let reports = engine.reports_mut();
        reports.scrub = ScrubPosition {
            stepped_micros: shared.config.now_micros(),
            ..ScrubPosition::default()
        };
        (reports.scrubbed, reports.last_scrub) = (None, Arc::new(report));
        reports.scrubs_ended += 1;
    });
}
