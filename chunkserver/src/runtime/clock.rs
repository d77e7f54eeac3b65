//! The host's time of day, and the store's clock while a server runs.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use tokio::time::Instant;

use crate::Clocks;

/// A gap of less than a day closes by one part in this many of the time that passes.
const CORRECTION_PARTS: u32 = 10;
/// Where the host's clock of a seeded store starts: 2026-01-01.
const SEEDED_START: Duration = Duration::from_secs(1_767_225_600);

#[derive(Clone)]
pub struct HostClock(pub Arc<dyn Fn() -> SystemTime + Send + Sync>);

impl fmt::Debug for HostClock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("HostClock")
    }
}

impl HostClock {
    /// It steps, back too, when the host's clock is set.
    pub fn now(&self) -> SystemTime {
        self.0()
    }

    /// The real clock. For a seeded store it is tokio's time from a fixed date, so that the seed
    /// replays exactly.
    pub fn new(is_seeded: bool) -> Self {
        let started = Instant::now();
        Self(if is_seeded {
            Arc::new(move || SystemTime::UNIX_EPOCH + SEEDED_START + started.elapsed())
        } else {
            Arc::new(SystemTime::now)
        })
    }
}

/// The store's clock while a server runs. It follows monotonic time.
#[derive(Clone, Copy, Debug)]
pub(crate) struct RunningClock {
    last: Clocks,
    last_read: Instant,
}

impl RunningClock {
    pub fn start(clocks: Clocks) -> Self {
        Self {
            last: clocks,
            last_read: Instant::now(),
        }
    }

    /// Both clocks, now that the host's says `host`.
    pub fn read(&mut self, host: SystemTime) -> Clocks {
        let instant = Instant::now();
        let elapsed = instant - self.last_read;
        let mut now = Clocks {
            host,
            store: self.last.store + elapsed,
        };
        // Only a gap that was there at the last reading too has lasted for all of `elapsed`.
        let is_host_ahead = now.host > now.store;
        if self.last.agree() && now.agree() && is_host_ahead == (self.last.host > self.last.store) {
            let correction = (elapsed / CORRECTION_PARTS)
                .min(now.gap())
                .min(self.last.gap());
            if is_host_ahead {
                now.store += correction;
            } else {
                now.store -= correction;
            }
        }
        self.last = now;
        self.last_read = instant;
        now
    }
}

#[cfg(test)]
mod tests {
    use std::time::UNIX_EPOCH;

    use super::*;

    const HOUR: i64 = 3600;

    fn at(seconds: i64) -> SystemTime {
        UNIX_EPOCH + Duration::from_secs((1_800_000_000 + seconds) as u64)
    }

    /// The gap after 10 hours without a reading, in which it went from `first` to `last`.
    async fn gap_after_ten_hours(first: i64, last: i64) -> i64 {
        let mut clock = RunningClock::start(Clocks {
            host: at(first),
            store: at(0),
        });
        tokio::time::advance(Duration::from_secs(10 * HOUR as u64)).await;
        clock.read(at(10 * HOUR + last)).gap_seconds() as i64
    }

    #[tokio::test(start_paused = true)]
    async fn a_small_gap_closes_by_a_tenth_of_the_time_and_a_large_one_stays() {
        for sign in [1, -1] {
            for (gap, left) in [(HOUR / 2, 0), (3 * HOUR, 2 * HOUR), (24 * HOUR, 24 * HOUR)] {
                let found = gap_after_ten_hours(sign * gap, sign * gap).await;
                assert_eq!(found, sign * left, "from {gap}");
            }
        }
    }

    #[tokio::test(start_paused = true)]
    async fn the_time_before_the_host_was_set_corrects_nothing() {
        for first in [0, -HOUR, 48 * HOUR] {
            assert_eq!(gap_after_ten_hours(first, 5 * HOUR).await, 5 * HOUR);
        }
    }
}
