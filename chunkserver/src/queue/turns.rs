//! Sharing a drive's time between clients and background work, and between reads and writes.

use std::time::Duration;

use super::Class;

/// How long one kind of work keeps a drive that another kind wants, so that both run sequentially.
const SLICE_SECONDS: f64 = 0.05;
/// How long background reads, or background writes, keep a drive that the other kind wants.
const BACKGROUND_RUN: Duration = Duration::from_millis(500);

/// Shares time between a first and a second kind of work while both want it.
#[derive(Default)]
pub(super) struct Balance {
    /// Seconds that the second kind is owed.
    owed: f64,
    second_runs: bool,
    contended: bool,
}

impl Balance {
    pub(super) fn second_goes(&mut self, first_waits: bool, second_waits: bool) -> bool {
        self.contended = first_waits && second_waits;
        self.second_runs = match (self.contended, self.second_runs) {
            (false, _) => second_waits,
            (true, true) => self.owed > -SLICE_SECONDS,
            (true, false) => self.owed > 0.0,
        };
        self.second_runs
    }

    fn charge(&mut self, second: bool, seconds: f64, share: f64) {
        // Time that the second kind takes unopposed counts too, or it would take a whole slice
        // whenever the first paused for a moment.
        if second {
            self.owed = (self.owed - seconds).max(-2.0 * SLICE_SECONDS);
        } else if self.contended {
            self.owed = (self.owed + seconds * share / (1.0 - share).max(0.001)).min(1.0);
        }
    }
}

/// Keeps background work to reads, or to writes, until there are no more or the run is long enough.
#[derive(Default)]
pub(super) struct BackgroundRun {
    is_reading: bool,
    time: Duration,
}

impl BackgroundRun {
    pub(super) fn writes_go(&self, reads_wait: bool, writes_wait: bool) -> bool {
        let is_over = self.time >= BACKGROUND_RUN;
        let wants_writes = if self.is_reading { is_over } else { !is_over };
        !reads_wait || (writes_wait && wants_writes)
    }

    fn charge(&mut self, is_read: bool, time: Duration) {
        if std::mem::replace(&mut self.is_reading, is_read) != is_read {
            self.time = Duration::ZERO;
        }
        self.time += time;
    }
}

/// Whose turn it is.
#[derive(Default)]
pub(super) struct Turns {
    /// Foreground against background.
    pub classes: Balance,
    /// Reads against writes, within the foreground and within the background.
    pub foreground: Balance,
    pub background: BackgroundRun,
    /// Where the last read or write ended.
    pub head: (u32, u64),
    /// What has moved since the last seek.
    pub run_bytes: u64,
}

impl Turns {
    pub(super) fn charge(
        &mut self,
        class: Class,
        is_read: bool,
        time: Duration,
        background_share: f64,
    ) {
        let background = class == Class::Background;
        self.classes
            .charge(background, time.as_secs_f64(), background_share);
        if background {
            self.background.charge(is_read, time);
        } else {
            self.foreground.charge(!is_read, time.as_secs_f64(), 0.5);
        }
    }
}
