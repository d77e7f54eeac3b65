//! The store's clock, which a wrong date on the host cannot move far.

use std::fmt;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Serialize, Serializer};
use tokio::time::Instant;

use super::Advice;

/// Clocks that differ by this much stay apart until an operator says which is right.
const GAP_MAX: Duration = Duration::from_secs(24 * 3600);
/// A smaller gap closes by one part in this many of the time that passes.
const CORRECTION_PARTS: u32 = 10;
/// The last second of the year 9999, after which a date cannot be written.
const LAST_DATE: Duration = Duration::from_secs(253_402_300_799);

/// The time by a server's host, and by the clock that its pool or cluster keeps.
///
/// S3's locks end and its objects expire by the earlier of the two.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Clocks {
    /// The host's time of day. JSON has it in RFC 3339.
    #[serde(serialize_with = "serialize_date")]
    pub host: SystemTime,
    /// The store's clock, which counts only the time during which a server runs.
    #[serde(serialize_with = "serialize_date")]
    pub store: SystemTime,
}

fn serialize_date<S: Serializer>(time: &SystemTime, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.serialize_str(&date(*time))
}

/// A time in RFC 3339, to the second.
pub(crate) fn date(time: SystemTime) -> String {
    let time = time.clamp(UNIX_EPOCH, UNIX_EPOCH + LAST_DATE);
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Microseconds since 1970, or 0 for an earlier time.
pub(crate) fn to_micros(time: SystemTime) -> u64 {
    let since = time.duration_since(UNIX_EPOCH).unwrap_or_default();
    since.as_micros() as u64
}

pub(crate) fn from_micros(micros: u64) -> SystemTime {
    UNIX_EPOCH + Duration::from_micros(micros)
}

impl fmt::Display for Clocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "host's clock   {}", date(self.host))?;
        write!(f, "store's clock  {}", date(self.store))
    }
}

impl Clocks {
    /// How far the host's clock is ahead of the store's. It is negative if the host is behind.
    pub fn gap_seconds(self) -> f64 {
        match self.host.duration_since(self.store) {
            Ok(ahead) => ahead.as_secs_f64(),
            Err(behind) => -behind.duration().as_secs_f64(),
        }
    }

    fn gap(self) -> Duration {
        let ahead = self.host.duration_since(self.store);
        ahead.unwrap_or_else(|behind| behind.duration())
    }

    /// Whether they differ by less than a day, so that the gap closes by itself.
    pub fn agree(self) -> bool {
        self.gap() < GAP_MAX
    }

    /// What to do if they do not agree. `host_name` says whose clock `host` is.
    pub(crate) fn advice(self, host_name: &str) -> Option<Advice> {
        let effect = if self.host > self.store {
            "locks end and objects expire only by the store's"
        } else {
            "new objects are dated by the store's"
        };
        (!self.agree()).then(|| Advice {
            subject: "clock".into(),
            problem: format!(
                "the clock of {host_name} says {} and the store's says {}, so {effect}",
                date(self.host),
                date(self.store)
            ),
            action: "correct the host's clock; if it is right, as after a long stop, run \
                `chunkserver clock --accept`"
                .into(),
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
