//! The world of one node: a store on simulated drives, with power cuts, kills and clean restarts.

use std::cell::{Cell, RefCell};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Context, Result, anyhow, ensure};
use chunkserver::device::sim::{SimRack, SimSpec, Timing};
use chunkserver::device::{Access, DriveSource};
use chunkserver::testing::s3::S3Front;
use chunkserver::{FormatOptions, Store, StoreOptions};
use futures::FutureExt;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep};

use super::workload::Workload;
use super::world::{Gateway, World, new_front, prepare_encryption};
use crate::simulator::dice::Dice;
use crate::simulator::index_limit::draw_limit;
use crate::simulator::runner::first_failure;
use crate::simulator::world::in_time;
use crate::simulator::{Counters, Run};

const LIVES: usize = 3;
/// About how many calls the clients make in each.
const CALLS: usize = 42;
/// A commit takes a few requests to the drives, and the rules are applied within a second of a jump.
const DELAY_MAX: Duration = Duration::from_secs(3);
/// 2026-01-01.
const FIRST_DATE: Duration = Duration::from_secs(1_767_225_600);

/// Each life has its own runtime, and so its own virtual time.
struct Time {
    before_life: Duration,
    life_began: Option<Instant>,
    /// The host's time of day, less the elapsed time.
    host_at_start: SystemTime,
}

impl Time {
    fn elapsed(&self) -> Duration {
        self.before_life
            + self
                .life_began
                .map_or(Duration::ZERO, |began| began.elapsed())
    }

