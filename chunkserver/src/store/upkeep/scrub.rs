//! Reading every shard, parity included, to find damage while it can still be repaired.

use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use tokio::time::{Instant, timeout};

use super::inspect::inspect_drives;
use crate::queue::Class;
use crate::store::memory::Use;
use crate::store::read::{Seen, Sources, Walker};
use crate::store::shared::Shared;
use crate::store::state::State;
use crate::{Progress, Result, ScrubReport};

#[derive(Default)]
pub(in crate::store) struct ScrubState {
    /// The pass goes on with this segment.
    pub next: u64,
    pub scrubbed_micros: u64,
    /// The pass runs at full speed.
    pub demanded: bool,
    /// How many demanded passes have ended.
    passes: u64,
    /// When the demanded pass began, what it has covered, and the last segment that it takes.
    pass: Option<(Instant, u64, u64)>,
    findings: Findings,
    report: ScrubReport,
}

#[derive(Default)]
pub(in crate::store) struct Findings {
    pub checked_bytes: u64,
    /// Segment, member, how many of its shards are damaged, and how many of those can be rebuilt.
    pub damaged: Vec<(u64, usize, u64, u64)>,
}

impl Findings {
    pub(in crate::store) fn add(&mut self, other: Self) {
        self.checked_bytes += other.checked_bytes;
        self.damaged.extend(other.damaged);
    }
}

impl State {
    /// Starts a full-speed pass unless one is running, and says which it will be.
    pub(in crate::store) fn demand_scrub(&mut self) -> u64 {
        if !std::mem::replace(&mut self.scrub.demanded, true) {
            self.scrub.next = 0;
            self.changed = true;
        }
        self.scrub.passes + 1
    }

    pub(in crate::store) fn scrub_progress(&self) -> Option<Progress> {
        let (since, done, last) = self.scrub.pass.filter(|_| self.scrub.demanded)?;
        let left: u64 = self
            .segments
            .from(self.scrub.next)
            .take_while(|&(id, _)| id <= last)
            .map(|(_, segment)| segment.length * segment.layout.members.len() as u64)
            .sum();
        let remaining_seconds =
            (done > 0).then(|| since.elapsed().as_secs_f64() * left as f64 / done as f64);
        Some(Progress {
            done_bytes: done,
            total_bytes: done + left,
            remaining_seconds,
        })
    }

    /// The report of a pass, once repair has done what it can.
    pub(in crate::store) fn scrub_report(&self, findings: &Findings) -> ScrubReport {
        let is_mended = |id, member: usize| {
            self.segments.get(id).is_none_or(|segment| {
                self.is_sound(&segment.layout.members[member], segment.length)
            })
        };
        // A crash can leave a torn stripe between whole ones. No chunk needs it, and none mends it.
        let has_only_holes = |id| {
            self.segments.get(id).is_some_and(|segment| {
                let mut members = 0..segment.layout.members.len();
                segment.lost_chunks == 0
                    && self.segments.holes.of(id).is_empty()
                    && !segment.is_checkpoint
                    && members.all(|member| is_mended(id, member))
            })
        };
        ScrubReport {
            checked_bytes: findings.checked_bytes,
            damaged_shards: findings
                .damaged
                .iter()
                .map(|&(id, _, damaged, mendable)| {
                    if has_only_holes(id) {
                        mendable
                    } else {
                        damaged
                    }
                })
                .sum(),
            repaired_shards: findings
                .damaged
                .iter()
                .filter(|&&(id, member, ..)| is_mended(id, member))
                .map(|&(.., mendable)| mendable)
                .sum(),
            lost_chunks: self.catalog.lost.iter().cloned().collect(),
        }
    }
}

/// Runs a demanded pass, or joins the one that is running, and waits for its repairs.
pub(in crate::store) async fn scrub(shared: &Arc<Shared>) -> Result<ScrubReport> {
    let pass = shared.step(State::demand_scrub);
    shared
        .while_open(
            shared.until(|state| {
                (state.scrub.passes >= pass).then(|| Ok(state.scrub.report.clone()))
            }),
        )
        .await
}

