//! Telling a drive that is far behind its peers, or does not answer, from a busy pool.

use std::collections::BTreeMap;
use std::time::Duration;

use tokio::time::Instant;

use crate::DriveId;
use crate::queue::{Condition, Counters, Queue};
use crate::store::drives::{Drive, Drives};
use crate::store::engine::Engine;

/// Drives are compared over windows of this length.
pub const WINDOW: Duration = Duration::from_millis(500);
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

/// What is remembered of one drive's speed.
#[derive(Default)]
struct History {
    last: Counters,
    /// It has completed a request in the last window.
    has_answered: bool,
    /// Of the last window in which the drive moved any bytes.
    sample: Option<Sample>,
    slow_windows: u32,
    slow_until: Option<Instant>,
    relapses: u32,
}

#[derive(Default)]
pub struct SpeedWatch(BTreeMap<DriveId, History>);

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

fn silent_drives(drives: &Drives, silence: Duration) -> Vec<DriveId> {
    let silent = drives.iter().filter(|drive| {
        drive.is_present() && drive.queue().is_some_and(|queue| is_silent(queue, silence))
    });
    silent.map(Drive::id).collect()
}

/// Fails the requests of the drives that have left one unanswered for too long.
fn time_out_overdue(engine: &Engine) {
    let settings = &engine.config().settings;
    for drive in engine.drives().iter() {
        // A missing drive too: one that answers again is read and prepared, and may hang anew.
        let limit = if drive.is_present() {
            settings.io_timeout
        } else {
            settings.prepare_timeout()
        };
        if let Some(queue) = drive
            .queue()
            .filter(|queue| queue.condition() != Condition::Hung && is_silent(queue, limit))
        {
            queue.time_out();
            engine.count("drive_timed_out");
        }
    }
}

impl History {
    /// Measures the drive's work since the last call, if it has moved any bytes.
    fn take_sample(&mut self, drive: &Drive) -> Option<Sample> {
        let now = drive.counters();
        let before = std::mem::replace(&mut self.last, now);
        self.has_answered = now.read_ops + now.write_ops > before.read_ops + before.write_ops;
        let delta = |count: fn(&Counters) -> u64| (count(&now) - count(&before)) as f64;
        let bytes = Some(delta(|c| c.read_bytes + c.write_bytes)).filter(|&bytes| bytes > 0.0)?;
        let rotational = drive.queue()?.info().rotational;
        let seek_bytes = if rotational { 2e6 } else { 0.0 };
        let work = bytes
            + 65536.0 * delta(|c| c.read_ops + c.write_ops + c.flush_ops)
            + seek_bytes * delta(|c| c.seeks + c.flush_ops);
        Some(*self.sample.insert(Sample {
            drive: drive.id(),
            rotational,
            taken: Instant::now(),
            busy: now.busy - before.busy,
            seconds_per_byte: (now.at_work - before.at_work).as_secs_f64() / work,
            write_share: delta(|c| c.write_bytes) / bytes,
        }))
    }
}

impl Sample {
    fn is_behind(&self, recent: &[Self]) -> bool {
        let like = recent.iter().filter(|peer| {
            peer.drive != self.drive
                && peer.rotational == self.rotational
                && (peer.write_share - self.write_share).abs() < 0.3
        });
        let mut peers: Vec<f64> = like.map(|peer| peer.seconds_per_byte).collect();
        peers.sort_by(f64::total_cmp);
        peers.len() >= 2
            && self.busy >= WINDOW / 2
            && self.seconds_per_byte > SLOW_FACTOR * peers[(peers.len() - 1) / 2]
    }
}

impl SpeedWatch {
    /// Judges the window that has just ended. Returns true if so many drives are silent that the
    /// others should show whether they answer.
    pub fn judge_window(&mut self, engine: &mut Engine) -> bool {
        let drives = engine.drives();
        let config = engine.config();
        self.0.retain(|&id, _| drives.get(id).is_some());
        let samples: Vec<Sample> = drives
            .iter()
            .filter_map(|drive| self.history(drive.id()).take_sample(drive))
            .collect();
        if silent_drives(drives, SILENCE.min(config.settings.io_timeout) / 2).len() > config.m() {
            // So many do not fail at once: their shelf or their controller has stalled. The store
            // waits for it, unless the other drives can go on alone.
            if drives.quorum_margin_of(|drive| drive.votes() && self.0[&drive.id()].has_answered)
                >= 0
            {
                time_out_overdue(engine);
            }
            engine.count("controller_stalled");
            return true;
        }
        time_out_overdue(engine);
        for id in silent_drives(drives, SILENCE) {
            // A pause says nothing of a drive's speed, so it is trusted again soon after it answers.
            self.mark_slow(engine, id, 2 * WINDOW);
        }
        let recent = self.0.values().filter_map(|history| history.sample);
        let recent: Vec<Sample> = recent
            .filter(|sample| sample.taken.elapsed() <= SAMPLE_MEMORY)
            .collect();
        for sample in samples {
            let history = self.history(sample.drive);
            history.slow_windows = if sample.is_behind(&recent) {
                history.slow_windows + 1
            } else {
                0
            };
            if history.slow_windows >= SLOW_WINDOWS {
                let probation = PROBATION * (1 << history.relapses.min(5));
                history.relapses += u32::from(history.slow_until.is_none());
                self.mark_slow(engine, sample.drive, probation);
            }
        }
        self.end_probations(engine);
        for (&id, _) in self
            .0
            .iter()
            .filter(|(_, history)| history.slow_until.is_some())
        {
            // The other drives may have had no room when it turned slow.
            if engine.waits_for_drive(id) {
                engine.go_around(id);
            }
        }
        false
    }

    fn history(&mut self, id: DriveId) -> &mut History {
        self.0.entry(id).or_default()
    }

    fn mark_slow(&mut self, engine: &mut Engine, id: DriveId, probation: Duration) {
        let slow_count = self
            .0
            .values()
            .filter(|history| history.slow_until.is_some())
            .count();
        let config = engine.config();
        let slow_until = &mut self.history(id).slow_until;
        let was_slow = slow_until.is_some();
        if !config.settings.avoid_slow_drives || (!was_slow && slow_count >= config.m()) {
            return;
        }
        *slow_until = Some(Instant::now() + probation).max(*slow_until);
        if !was_slow {
            engine.mark_slow(id);
        }
    }

    fn end_probations(&mut self, engine: &mut Engine) {
        for (&id, history) in &mut self.0 {
            if history
                .slow_until
                .take_if(|&mut until| until <= Instant::now())
                .is_some()
            {
                engine.end_probation(id);
            }
        }
    }
}
