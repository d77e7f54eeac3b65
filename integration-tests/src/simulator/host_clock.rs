//! The host's time of day, which follows virtual time and jumps both ways.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, ensure};
use tokio::time::Instant;

use super::world::World;

const DAY: u64 = 24 * 3600;
/// 2026-01-01.
const START: Duration = Duration::from_secs(1_767_225_600);
/// The longest of these leads back to 1970, like a dead battery.
const JUMP_SECONDS: [u64; 6] = [1, 600, DAY, 60 * DAY, 730 * DAY, 100 * 365 * DAY];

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

/// Now and then sets the clock forward or back, in the runs whose clock goes wrong.
pub(super) fn disturb_clock(world: &World) {
    if !world.config.clock_jumps || world.dice.chance(0.7) {
        return;
    }
    let jump = Duration::from_secs(world.dice.pick(&JUMP_SECONDS));
    let mut state = world.clock.0.lock().unwrap();
    state.jumps += 1;
    if world.dice.chance(0.5) {
        world.log(format_args!("FAULT the clock goes {jump:?} forward"));
        world.count("clock_set_forward");
        state.since_1970 += jump;
    } else {
        world.log(format_args!("FAULT the clock goes {jump:?} back"));
        world.count("clock_set_back");
        state.since_1970 = state.since_1970.saturating_sub(jump);
    }
}
