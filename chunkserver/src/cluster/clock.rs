//! The cluster's clock. The catalog keeps it, and one gateway at a time moves it on.
//!
//! A gateway counts the time since it first saw the saved value, and adds that only if the value is
//! still the same. So no span of time is counted twice, however many gateways run.

use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::catalog::Catalog;
use super::node::away;
use crate::api::clock::{from_micros, to_micros};
use crate::runtime::clock::RunningClock;
use crate::{Advice, Clocks, Result};

const SAVE_INTERVAL: Duration = Duration::from_secs(10);
/// Advice names a gateway with a wrong clock for this long after it last said so.
const STRAY_SHOWN: Duration = Duration::from_secs(30);

const READ: &str = "select * from clock";
const ADVANCE: &str =
    "update clock set micros = $1 where micros is not distinct from $2 returning micros";
const SET: &str = "update clock set micros = $1, stray_name = null";
const NOTE_STRAY: &str =
    "update clock set stray_name = $1, stray_host_micros = $2, stray_micros = micros";

pub struct ClusterClock {
    seen: Mutex<Seen>,
    /// Keeps a reading of the catalog from undoing a later `set`.
    turn: tokio::sync::Mutex<()>,
}

struct Seen {
    /// What the catalog held, and when this process first saw that.
    saved_micros: Option<i64>,
    since: Instant,
    running: RunningClock,
    stray: Option<Stray>,
}

/// A gateway whose host disagrees with the store's clock.
struct Stray {
    name: String,
    clocks: Clocks,
}

impl Seen {
    fn new(saved_micros: Option<i64>) -> Self {
        let host = SystemTime::now();
        let store = saved_micros.map_or(host, |micros| from_micros(micros as u64));
        Self {
            saved_micros,
            since: Instant::now(),
            running: RunningClock::start(Clocks { host, store }),
            stray: None,
        }
    }

    /// The stray gateway, if the saved clock has moved on by less than `age` since it was noted.
    fn stray_within(&self, age: Duration) -> Option<&Stray> {
        let saved = from_micros(self.saved_micros? as u64);
        (self.stray.as_ref()).filter(|stray| saved < stray.clocks.store + age)
    }
}

impl ClusterClock {
    pub async fn load(catalog: &Catalog) -> Result<Self> {
        let clock = Self {
            seen: Mutex::new(Seen::new(None)),
            turn: tokio::sync::Mutex::default(),
        };
        clock.refresh(catalog).await?;
        Ok(clock)
    }

    pub fn read(&self) -> Clocks {
        self.seen.lock().running.read(SystemTime::now())
    }

    /// Takes over what other gateways have saved.
    pub async fn refresh(&self, catalog: &Catalog) -> Result<()> {
        let _turn = self.turn.lock().await;
        let rows = catalog.run(READ, &[]).await?;
        let row = rows
            .first()
            .ok_or_else(|| away("the catalog has no clock; is it being restored?".into()))?;
        let time = |column| Some(from_micros(row.get::<_, Option<i64>>(column)? as u64));
        let stray = || {
            let clocks = Clocks {
                host: time("stray_host_micros")?,
                store: time("stray_micros")?,
            };
            let name = row.get::<_, Option<String>>("stray_name")?;
            Some(Stray { name, clocks })
        };
        let mut seen = self.seen.lock();
        if seen.saved_micros != row.get("micros") {
            *seen = Seen::new(row.get("micros"));
        }
        seen.stray = stray();
        Ok(())
    }

    /// Saves the clock if no gateway has for a while, and tells the others if this host's is wrong.
    pub async fn save_if_due(&self, catalog: &Catalog) -> Result<()> {
        let _turn = self.turn.lock().await;
        let clocks = self.read();
        let (saved_micros, is_due, is_stray_noted) = {
            let seen = self.seen.lock();
            let is_due = seen.saved_micros.is_none() || seen.since.elapsed() >= SAVE_INTERVAL;
            let is_noted = seen.stray_within(SAVE_INTERVAL).is_some();
            (seen.saved_micros, is_due, is_noted)
        };
        if is_due {
            let micros = to_micros(clocks.store) as i64;
            let rows = catalog.run(ADVANCE, &[&micros, &saved_micros]).await?;
            if !rows.is_empty() {
                *self.seen.lock() = Seen::new(Some(micros));
            }
        }
        if !clocks.agree() && !is_stray_noted {
            let host_micros = to_micros(clocks.host) as i64;
            let system = rustix::system::uname();
            let name = system.nodename().to_string_lossy();
            catalog.run(NOTE_STRAY, &[&name, &host_micros]).await?;
        }
        Ok(())
    }

    pub async fn set(&self, catalog: &Catalog, time: SystemTime) -> Result<()> {
        let _turn = self.turn.lock().await;
        let micros = to_micros(time) as i64;
        catalog.run(SET, &[&micros]).await?;
        *self.seen.lock() = Seen::new(Some(micros));
        Ok(())
    }

    /// Names a gateway whose clock is wrong, or else this host if its clock is.
    pub fn advice(&self) -> Option<Advice> {
        let own = self.read();
        match self.seen.lock().stray_within(STRAY_SHOWN) {
            Some(Stray { name, clocks }) => clocks.advice(&format!("the gateway on {name:?}")),
            None => own.advice("this host"),
        }
    }
}
