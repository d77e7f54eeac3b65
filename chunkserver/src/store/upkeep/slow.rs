//! Telling a drive that is far behind its peers, or does not answer, from a busy pool.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::Instant;

use crate::DriveId;
use crate::queue::{Condition, Counters, Fault, Queue};
use crate::store::state::State;

/// Drives are compared over windows of this length.
pub(super) const WINDOW: Duration = Duration::from_millis(500);
/// A drive is slow if the same work takes it this many times as long as its peers,
const SLOW_FACTOR: f64 = 4.0;
/// for this many windows in a row, in which it is busy at least half the time.
const SLOW_WINDOWS: u32 = 2;
/// A peer that has gone idle is compared by its last work for this long. Writers that wait for a
/// slow drive leave all the others idle.
const SAMPLE_MEMORY: Duration = Duration::from_secs(5);
/// It is slow too if it leaves a request unanswered for this long while its peers answer.
const SILENCE: Duration = Duration::from_secs(2);
/// A slow drive is tried again after this long, doubled for each relapse.
const PROBATION: Duration = Duration::from_secs(30);
/// Errors count against a drive for this long.
const ERROR_MEMORY: Duration = Duration::from_secs(600);

/// What is remembered of a drive's behaviour.
#[derive(Default)]
pub(in crate::store) struct Watch {
    last: Counters,
    /// Of the last window in which it moved any bytes.
    sample: Option<Sample>,
    slow_windows: u32,
    slow_until: Option<Instant>,
    relapses: u32,
    errors: VecDeque<Instant>,
    pub(super) reviving: bool,
    /// It has been found again, and is being prepared.
    pub(super) is_returning: bool,
    pub(super) was_given_up: bool,
}

impl Watch {
    pub(in crate::store) fn note_fault(&mut self, fault: &Fault) {
        if matches!(fault, Fault::Io(_) | Fault::TimedOut) {
            self.errors.push_back(Instant::now());
        }
    }

    pub(in crate::store) fn errors_within(&self, time: Duration) -> usize {
        self.errors
            .iter()
            .rev()
            .take_while(|at| at.elapsed() <= time)
            .count()
    }

    /// How often it has lately failed a write or timed out.
    pub(super) fn recent_errors(&mut self) -> usize {
        while self
            .errors
            .pop_front_if(|at| at.elapsed() > ERROR_MEMORY)
            .is_some()
        {}
        self.errors.len()
    }
}

/// One drive's work in one window.
#[derive(Clone, Copy)]
struct Sample {
    drive: DriveId,
    taken: Instant,
    busy: Duration,
    seconds_per_byte: f64,
    /// Writes cost some drives far more than reads, so only like is compared with like.
    write_share: f64,
    rotational: bool,
}

fn is_silent(queue: &Queue, silence: Duration) -> bool {
    queue.silence().is_some_and(|so_far| so_far >= silence)
}

impl State {
    fn samples(&mut self) -> Vec<Sample> {
        let samples = self.drives.iter_mut().filter_map(|(&id, drive)| {
            let now = drive.counters();
            let before = std::mem::replace(&mut drive.watch.last, now);
            let delta = |count: fn(&Counters) -> u64| (count(&now) - count(&before)) as f64;
            let bytes = delta(|c| c.read_bytes + c.write_bytes);
            let rotational = drive.queue.as_ref()?.info().rotational;
            let seek_bytes = if rotational { 2e6 } else { 0.0 };
            let work = bytes
                + 65536.0 * delta(|c| c.read_ops + c.write_ops + c.flush_ops)
                + seek_bytes * delta(|c| c.seeks + c.flush_ops);
            let spent = now.at_work - before.at_work;
            let sample = (bytes > 0.0).then(|| Sample {
                drive: id,
                rotational,
                taken: Instant::now(),
                busy: now.busy - before.busy,
                seconds_per_byte: spent.as_secs_f64() / work,
                write_share: delta(|c| c.write_bytes) / bytes,
            })?;
            Some(*drive.watch.sample.insert(sample))
        });
        samples.collect()
    }

    fn silent_drives(&self, silence: Duration) -> Vec<DriveId> {
        let is_silent = |queue| is_silent(queue, silence);
        self.drives
            .iter()
            .filter(|(_, drive)| drive.is_present() && drive.queue.as_ref().is_some_and(is_silent))
            .map(|(&id, _)| id)
            .collect()
    }

