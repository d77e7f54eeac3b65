//! Running repairs and rewrites side by side.

use std::sync::Arc;
use std::time::Duration;

use futures::future::BoxFuture;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::Result;
use crate::cluster::shared::Shared;

const IDLE_PAUSE: Duration = Duration::from_millis(500);

/// Work on one blob that has been claimed.
pub type Job = BoxFuture<'static, Result<()>>;

/// Runs as many jobs at once as it takes to reach the repair rate, within a share of the memory.
pub async fn run<F>(shared: Arc<Shared>, name: &'static str, claim: fn(Arc<Shared>) -> F)
where
    F: Future<Output = Result<Option<Job>>>,
{
    let worker = shared.workers.named(name);
    let mut jobs = JoinSet::new();
    loop {
        while jobs.try_join_next().is_some() {}
        // A job that is claimed early would keep a more urgent one waiting.
        shared.pace(0).await;
        let job = match jobs.len() < shared.jobs_max() && !shared.is_sick() {
            true => worker.round(claim(shared.clone())).await.ok().flatten(),
            false => None,
        };
        if let Some(job) = job {
            let worker = worker.clone();
            jobs.spawn(async move { drop(worker.round(job).await) });
        } else if jobs.is_empty() {
            sleep(IDLE_PAUSE).await;
        } else {
            let _ = timeout(IDLE_PAUSE, jobs.join_next()).await;
        }
    }
}
