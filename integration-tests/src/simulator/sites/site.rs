//! One store with its S3 front, which may lose its power at any moment.

use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime};

use anyhow::{Result, ensure};
use chunkserver::device::sim::{SimRack, SimSpec, Timing};
use chunkserver::testing::line::Line;
use chunkserver::testing::s3::S3Front;
use chunkserver::{FormatOptions, Store, StoreOptions};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::simulator::dice::Dice;

struct Process {
    front: Arc<S3Front>,
    stopped: CancellationToken,
    _upkeep: Vec<AbortOnDropHandle<()>>,
}

struct State {
    rack: SimRack,
    process: Option<Process>,
}

pub(super) struct Site {
    state: Mutex<State>,
    /// The host's time of day, and when that was.
    clock: (SystemTime, Instant),
}

impl Site {
    pub fn new(dice: &Dice, time: SystemTime) -> Self {
        let rack = SimRack::new(dice.seed());
        let max = Duration::from_millis(dice.pick(&[1, 5, 20]));
        let spec = SimSpec::new(40, 256 << 10).timing(Timing::Random {
            min: Duration::ZERO,
            max,
        });
        for drive in 0..3 {
            rack.add(format!("d{drive}"), spec.clone());
        }
        Self {
            state: Mutex::new(State {
                rack,
                process: None,
            }),
            clock: (time, Instant::now()),
        }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().expect("nothing panics under this lock")
    }

    pub fn rack(&self) -> SimRack {
        self.state().rack.clone()
    }

    /// The front, and what is cancelled when it stops.
    pub fn running(&self) -> Option<(Arc<S3Front>, CancellationToken)> {
        let state = self.state();
        (state.process.as_ref()).map(|process| (process.front.clone(), process.stopped.clone()))
    }

    pub async fn format(&self, dice: &Dice) -> Result<()> {
        let options = FormatOptions::new().shards(2, 1).seed(dice.seed());
        Ok(Store::format(self.rack(), options).await.map(drop)?)
    }

    /// With several `fronts`, they take turns at replicating as the gateways of a cluster do.
    pub async fn start(
        &self,
        dice: &Dice,
        fronts: usize,
        encrypts: bool,
        line: &Line,
    ) -> Result<()> {
        let (time, then) = self.clock;
        let options = StoreOptions::new()
            .seed(dice.seed())
            .host_clock(move || time + then.elapsed());
        let store = Store::open(self.rack(), options).await?;
        let new_front = |_| S3Front::with_line(&store, encrypts, line.clone()).map(Arc::new);
        let fronts = (0..fronts).map(new_front).collect::<Result<Vec<_>, _>>()?;
        let keep_up = |front: Arc<S3Front>| {
            AbortOnDropHandle::new(tokio::spawn(async move { front.keep_up().await }))
        };
        self.state().process = Some(Process {
            front: fronts[0].clone(),
            stopped: CancellationToken::new(),
            _upkeep: fronts.into_iter().map(keep_up).collect(),
        });
        Ok(())
    }

    /// What is left of the old process keeps the old rack, which never gets its power back.
    pub fn cut_power(&self, dice: &Dice) -> Result<()> {
        let mut state = self.state();
        state.rack.power_off();
        state
            .process
            .take()
            .inspect(|process| process.stopped.cancel());
        let violations = state.rack.violations();
        ensure!(violations.is_empty(), "zone rules broken: {violations:?}");
        state.rack = state.rack.fork(dice.seed());
        state.rack.power_on();
        Ok(())
    }
}
