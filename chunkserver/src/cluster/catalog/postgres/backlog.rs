//! Keeping the statements that seal a record within their time.

use std::time::Duration;

use crate::cluster::catalog::SLICE_ROWS;

const SLICE_ROWS_MIN: usize = 100;
/// Clients' changes wait while a slice is read, so it should take no longer than this.
const SLICE_TIME: Duration = Duration::from_millis(500);
/// Up to this lag, a seal gets the time of any other statement.
const USUAL_LAG_MAX: Duration = Duration::from_secs(5);

pub struct Backlog {
    /// As of the last report.
    pub lag: Duration,
    /// The most rows of each table that the next slice has.
    pub slice_rows: usize,
}

impl Default for Backlog {
    fn default() -> Self {
        Self {
            lag: Duration::ZERO,
            slice_rows: SLICE_ROWS / 4,
        }
    }
}

impl Backlog {
    /// A record takes the whole outbox. One that is too large for the usual time gets more with each try.
    pub fn extra_time(&self) -> Option<Duration> {
        Some(self.lag).filter(|lag| *lag > USUAL_LAG_MAX)
    }

    /// Sizes the next slice. It has as many rows as there were `changes`, so that a snapshot keeps up with them.
    pub fn note_slice(&mut self, time: Duration, changes: usize) {
        if time > SLICE_TIME {
            self.slice_rows /= 2;
        } else if time < SLICE_TIME / 2 {
            self.slice_rows *= 2;
        }
        self.slice_rows = (self.slice_rows.max(changes)).clamp(SLICE_ROWS_MIN, SLICE_ROWS);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slices_fit_their_time_on_slow_and_on_quick_storage() {
        for (micros_a_row, changes, rows) in [(1000, 0, 312), (1000, 900, 900), (10, 0, 5000)] {
            let mut backlog = Backlog::default();
            for _ in 0..10 {
                let time = Duration::from_micros(micros_a_row * backlog.slice_rows as u64);
                backlog.note_slice(time, changes);
            }
            assert_eq!(backlog.slice_rows, rows);
        }
    }
}
