//! Measuring how long the engine's lock is held, for the benchmarks of scale.

use std::time::Duration;

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

/// The processor time of this thread. Unlike the time of day, other programs do not add to it.
pub fn cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime)
        .try_into()
        .expect("a time that is not negative")
}

/// Raises `longest` to its own lifetime, unless that is `None`.
pub struct HoldTimer<'a> {
    longest: &'a Mutex<Option<Duration>>,
    started: Duration,
}

impl<'a> HoldTimer<'a> {
    pub fn start(longest: &'a Mutex<Option<Duration>>) -> Option<Self> {
        longest.lock().map(|_| Self {
            longest,
            started: cpu_time(),
        })
    }
}

impl Drop for HoldTimer<'_> {
    fn drop(&mut self) {
        if let Some(longest) = &mut *self.longest.lock() {
            *longest = (cpu_time() - self.started).max(*longest);
        }
    }
}
