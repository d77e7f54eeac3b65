//! Spawning a store's tasks, and ending them together.

use tokio::runtime::Handle;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

/// The tasks of one store, so that closing it ends them all.
#[derive(Clone)]
pub struct TaskSet {
    runtime: Handle,
    tracker: TaskTracker,
    pub stop: CancellationToken,
}

impl TaskSet {
    pub fn new() -> Self {
        Self {
            runtime: Handle::current(),
            tracker: TaskTracker::new(),
            stop: CancellationToken::new(),
        }
    }

    /// The task yields `None` if it was stopped.
    pub fn spawn<T: Send + 'static>(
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
    pub async fn end(&self) {
        self.stop.cancel();
        self.tracker.close();
        self.tracker.wait().await;
    }
}