    fn host(&self) -> SystemTime {
        self.host_at_start + self.elapsed()
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Ending {
    PowerCut,
    Kill,
    Close,
}

struct Node {
    dice: Dice,
    rack: SimRack,
    time: Arc<Mutex<Time>>,
    front: RefCell<Option<Arc<S3Front>>>,
    encrypts: bool,
    is_closing: Cell<bool>,
    /// Until the life is to end.
    calls_left: Cell<usize>,
    out_of_calls: Notify,
    counters: RefCell<Counters>,
}

impl World for Node {
    fn hosts(&self) -> usize {
        1
    }

    fn gateway(&self, _: usize) -> Option<Gateway> {
        if self
            .calls_left
            .replace(self.calls_left.get().saturating_sub(1))
            == 1
        {
            self.out_of_calls.notify_one();
        }
        // The clients end together with the node.
        let ended = std::future::pending().boxed_local();
        self.front
            .borrow()
            .clone()
            .map(|front| Gateway { front, ended })
    }

    fn host_clock(&self, _: usize) -> SystemTime {
        self.time().host()
    }

    fn set_host_clock(&self, _: usize, host: SystemTime) {
        let mut time = self.time();
        time.host_at_start = host - time.elapsed();
    }

    fn elapsed(&self) -> Duration {
        self.time().elapsed()
    }

    fn delay_max(&self) -> Duration {
        DELAY_MAX
    }

    fn is_faulty(&self) -> bool {
        self.is_closing.get() || !self.rack.is_powered()
    }
}

/// Runs one seed on this thread.
pub fn run(seed: u64) -> Run {
    let node = Node::new(seed);
    let workload = Workload::new(node.dice.seed());
    let failure = first_failure(|| node.run(&workload));
    let mut counters = workload.counters();
    counters.append(&mut node.counters.take());
    Run {
        failure,
        trace_hash: workload.trace_hash() ^ node.rack.trace_hash(),
        counters,
    }
}

impl Node {
    fn new(seed: u64) -> Self {
        let dice = Dice::new(seed);
        let rack = SimRack::new(dice.seed());
        let max = Duration::from_millis(dice.pick(&[1, 5, 20]));
        let spec = SimSpec::new(26, 128 << 10).timing(Timing::Random {
            min: Duration::ZERO,
            max,
        });
        for drive in 0..3 {
            rack.add(format!("d{drive}"), spec.clone());
        }
        let time = Time {
            before_life: Duration::ZERO,
            life_began: None,
            host_at_start: UNIX_EPOCH + FIRST_DATE,
        };
        Self {
            dice,
            rack,
            time: Arc::new(Mutex::new(time)),
            front: RefCell::default(),
            encrypts: prepare_encryption(seed),
            is_closing: Cell::default(),
            calls_left: Cell::default(),
            out_of_calls: Notify::new(),
            counters: RefCell::default(),
        }
    }

    fn time(&self) -> MutexGuard<'_, Time> {
        self.time.lock().expect("reading the time does not panic")
    }

    fn run(&self, workload: &Workload) -> Result<()> {
        let options = FormatOptions::new().shards(2, 1).seed(self.dice.seed());
        self.on_new_runtime(async {
            Ok(Store::format(self.rack.clone(), options).await.map(drop)?)
        })?;
        for life in 0..LIVES {
            let ending = self.dice.pick(&[
                Ending::PowerCut,
                Ending::PowerCut,
                Ending::Kill,
                Ending::Close,
            ]);
            *self
                .counters
                .borrow_mut()
                .entry(format!("run.{ending:?}"))
                .or_default() += 1;
            let work = async |store: &Store| {
                if life == 0 {
                    workload.set_up(self).await?;
                }
                tokio::select! {
                    biased;
                    outcome = self.end(store, ending) => outcome,
                    outcome = workload.run(self, usize::MAX) => outcome,
                }
            };
            self.on_new_runtime(self.serve(work))
                .with_context(|| format!("life {life}"))?;
            if ending != Ending::Close {
                workload.note_crash(self);
            }
        }
        self.on_new_runtime(self.serve(async |_: &Store| {
            workload.check(self).await?;
            workload.empty(self).await
        }))
    }

    /// Runs `life` until it ends or the power goes. The store's tasks die with the runtime.
    fn on_new_runtime(&self, life: impl Future<Output = Result<()>>) -> Result<()> {
        let mut builder = tokio::runtime::Builder::new_current_thread();
        let outcome = builder
            .enable_time()
            .start_paused(true)
            .build()?
            .block_on(async {
                self.time().life_began = Some(Instant::now());
                let outcome = tokio::select! {
                    biased;
                    () = self.rack.powered_off() => Ok(()),
                    outcome = life.boxed_local() => outcome,
                };
                self.front.take();
                // What the store had not done when it ended is never done.
                let mut time = self.time();
                time.before_life = time.elapsed() + DELAY_MAX;
                time.life_began = None;
                outcome
            });
        self.rack.power_on();
        self.is_closing.set(false);
        let violations = self.rack.violations();
        ensure!(violations.is_empty(), "zone rules broken: {violations:?}");
        outcome
    }

    /// Opens the store, and runs its front during `work`.
    async fn serve(&self, work: impl AsyncFnOnce(&Store) -> Result<()>) -> Result<()> {
        // Requests that a killed store left in flight land when their drives are next opened.
        for name in self.rack.names() {
            self.rack.open(&name, Access::ReadOnly).await?;
        }
        let time = self.time.clone();
        let host_clock = move || time.lock().expect("reading the time does not panic").host();
        let options = StoreOptions::new()
            .seed(self.dice.seed())
            .index_limit(draw_limit(&self.dice))
            .host_clock(host_clock);
        let store = in_time("open", Store::open(self.rack.clone(), options)).await??;
        let front = new_front(&store, self.encrypts)?;
        (front.check_usage().await).map_err(|difference| anyhow!("at a start, {difference}"))?;
        self.front.replace(Some(front.clone()));
        tokio::select! {
            biased;
            outcome = work(&store) => outcome,
            () = front.keep_up() => unreachable!("the upkeep never ends"),
        }
    }

    /// Ends the life in the middle of some call.
    async fn end(&self, store: &Store, ending: Ending) -> Result<()> {
        self.calls_left.set(CALLS / 2 + self.dice.below(CALLS));
        self.out_of_calls.notified().await;
        if ending == Ending::PowerCut {
            self.rack.power_off_after(self.dice.below(20) as u64);
            return std::future::pending().await;
        }
        sleep(self.dice.millis(20)).await;
        if ending == Ending::Close {
            self.is_closing.set(true);
            in_time("close", store.close()).await??;
        }
        Ok(())
    }
}
