//! The time of day, as a store records it.

use std::time::{Duration, SystemTime};

use tokio::time::Instant;

/// Where a seeded store's clock starts: 2026-01-01.
const SEEDED_START: Duration = Duration::from_secs(1_767_225_600);

pub enum Clock {
    /// The host's clock, with every correction that is made to it.
    Host,
    /// Runs on tokio's time from a fixed date, so that a seed replays exactly.
    Seeded { started: Instant },
}

impl Clock {
    pub fn new(is_seeded: bool) -> Self {
        if is_seeded {
            Self::Seeded {
                started: Instant::now(),
            }
        } else {
            Self::Host
        }
    }

    /// Microseconds since 1970.
    pub fn now_micros(&self) -> u64 {
        let now = match self {
            Self::Host => SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default(),
            Self::Seeded { started } => SEEDED_START + started.elapsed(),
        };
        now.as_micros() as u64
    }
}
