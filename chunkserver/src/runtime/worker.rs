//! Loops of background work, and what each reports about itself.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::{WorkerState, WorkerStatus};

const FAILED: &str = "background work has failed, and will be tried again";

/// The workers of one store or gateway, by name. Clones share them.
#[derive(Clone, Default)]
pub struct Workers(Arc<Mutex<BTreeMap<&'static str, Worker>>>);

/// Runs the rounds of one kind of work. Clones may run rounds at the same time.
#[derive(Clone)]
pub(crate) struct Worker {
    name: &'static str,
    progress: Arc<Mutex<Progress>>,
}

#[derive(Default)]
struct Progress {
    rounds_under_way: usize,
    failures: u64,
    error: Option<String>,
}

/// Its worker is busy until this is dropped.
pub(crate) struct Round<'a>(&'a Worker);

impl Workers {
    /// The worker with this name, which is added if there is none.
    pub(crate) fn named(&self, name: &'static str) -> Worker {
        let new = || Worker {
            name,
            progress: Arc::default(),
        };
        self.0.lock().entry(name).or_insert_with(new).clone()
    }

    pub(crate) fn statuses(&self) -> Vec<WorkerStatus> {
        self.0.lock().values().map(Worker::status).collect()
    }
}

impl Worker {
    /// Starts a round that cannot fail.
    pub fn begin(&self) -> Round<'_> {
        self.progress.lock().rounds_under_way += 1;
        Round(self)
    }

    /// Runs one round. Of failures in a row, only the first is logged as a warning.
    pub async fn round<T, E: Display>(
        &self,
        work: impl Future<Output = Result<T, E>>,
    ) -> Result<T, E> {
        let _round = self.begin();
        let outcome = work.await;
        let error = outcome.as_ref().err().map(E::to_string);
        let mut progress = self.progress.lock();
        let work = self.name;
        match &error {
            Some(cause) if progress.error.is_some() => {
                tracing::debug!(work, cause, "background work has failed again");
            }
            Some(cause) => {
                tracing::warn!(work, cause, "{FAILED}");
            }
            None => {}
        }
        progress.failures += u64::from(error.is_some());
        progress.error = error;
        outcome
    }

    /// Reports a failure from inside a round that [`begin`](Self::begin) started.
    pub fn fail(&self, cause: impl Display) {
        let cause = cause.to_string();
        let mut progress = self.progress.lock();
        progress.failures += 1;
        if progress.error.replace(cause.clone()).is_none() {
            tracing::warn!(work = self.name, cause, "{FAILED}");
        }
    }

    /// Ends a run of failures: the work has succeeded, or is no longer needed.
    pub fn clear_failure(&self) {
        self.progress.lock().error = None;
    }

    fn status(&self) -> WorkerStatus {
        let progress = self.progress.lock();
        WorkerStatus {
            name: self.name.into(),
            state: match (&progress.error, progress.rounds_under_way) {
                (Some(_), _) => WorkerState::Failing,
                (None, 0) => WorkerState::Idle,
                (None, _) => WorkerState::Busy,
            },
            failures: progress.failures,
            error: progress.error.clone(),
        }
    }
}

impl Drop for Round<'_> {
    fn drop(&mut self) {
        self.0.progress.lock().rounds_under_way -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_worker_is_failing_from_a_failed_round_until_one_succeeds() {
        let workers = Workers::default();
        let worker = workers.named("scrub");
        let state = || workers.statuses()[0].state;
        assert_eq!(state(), WorkerState::Idle);

        let fail = async { Err::<(), _>(format!("it was {:?}", state())) };
        worker.round(fail).await.unwrap_err();
        assert_eq!(workers.statuses()[0].error.as_deref(), Some("it was Busy"));

        let retried = worker.round(async { Ok::<_, String>(state()) }).await;
        assert_eq!(retried, Ok(WorkerState::Failing));
        assert_eq!(state(), WorkerState::Idle);
        assert_eq!(workers.statuses()[0].failures, 1);
    }
}
