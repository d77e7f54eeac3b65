//! Threads for one drive's blocking calls.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::time::Duration;
use std::{io, thread};

use parking_lot::{Condvar, Mutex, MutexGuard};
use tokio::sync::oneshot;

const THREADS_MAX: usize = 16;
const IDLE_TIME_MAX: Duration = Duration::from_secs(10);

/// Starts threads as they are needed, and ends them when they idle.
///
/// On tokio's blocking pool a hung drive would take the threads of healthy ones, and hold up the
/// runtime's shutdown. That pool also panics if it has no thread and can start none. Here one
/// always stays, so a host that is out of threads only makes calls wait their turn.
pub(in crate::device::host) struct Workers(Arc<Shared>);

#[derive(Default)]
struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    calls: VecDeque<Box<dyn FnOnce() + Send>>,
    threads: usize,
    busy_threads: usize,
    is_dropped: bool,
}

impl Workers {
    pub fn new() -> io::Result<Self> {
        let workers = Self(Arc::default());
        workers.start_thread(&mut workers.0.state.lock())?;
        Ok(workers)
    }

    /// Whatever `call` captured has been dropped by the time that this returns.
    pub async fn run<T: Send + 'static>(&self, call: impl FnOnce() -> T + Send + 'static) -> T {
        let (reply, outcome) = oneshot::channel();
        let shared = self.0.clone();
        self.submit(Box::new(move || {
            let result = catch_unwind(AssertUnwindSafe(call));
            // Before the reply, or the caller's next call would start a thread that it does not need.
            shared.state.lock().busy_threads -= 1;
            drop(reply.send(result));
        }));
        let outcome = outcome.await.expect("every call is run");
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    fn submit(&self, call: Box<dyn FnOnce() + Send>) {
        let mut state = self.0.state.lock();
        state.calls.push_back(call);
        if state.threads < THREADS_MAX.min(state.busy_threads + state.calls.len()) {
            let _ = self.start_thread(&mut state);
        }
        drop(state);
        self.0.changed.notify_one();
    }

    fn start_thread(&self, state: &mut State) -> io::Result<()> {
        let shared = self.0.clone();
        let builder = thread::Builder::new().name("drive".into());
        builder.spawn(move || shared.work())?;
        state.threads += 1;
        Ok(())
    }
}

impl Shared {
    fn work(&self) {
        let mut state = self.state.lock();
        let mut has_idled = false;
        loop {
            if let Some(call) = state.calls.pop_front() {
                state.busy_threads += 1;
                MutexGuard::unlocked(&mut state, call);
                has_idled = false;
            } else if state.is_dropped || (has_idled && state.threads > 1) {
                state.threads -= 1;
                return;
            } else {
                has_idled = self.changed.wait_for(&mut state, IDLE_TIME_MAX).timed_out();
            }
        }
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        self.0.state.lock().is_dropped = true;
        self.0.changed.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use futures::FutureExt;

    use super::*;

    #[tokio::test]
    async fn a_hung_drive_holds_up_neither_other_drives_nor_its_own_closing() {
        let hung = Workers::new().unwrap();
        let healthy = Workers::new().unwrap();
        let hang = |_| {
            let (release, released) = mpsc::channel::<()>();
            assert!(hung.run(move || released.recv()).now_or_never().is_none());
            release
        };
        let releases: Vec<_> = (0..2 * THREADS_MAX).map(hang).collect();
        assert_eq!(healthy.run(|| 7).await, 7);
        drop(hung);
        drop(releases);
    }
}