    /// Judges the window that has just ended.
    pub(super) fn watch_drives(&mut self) {
        let samples = self.samples();
        let io_timeout = self.shape.settings.io_timeout;
        if self.silent_drives(SILENCE.min(io_timeout) / 2).len() > self.shape.m {
            // So many do not fail at once. Their controller has stalled, and will come back.
            return self.count("controller_stalled");
        }
        // A missing drive too: one that answers again is read and prepared, and may hang anew.
        let overdue = self.drives.values().filter_map(|drive| {
            let limit = match drive.is_present() {
                true => io_timeout,
                false => self.shape.settings.prepare_timeout(),
            };
            let is_overdue =
                |queue: &Queue| queue.condition() != Condition::Hung && is_silent(queue, limit);
            drive.queue.clone().filter(is_overdue)
        });
        let overdue: Vec<Queue> = overdue.collect();
        for queue in overdue {
            queue.time_out();
            self.count("drive_timed_out");
        }
        for id in self.silent_drives(SILENCE) {
            // A pause says nothing of its speed, so it is trusted again soon after it answers.
            self.mark_slow(id, 2 * WINDOW);
        }
        let recent: Vec<Sample> = (self.drives.values())
            .filter_map(|drive| drive.watch.sample)
            .filter(|sample| sample.taken.elapsed() <= SAMPLE_MEMORY)
            .collect();
        for sample in &samples {
            let like = recent.iter().filter(|peer| {
                peer.drive != sample.drive
                    && peer.rotational == sample.rotational
                    && (peer.write_share - sample.write_share).abs() < 0.3
            });
            let mut peers: Vec<f64> = like.map(|peer| peer.seconds_per_byte).collect();
            peers.sort_by(f64::total_cmp);
            let is_behind = peers.len() >= 2
                && sample.busy >= WINDOW / 2
                && sample.seconds_per_byte > SLOW_FACTOR * peers[(peers.len() - 1) / 2];
            let watch = &mut self
                .drives
                .get_mut(&sample.drive)
                .expect("just sampled")
                .watch;
            watch.slow_windows = if is_behind { watch.slow_windows + 1 } else { 0 };
            if watch.slow_windows >= SLOW_WINDOWS {
                let probation = PROBATION * (1 << watch.relapses.min(5));
                watch.relapses += u32::from(watch.slow_until.is_none());
                self.mark_slow(sample.drive, probation);
            }
        }
        self.end_probations();
    }

    fn mark_slow(&mut self, id: DriveId, probation: Duration) {
        let slow_count = self.drives.values().filter(|drive| drive.slow).count();
        let drive = self.drives.get_mut(&id).expect("a watched drive");
        if !self.shape.settings.avoid_slow_drives || (!drive.slow && slow_count >= self.shape.m) {
            return;
        }
        drive.watch.slow_until = drive.watch.slow_until.max(Some(Instant::now() + probation));
        if std::mem::replace(&mut drive.slow, true) {
            return;
        }
        tracing::warn!(drive = id, path = ?drive.name, "a drive is far behind its peers; going around it");
        self.count("drive_slow");
        self.changed = true;
        // One that is being prepared has no writes to end, and would have to start that again.
        let drive = &self.drives[&id];
        let Some(queue) = drive.queue.clone().filter(|_| drive.writable) else {
            return;
        };
        let others = |tail: &crate::store::state::Tail| {
            tail.live_writers()
                .filter(|writer| writer.queue().name() != queue.name())
                .count()
        };
        let is_needed = self
            .eligible_drives()
            .iter()
            .any(|drive| drive.record.id == id)
            || self.tails.values().any(|tail| {
                tail.durable < tail.end
                    && others(tail) < tail.shards_min.min(tail.live_writers().count())
            })
            || self.quorum_margin() < 1;
        if !is_needed {
            queue.end_writes();
            self.progress();
        }
    }

    fn end_probations(&mut self) {
        let mut recovered = false;
        for drive in self.drives.values_mut() {
            if drive
                .watch
                .slow_until
                .take_if(|&mut until| until <= Instant::now())
                .is_some()
            {
                drive.slow = false;
                recovered = true;
            }
        }
        if recovered {
            self.close_short_tails();
            self.changed = true;
        }
    }
}
