//! The host's time of day, and the clock that the pool keeps in its roots.

use std::fmt;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::Clocks;
use crate::api::clock::RunningClock;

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

pub struct PoolClock {
    host: HostClock,
    store: Mutex<RunningClock>,
}

impl PoolClock {
    /// The store's clock shows the host's time until it is [set](Self::set).
    pub fn new(host: HostClock) -> Self {
        let now = host.0();
        let store = Mutex::new(RunningClock::start(Clocks {
            host: now,
            store: now,
        }));
        Self { host, store }
    }

    /// It steps, back too, when the host's clock is set.
    pub fn host(&self) -> SystemTime {
        self.host.0()
    }

    pub fn read(&self) -> Clocks {
        self.store.lock().read(self.host())
    }

    pub fn set(&self, store: SystemTime) {
        let host = self.host();
        *self.store.lock() = RunningClock::start(Clocks { host, store });
    }
}
