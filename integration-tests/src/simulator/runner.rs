//! Runs seeds, and turns errors, panics and endless loops into reports.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::hash::Hasher;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, Once};
use std::thread;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};

use super::life;
use super::world::World;

/// A seed is in a loop that virtual time cannot end if the process uses this much CPU time meanwhile.
const CPU_TIME_MAX: Duration = Duration::from_secs(120);
/// A seed that uses none is blocked. It may also be waiting for its turn on a busy machine.
const REAL_TIME_MAX: Duration = Duration::from_secs(30 * 60);

/// How often each thing happened: `run.` in the simulator, `drive.` at the drives, `store.` inside.
pub type Counters = BTreeMap<String, u64>;

/// The outcome of one seed.
#[derive(Debug)]
pub struct Run {
    /// The first check that failed.
    pub failure: Option<String>,
    /// A hash of every request to a drive and every answer to a client, in order.
    pub trace_hash: u64,
    /// What happened.
    pub counters: Counters,
}

/// The outcome of many seeds.
#[derive(Debug, Default)]
pub struct Summary {
    /// How many ran.
    pub seeds: u64,
    /// The first check that failed, by seed.
    pub failures: BTreeMap<u64, String>,
    /// What happened, summed.
    pub counters: Counters,
}

thread_local! {
    /// Tokio swallows the panic of a task, so the hook keeps the first one here.
    static FIRST_PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

fn watch_for_panics() {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let previous = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            FIRST_PANIC.with_borrow_mut(|first| {
                first.get_or_insert_with(|| info.to_string().replace('\n', " "));
            });
            previous(info);
        }));
    });
    FIRST_PANIC.take();
}

/// The first panic during `run`, in any task of this thread, or else its error.
pub(super) fn first_failure(run: impl FnOnce() -> anyhow::Result<()>) -> Option<String> {
    watch_for_panics();
    let result = panic::catch_unwind(AssertUnwindSafe(run));
    let error = result.ok().and_then(Result::err);
    FIRST_PANIC.take().or(error.map(|e| format!("{e:#}")))
}

/// Runs one seed on this thread.
pub fn run_seed(seed: u64) -> Run {
    let world = World::new(seed);
    let failure = first_failure(|| life::run(&world));
    let mut counters = world.counters.take();
    let events = world.rack.events().into_iter();
    counters.extend(events.map(|(name, count)| (format!("drive.{name}"), count)));
    Run {
        failure,
        trace_hash: world.trace.borrow().finish() ^ world.rack.trace_hash(),
        counters,
    }
}

/// Runs `seeds` on `threads` threads, and tells `report` of each failure as it is found.
/// It gives up at the first seed that spins, since that thread cannot be stopped.
pub fn run_seeds(seeds: Range<u64>, threads: usize, report: impl FnMut(u64, &str)) -> Summary {
    run_seeds_of(run_seed, seeds, threads, report)
}

/// Like [`run_seeds`], in the world that `run_seed` runs.
pub fn run_seeds_of(
    run_seed: fn(u64) -> Run,
    seeds: Range<u64>,
    threads: usize,
    mut report: impl FnMut(u64, &str),
) -> Summary {
    let seeds = Arc::new(Mutex::new(seeds));
    let (sender, receiver) = mpsc::channel();
    for _ in 0..threads {
        let (seeds, sender) = (seeds.clone(), sender.clone());
        let next = move || seeds.lock().ok()?.next();
        let worker = thread::Builder::new().stack_size(16 << 20).spawn(move || {
            while let Some(seed) = next()
                && sender.send((seed, None)).is_ok()
            {
                let _ = sender.send((seed, Some(run_seed(seed))));
            }
        });
        worker.expect("a thread for the simulator");
    }
    drop(sender);
    let (mut summary, mut running) = (Summary::default(), BTreeMap::new());
    loop {
        match receiver.recv_timeout(Duration::from_secs(1)) {
            Ok((seed, None)) => drop(running.insert(seed, Stopwatch::start())),
            Ok((seed, Some(run))) => {
                running.remove(&seed);
                summary.add(seed, run, &mut report);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => return summary,
        }
        if let Some((&seed, watch)) = running.iter().find(|(_, watch)| watch.is_overdue()) {
            let failure = format!("still running after {:.0?}", watch.real_start.elapsed());
            report(seed, &failure);
            summary.failures.insert(seed, failure);
            return summary;
        }
    }
}

struct Stopwatch {
    real_start: Instant,
    cpu_start: Duration,
}

impl Stopwatch {
    fn start() -> Self {
        Self {
            real_start: Instant::now(),
            cpu_start: cpu_time(),
        }
    }

    fn is_overdue(&self) -> bool {
        let real = self.real_start.elapsed();
        let cpu = cpu_time() - self.cpu_start;
        real > REAL_TIME_MAX || real.min(cpu) > CPU_TIME_MAX
    }
}

fn cpu_time() -> Duration {
    let time = clock_gettime(ClockId::ProcessCPUTime);
    time.try_into().expect("CPU time is not negative")
}

impl Summary {
    fn add(&mut self, seed: u64, run: Run, report: &mut impl FnMut(u64, &str)) {
        self.seeds += 1;
        for (name, count) in run.counters {
            *self.counters.entry(name).or_default() += count;
        }
        if let Some(failure) = run.failure {
            report(seed, &failure);
            self.failures.insert(seed, failure);
        }
    }
}
