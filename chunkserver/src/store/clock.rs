//! The clock that the pool keeps in its roots.

use std::time::SystemTime;

use parking_lot::Mutex;

use crate::Clocks;
use crate::runtime::clock::{HostClock, RunningClock};

pub struct PoolClock {
    host: HostClock,
    store: Mutex<RunningClock>,
}

impl PoolClock {
    /// The store's clock shows the host's time until it is [set](Self::set).
    pub fn new(host: HostClock) -> Self {
        let now = host.now();
        let store = Mutex::new(RunningClock::start(Clocks {
            host: now,
            store: now,
        }));
        Self { host, store }
    }

    /// It steps, back too, when the host's clock is set.
    pub fn host(&self) -> SystemTime {
        self.host.now()
    }

    pub fn read(&self) -> Clocks {
        self.store.lock().read(self.host())
    }

    pub fn set(&self, store: SystemTime) {
        let host = self.host();
        *self.store.lock() = RunningClock::start(Clocks { host, store });
    }
}
