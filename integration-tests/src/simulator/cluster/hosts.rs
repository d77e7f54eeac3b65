//! The host of one node: its drives, and the store that runs on them.

use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use chunkserver::device::sim::{SimRack, SimSpec, Timing};
use chunkserver::{Error, ErrorKind, FormatOptions, Result, Store, StoreOptions};
use tokio::sync::oneshot;
use tokio::task::JoinSet;
use tokio::time::sleep;

use super::intake::Intake;

pub struct Host {
    pub number: usize,
    pub url: String,
    pub domain: String,
    pub rack: SimRack,
    pub intake: Intake,
    process: Mutex<Option<Process>>,
}

struct Process {
    store: Store,
    /// A call goes on when its caller has gone, and ends with the process.
    calls: JoinSet<()>,
}

impl Host {
    /// A host with a new pool of 2+1. It is not running yet.
    pub async fn format(number: usize, domain: String, seed: u64) -> Result<Self> {
        let rack = SimRack::new(seed);
        for drive in ["a", "b", "c"] {
            let timing = Timing::Random {
                min: Duration::ZERO,
                max: Duration::from_millis(3),
            };
            rack.add(drive, SimSpec::new(48, 2 << 20).timing(timing));
        }
        let options = FormatOptions::new().shards(2, 1);
        Store::format(rack.clone(), options.seed(seed)).await?;
        Ok(Self {
            number,
            url: format!("http://node-{number}:7420"),
            domain,
            rack,
            intake: Intake::default(),
            process: Mutex::default(),
        })
    }

    fn process(&self) -> MutexGuard<'_, Option<Process>> {
        self.process.lock().expect("nothing panics under this lock")
    }

    pub fn is_running(&self) -> bool {
        self.process().is_some()
    }

    pub async fn start(&self, seed: u64) -> Result<()> {
        self.rack.power_on();
        let store = Store::open(self.rack.clone(), StoreOptions::new().seed(seed)).await?;
        let calls = JoinSet::new();
        *self.process() = Some(Process { store, calls });
        Ok(())
    }

    /// The power goes at once. The future waits until the store has let go of its drives.
    pub fn cut_power(&self) -> impl Future<Output = ()> + use<> {
        self.rack.power_off();
        drop(self.process().take());
        sleep(Duration::from_millis(1))
    }

    /// Has the store answer a call, if it is running.
    pub async fn call<T, F>(&self, call: impl FnOnce(Store) -> F) -> Result<T>
    where
        T: Send + 'static,
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (reply, answer) = oneshot::channel();
        match &mut *self.process() {
            Some(Process { store, calls }) => {
                while calls.try_join_next().is_some() {}
                let call = call(store.clone());
                calls.spawn(async { drop(reply.send(call.await)) });
            }
            None => drop(reply),
        }
        let down = |_| {
            Err(Error::new(
                ErrorKind::Unavailable,
                format!("{} is down", self.url),
            ))
        };
        answer.await.unwrap_or_else(down)
    }
}
