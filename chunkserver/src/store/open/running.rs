//! The owner of a store's tasks.

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinHandle;

use crate::Result;
use crate::store::progress;
use crate::store::shared::Shared;

const STAGE: &str = "opening";

/// A store's tasks end when this is dropped.
pub struct Running {
    shared: Arc<Shared>,
    /// Reports progress until the store is open.
    reporter: JoinHandle<Option<()>>,
}

impl Drop for Running {
    fn drop(&mut self) {
        self.shared.tasks.stop.cancel();
    }
}

impl Running {
    /// Takes a store whose drives have been found, and whose recovery is about to begin.
    pub fn new(shared: Arc<Shared>) -> Self {
        progress::report(STAGE);
        let watched = shared.clone();
        let reporter = shared.tasks.spawn(async move {
            progress::report_until_stalled(&watched, STAGE, Duration::MAX).await;
        });
        Self { shared, reporter }
    }

    pub fn shared(&self) -> &Arc<Shared> {
        &self.shared
    }

    /// Runs the work of opening. After a failure the drives are released first.
    pub async fn open_with<T>(&self, work: impl Future<Output = Result<T>>) -> Result<T> {
        let outcome = self.shared.while_open(work).await;
        self.reporter.abort();
        if outcome.is_err() {
            self.shared.tasks.end().await;
        }
        outcome
    }
}
