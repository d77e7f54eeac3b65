//! The network between gateways, nodes and the catalog, and what is wrong with it.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::Duration;

use chunkserver::{Error, ErrorKind, Result};
use rand::{RngExt, SeedableRng};
use rand_xoshiro::Xoshiro256PlusPlus;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout_at};

/// A connection that carries nothing for this long breaks.
const SILENCE_MAX: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum End {
    /// Each start of a gateway has a new number.
    Gateway(u64),
    Node(usize),
    Catalog,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Trouble {
    /// Messages wait, and arrive afterwards however late that is.
    Paused,
    /// Messages wait, until their connection breaks.
    Cut,
    Refused,
    /// One message in five breaks its connection.
    Lossy,
    Slow,
}

#[derive(Clone)]
pub struct Switchboard(Arc<Inner>);

struct Inner {
    state: Mutex<State>,
    trouble_ended: Notify,
}

struct State {
    rng: Xoshiro256PlusPlus,
    /// Each is at all links of one end, or only at its link to another.
    troubles: BTreeMap<u64, (Trouble, End, Option<End>)>,
    last_trouble: u64,
    refuses_records: bool,
    trace: DefaultHasher,
}

/// Its trouble ends when this is dropped.
pub struct Troubled(Switchboard, u64);

impl Switchboard {
    pub fn new(seed: u64) -> Self {
        let state = State {
            rng: Xoshiro256PlusPlus::seed_from_u64(seed),
            troubles: BTreeMap::new(),
            last_trouble: 0,
            refuses_records: false,
            trace: DefaultHasher::new(),
        };
        Self(Arc::new(Inner {
            state: Mutex::new(state),
            trouble_ended: Notify::new(),
        }))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().expect("nothing panics under this lock")
    }

    /// A hash of the ends of every message, in order.
    pub fn trace_hash(&self) -> u64 {
        self.state().trace.finish()
    }

    pub fn cause(&self, trouble: Trouble, at: End, toward: Option<End>) -> Troubled {
        let mut state = self.state();
        state.last_trouble += 1;
        let id = state.last_trouble;
        state.troubles.insert(id, (trouble, at, toward));
        Troubled(self.clone(), id)
    }

    /// Lets nodes take everything but records of the catalog's log, or ends that.
    pub fn refuse_records(&self, refuses: bool) {
        self.state().refuses_records = refuses;
    }

    pub fn refuses_records(&self) -> bool {
        self.state().refuses_records
    }

    fn has(&self, wanted: Trouble, ends: [End; 2]) -> bool {
        self.state().troubles.values().any(|(trouble, at, toward)| {
            *trouble == wanted
                && ends.contains(at)
                && toward.is_none_or(|other| ends.contains(&other))
        })
    }

    /// Carries one message, in either direction.
    pub async fn cross(&self, ends: [End; 2]) -> Result<()> {
        let draw = {
            let mut state = self.state();
            ends.hash(&mut state.trace);
            state.rng.random_range(0..20)
        };
        if self.has(Trouble::Slow, ends) {
            sleep(Duration::from_millis(20 * draw)).await;
        } else if draw < 5 {
            sleep(Duration::from_millis(1 + draw)).await;
        }
        let broken = || {
            Error::new(
                ErrorKind::Unavailable,
                format!("the link {ends:?} has broken"),
            )
        };
        let deadline = Instant::now() + SILENCE_MAX;
        loop {
            let ended = self.0.trouble_ended.notified();
            if self.has(Trouble::Paused, ends) {
                ended.await;
            } else if self.has(Trouble::Cut, ends) {
                timeout_at(deadline, ended).await.map_err(|_| broken())?;
            } else if self.has(Trouble::Refused, ends)
                || (draw % 5 == 0 && self.has(Trouble::Lossy, ends))
            {
                return Err(broken());
            } else {
                return Ok(());
            }
        }
    }
}

impl Drop for Troubled {
    fn drop(&mut self) {
        self.0.state().troubles.remove(&self.1);
        self.0.0.trouble_ended.notify_waiters();
    }
}