/// Verifies one segment, and notes what is wrong with it.
pub(in crate::store) async fn scrub_segment(shared: &Arc<Shared>, id: u64) -> Findings {
    let shape = &shared.shape;
    let _permit = shared
        .memory
        .take(
            Use::Read,
            Walker::burst_bytes(shape) * 3 * shape.width() as u64 / 2,
            shared.memory.ticket(),
        )
        .await;
    let found = shared.step(|state| {
        let segment = state.segments.get(id)?;
        let is_unfinished = segment.is_checkpoint && state.checkpoints.is_pending();
        (!is_unfinished).then(|| {
            (
                Sources::new(state, &segment.layout),
                segment.length,
                segment.lost_chunks > 0,
            )
        })
    });
    let mut findings = Findings::default();
    let Some((sources, length, mut is_suspect)) = found else {
        return findings;
    };
    let mut counts = vec![(0, 0); sources.width()];
    let mut first_damage = vec![None; sources.width()];
    let mut walker = Walker::all(shape, sources, 0..length, Class::Background);
    let (mut in_gap, mut holes) = (false, Vec::new());
    while let Some(stripe) = walker.next().await {
        let is_decodable = stripe.is_decodable();
        is_suspect |= !is_decodable;
        // With m drives away `status` claims nothing, and their return may make every stripe whole.
        let absent = stripe
            .seen
            .iter()
            .filter(|&&seen| seen == Seen::Absent)
            .count();
        if !is_decodable && (absent < shape.m || !walker.sources.awaits_drive) {
            holes.push(stripe.range.clone());
        }
        // Blocks without a header, one after another, are taken to be one stripe.
        if std::mem::replace(&mut in_gap, stripe.header.is_none()) && in_gap {
            continue;
        }
        for (member, &seen) in stripe.seen.iter().enumerate() {
            if seen != Seen::Absent {
                findings.checked_bytes += stripe.range.end - stripe.range.start;
            }
            if seen != Seen::Whole {
                tracing::debug!(
                    segment = id,
                    member,
                    offset = stripe.range.start,
                    ?seen,
                    "a scrub found damage"
                );
                counts[member].0 += 1;
                counts[member].1 += u64::from(is_decodable);
            }
            if is_decodable && matches!(seen, Seen::Lacking | Seen::ReadError) {
                first_damage[member].get_or_insert(stripe.range.start);
            }
        }
    }
    shared.step(|state| {
        for (member, offset) in first_damage.into_iter().enumerate() {
            offset.inspect(|&offset| state.note_damage(&walker.sources.layout, member, offset));
        }
        if is_suspect
            && state
                .segments
                .get(id)
                .is_some_and(|segment| segment.is_checkpoint)
        {
            state.want_checkpoint();
        } else if is_suspect {
            state.note_suspect(id);
            holes.into_iter().for_each(|hole| state.note_hole(id, hole));
        }
        state.segments.unscrubbed.remove(&id);
        state.count("segment_scrubbed");
    });
    let damaged = counts
        .into_iter()
        .enumerate()
        .filter(|(_, (damaged, _))| *damaged > 0);
    findings.damaged = damaged
        .map(|(member, (damaged, mendable))| (id, member, damaged, mendable))
        .collect();
    findings
}

pub(super) async fn run(shared: Arc<Shared>) {
    loop {
        let demanded = shared.until(|state| state.scrub.demanded.then_some(()));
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
    let state = shared.state();
    let each = shared.shape.settings.scrub_interval? / (state.segments.len() + 1) as u32;
    Some(
        each.saturating_sub(Duration::from_micros(
            shared
                .shape
                .now_micros()
                .saturating_sub(state.scrub.scrubbed_micros),
        )),
    )
}

async fn scheduled_step(shared: &Arc<Shared>) {
    let started = shared.shape.now_micros();
    let next = shared.step(|state| {
        let mut left = state.segments.from(state.scrub.next);
        left.next().map(|(id, _)| id)
    });
    match next {
        Some(id) => drop(scrub_segment(shared, id).await),
        None => inspect_drives(shared).await,
    }
    shared.step(|state| {
        state.scrub.scrubbed_micros = started;
        if !state.scrub.demanded {
            state.scrub.next = next.map_or(0, |id| id + 1);
        }
    });
    tokio::time::sleep(Duration::from_millis(1)).await;
}

async fn demanded_pass(shared: &Arc<Shared>) {
    let begin = |state: &mut State| {
        state.scrub.pass = Some((Instant::now(), 0, state.segments.last_id));
    };
    shared.step(begin);
    inspect_drives(shared).await;
    shared
        .until(|state| {
            (!state.checkpoints.is_pending() || state.checkpoints.stuck.is_some()).then_some(())
        })
        .await;
    let (ids, at_once) = shared.step(|state| {
        state.seal_all();
        begin(state);
        let ids: Vec<u64> = state
            .segments
            .from(state.scrub.next)
            .map(|(id, _)| id)
            .collect();
        (ids, (state.drives.len() / state.shape.width()).clamp(1, 8))
    });
    let mut scrubs = futures::stream::iter(ids)
        .map(|id| async move { (id, scrub_segment(shared, id).await) })
        .buffered(at_once);
    while let Some((id, findings)) = scrubs.next().await {
        shared.step(|state| {
            let scrub = &mut state.scrub;
            scrub.next = id + 1;
            scrub
                .pass
                .iter_mut()
                .for_each(|(_, done, _)| *done += findings.checked_bytes);
            // Checkpoints save the pass's progress, so reading brings the next one nearer too.
            state.checkpoints.bytes_since += findings.checked_bytes / 16;
            state.scrub.findings.add(findings);
            state.checkpoint_if_due();
        });
    }
    shared
        .until(|state| {
            if state.repair_is_active() {
                return None;
            }
            let report = state.scrub_report(&state.scrub.findings);
            tracing::info!(
                report.checked_bytes,
                report.damaged_shards,
                report.repaired_shards,
                "a scrub has ended"
            );
            state.scrub = ScrubState {
                passes: state.scrub.passes + 1,
                scrubbed_micros: state.shape.now_micros(),
                report,
                ..ScrubState::default()
            };
            state.changed = true;
            Some(())
        })
        .await;
}
