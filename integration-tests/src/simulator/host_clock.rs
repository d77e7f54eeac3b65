//! The host's time of day, which follows virtual time and jumps both ways.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use tokio::time::Instant;

/// 2026-01-01.
const START: Duration = Duration::from_secs(1_767_225_600);

#[derive(Clone)]
pub(super) struct HostClock(Arc<Mutex<State>>);

struct State {
    since_1970: Duration,
    /// When it was last read, in the virtual time of the present runtime.
    read_at: Option<Instant>,
    jumps: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Reading {
    pub time: SystemTime,
    jumps: u64,
}

impl HostClock {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State {
            since_1970: START,
            read_at: None,
            jumps: 0,
        })))
    }

    /// Stops the clock until its next reading. Each runtime has a virtual time of its own.
    pub fn stop(&self) {
        self.0.lock().unwrap().read_at = None;
    }

    pub fn read(&self) -> Reading {
        let mut state = self.0.lock().unwrap();
        let now = Instant::now();
        let elapsed = now - state.read_at.replace(now).unwrap_or(now);
        state.since_1970 += Duration::from_micros(elapsed.as_micros() as u64);
        Reading {
            time: UNIX_EPOCH + state.since_1970,
            jumps: state.jumps,
        }
    }

    /// Sets the time since 1970 to what `change` makes of it.
    pub fn jump(&self, change: impl FnOnce(Duration) -> Duration) {
        let mut state = self.0.lock().unwrap();
        state.jumps += 1;
        state.since_1970 = change(state.since_1970);
    }

    /// Checks the date of a write that began at `start`, unless the clock has jumped since.
    pub fn check_date(&self, start: Reading, modified: SystemTime) -> Result<()> {
        let end = self.read();
        let span = start.time..=end.time;
        ensure!(
            start.jumps != end.jumps || span.contains(&modified),
            "a write within {span:?} is dated {modified:?}"
        );
        Ok(())
    }
}
