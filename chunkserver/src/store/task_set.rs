//! Spawning a store's tasks, and ending them together: at a close, or after a panic.

use std::any::Any;
use std::panic::AssertUnwindSafe;
use std::sync::{Arc, OnceLock};

use futures::FutureExt;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::errors::panicked;
use crate::{Error, Result};

/// The tasks of one store, so that closing it ends them all. A panic in one ends them all too.
#[derive(Clone)]
pub struct TaskSet {
    runtime: Handle,
    tracker: TaskTracker,
    pub stop: CancellationToken,
    pub failure: Failure,
}

/// The first panic of a store, once there has been one. Clones share it.
#[derive(Clone, Default)]
pub struct Failure(Arc<OnceLock<Error>>);

impl Failure {
    pub fn check(&self) -> Result<()> {
        self.0.get().cloned().map_or(Ok(()), Err)
    }
}

impl TaskSet {
    pub fn new() -> Self {
        Self {
            runtime: Handle::current(),
            tracker: TaskTracker::new(),
            stop: CancellationToken::new(),
            failure: Failure::default(),
        }
    }

    /// The task yields `None` if it was stopped, or panicked.
    pub fn spawn<T: Send + 'static>(
        &self,
        task: impl Future<Output = T> + Send + 'static,
    ) -> JoinHandle<Option<T>> {
        let stop = self.stop.clone();
        let failure = self.failure.clone();
        let task = async move {
            tokio::select! {
                biased;
                () = stop.cancelled() => None,
                result = AssertUnwindSafe(task).catch_unwind() => {
                    result.map_err(|panic| fail(&failure, &stop, panic)).ok()
                }
            }
        };
        self.tracker.spawn_on(task, &self.runtime)
    }

    /// Stops every task because of a panic that was caught. Returns the error that all calls get.
    pub fn fail(&self, panic: Box<dyn Any + Send>) -> Error {
        fail(&self.failure, &self.stop, panic)
    }

    /// Stops every task, and waits until they have let go of the drives.
    pub async fn end(&self) {
        self.stop.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}

/// The cause is recorded first, so that whoever the stop wakes can find it.
fn fail(failure: &Failure, stop: &CancellationToken, panic: Box<dyn Any + Send>) -> Error {
    let error = failure.0.get_or_init(|| {
        let message = (panic.downcast_ref::<String>().map(String::as_str))
            .or_else(|| panic.downcast_ref::<&str>().copied());
        let error = panicked(message.unwrap_or("no message"));
        tracing::error!("{error}");
        error
    });
    stop.cancel();
    error.clone()
}
