//! The cluster's clock. The catalog keeps it, and one gateway at a time moves it on.
//!
//! A gateway counts the time since it first saw the saved value, and adds that only if the value is
//! still the same. So no span of time is counted twice, however many gateways run.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::catalog::{Catalog, WrongHost};
use crate::api::clock::{from_micros, to_micros};
use crate::runtime::clock::{HostClock, RunningClock};
use crate::{Advice, Clocks, Result};

const SAVE_INTERVAL: Duration = Duration::from_secs(10);
/// Advice names a gateway with a wrong clock for this long after it last said so.
const WRONG_HOST_SHOWN: Duration = Duration::from_secs(30);

pub struct ClusterClock {
    catalog: Arc<dyn Catalog>,
    host: HostClock,
    seen: Mutex<Seen>,
    /// Keeps a reading of the catalog from undoing a later `set`.
    turn: tokio::sync::Mutex<()>,
}

struct Seen {
    /// What the catalog held, and when this process first saw that.
    saved: Option<SystemTime>,
    since: Instant,
    running: RunningClock,
    wrong_host: Option<WrongHost>,
}

impl Seen {
    fn new(host: &HostClock, saved: Option<SystemTime>) -> Self {
        let host = host.now();
        let store = saved.unwrap_or(host);
        Self {
            saved,
            since: Instant::now(),
            running: RunningClock::start(Clocks { host, store }),
            wrong_host: None,
        }
    }

    /// The host with a wrong clock, if the saved clock has moved on by less than `age` since it was noted.
    fn wrong_host_within(&self, age: Duration) -> Option<&WrongHost> {
        let saved = self.saved?;
        (self.wrong_host.as_ref()).filter(|host| saved < host.clocks.store + age)
    }
}

pub fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into()
}

/// The catalog keeps whole microseconds.
fn as_saved(time: SystemTime) -> SystemTime {
    from_micros(to_micros(time))
}

impl ClusterClock {
    pub async fn load(catalog: Arc<dyn Catalog>, host: HostClock) -> Result<Self> {
        let clock = Self {
            catalog,
            seen: Mutex::new(Seen::new(&host, None)),
            host,
            turn: tokio::sync::Mutex::default(),
        };
        clock.refresh().await?;
        Ok(clock)
    }

    pub fn read(&self) -> Clocks {
        self.seen.lock().running.read(self.host.now())
    }

    /// Takes over what other gateways have saved.
    pub async fn refresh(&self) -> Result<()> {
        let _turn = self.turn.lock().await;
        let saved = self.catalog.clock().await?;
        let mut seen = self.seen.lock();
        if seen.saved != saved.time {
            *seen = Seen::new(&self.host, saved.time);
        }
        seen.wrong_host = saved.wrong_host;
        Ok(())
    }

    /// Saves the clock if no gateway has for a while, and tells the others if this host's is wrong.
    pub async fn save_if_due(&self) -> Result<()> {
        let _turn = self.turn.lock().await;
        let clocks = self.read();
        let saved = self.seen.lock().saved;
        let is_due = saved.is_none() || self.seen.lock().since.elapsed() >= SAVE_INTERVAL;
        let is_noted = self.seen.lock().wrong_host_within(SAVE_INTERVAL).is_some();
        let time = as_saved(clocks.store);
        if is_due && self.catalog.advance_clock(saved, time).await? {
            *self.seen.lock() = Seen::new(&self.host, Some(time));
        }
        if !clocks.agree() && !is_noted {
            self.catalog
                .note_wrong_clock(&host_name(), clocks.host)
                .await?;
        }
        Ok(())
    }

    pub async fn set(&self, time: SystemTime) -> Result<()> {
        let _turn = self.turn.lock().await;
        let time = as_saved(time);
        self.catalog.set_clock(time).await?;
        *self.seen.lock() = Seen::new(&self.host, Some(time));
        Ok(())
    }

    /// Names a gateway whose clock is wrong, or else this host if its clock is.
    pub fn advice(&self) -> Option<Advice> {
        let own = self.read();
        match self.seen.lock().wrong_host_within(WRONG_HOST_SHOWN) {
            Some(WrongHost { name, clocks }) => clocks.advice(&format!("the gateway on {name:?}")),
            None => own.advice("this host"),
        }
    }
}
