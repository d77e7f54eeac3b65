//! What a store's handles and tasks share.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use zone_alloc::Allocator;

use super::memory::Memory;
use super::shape::Shape;
use super::state::State;
use crate::device::DriveSource;
use crate::queue::QueueContext;
use crate::{Error, ErrorKind, RequestStats, Result};

/// The tasks of one store, so that closing it ends them all.
#[derive(Clone)]
pub(super) struct Tasks {
    runtime: Handle,
    tracker: TaskTracker,
    pub stop: CancellationToken,
}

impl Tasks {
    pub(super) fn new() -> Self {
        Self {
            runtime: Handle::current(),
            tracker: TaskTracker::new(),
            stop: CancellationToken::new(),
        }
    }

    /// The task yields `None` if it was stopped.
    pub(super) fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        let stop = self.stop.clone();
        let task = async move {
            tokio::select! {
                biased;
                () = stop.cancelled() => None,
                result = task => Some(result),
            }
        };
        self.tracker.spawn_on(task, &self.runtime)
    }

    /// Stops every task, and waits until they have let go of the drives.
    pub(super) async fn end(&self) {
        self.stop.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}

pub(super) struct Shared {
    pub shape: Arc<Shape>,
    state: Mutex<State>,
    /// Raised for all waiters after a step that set `State::changed`.
    pub changed: Notify,
    pub memory: Memory,
    pub tasks: Tasks,
    pub source: Box<dyn DriveSource>,
    pub queues: Arc<QueueContext>,
    /// The memory of clients' stripes that are on their way to the drives.
    pub writing_bytes: AtomicU64,
    pub downloads: AtomicU64,
    pub read_times: Mutex<RequestStats>,
    pub write_times: Mutex<RequestStats>,
    /// Held while drives are looked for, and while the drive table changes.
    pub drive_changes: tokio::sync::Mutex<()>,
}

pub(super) fn closed() -> Error {
    Error::new(ErrorKind::Unavailable, "the store is shutting down")
}

impl Shared {
    pub(super) fn new(
        shape: Shape,
        allocator: Box<dyn Allocator>,
        source: Box<dyn DriveSource>,
    ) -> Arc<Self> {
        let shape = Arc::new(shape);
        let queues = QueueContext::new(
            shape.settings.commit_interval,
            shape.settings.background_share,
            shape.is_wide,
        );
        let memory = Memory::new(shape.memory_budget, queues.progressed.clone());
        let tasks = Tasks::new();
        Arc::new(Self {
            state: Mutex::new(State::new(shape.clone(), allocator, tasks.stop.clone())),
            changed: Notify::new(),
            tasks,
            writing_bytes: AtomicU64::new(0),
            downloads: AtomicU64::new(0),
            read_times: Mutex::default(),
            write_times: Mutex::default(),
            drive_changes: tokio::sync::Mutex::new(()),
            shape,
            memory,
            source,
            queues,
        })
    }

    /// For looking. Changes go through [`step`](Self::step).
    pub(super) fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock()
    }

    /// Changes the state in one synchronous step, then starts what the step left to do.
    pub(super) fn step<T>(self: &Arc<Self>, step: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = step(&mut state);
        let sealed = std::mem::take(&mut state.sealed);
        let changed = std::mem::take(&mut state.changed);
        let start_ticking = !state.ticking && state.needs_ticks();
        state.ticking |= start_ticking;
        drop(state);
        for stripe in sealed {
            stripe.dispatch(self);
        }
        if changed {
            self.changed.notify_waiters();
        }
        if start_ticking {
            self.wake_pump();
        }
        result
    }

    pub(super) fn wake_pump(&self) {
        self.queues.progressed.notify_one();
    }

    /// Repeats a step after each change, until it gives an answer.
    pub(super) async fn until<T>(
        self: &Arc<Self>,
        mut step: impl FnMut(&mut State) -> Option<T>,
    ) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(answer) = self.step(&mut step) {
                return answer;
            }
            changed.await;
        }
    }

    /// Runs a caller's wait, which would never end once the store's tasks have.
    pub(super) async fn while_open<T>(&self, wait: impl Future<Output = Result<T>>) -> Result<T> {
        self.tasks
            .stop
            .run_until_cancelled(wait)
            .await
            .unwrap_or_else(|| Err(closed()))
    }

    pub(super) fn count(&self, event: &'static str) {
        self.state.lock().count(event);
    }
}

/// Where one request's time went.
#[derive(Clone, Copy, Default)]
pub(super) struct Times {
    pub queue: Duration,
    pub device: Duration,
    pub process: Duration,
}

impl Times {
    pub(super) fn add_to(&self, stats: &Mutex<RequestStats>) {
        let mut stats = stats.lock();
        stats.count += 1;
        stats.queue_seconds += self.queue.as_secs_f64();
        stats.device_seconds += self.device.as_secs_f64();
        stats.process_seconds += self.process.as_secs_f64();
    }
}
