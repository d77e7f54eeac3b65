//! A gateway's background work. All of it is kept in the catalog, so any gateway can carry it on.

mod garbage;
mod repair;
mod rewrite;
mod scrub;
mod strays;
pub mod survey;

use std::sync::Arc;
use std::time::Duration;

use tokio::task::JoinSet;
use tokio::time::sleep;

use super::shared::Shared;
use crate::Result;

const IDLE_PAUSE: Duration = Duration::from_millis(500);
const REPAIRS_AT_ONCE: usize = 4;

/// The tasks end when the set is dropped.
pub fn start(shared: &Arc<Shared>, survey: Arc<survey::Survey>) -> JoinSet<()> {
    let mut tasks = JoinSet::new();
    repeat(&mut tasks, shared, "survey", move |shared| {
        let survey = survey.clone();
        async move { survey.run(&shared).await.map(|()| false) }
    });
    repeat(&mut tasks, shared, "leases", |shared| async move {
        shared.leases.renew(&shared.catalog).await.map(|()| false)
    });
    repeat(&mut tasks, shared, "clock", |shared| async move {
        shared.clock.refresh(&shared.catalog).await?;
        if shared.options.has_upkeep {
            shared.clock.save_if_due(&shared.catalog).await?;
        }
        Ok(false)
    });
    if shared.options.has_upkeep {
        repeat(&mut tasks, shared, "garbage", garbage::step);
        repeat(&mut tasks, shared, "queue of repairs", repair::queue);
        repeat(&mut tasks, shared, "scrub", scrub::step);
        repeat(&mut tasks, shared, "lost shards", scrub::note_listed_losses);
        repeat(&mut tasks, shared, "rewrite", rewrite::step);
        for _ in 0..REPAIRS_AT_ONCE {
            repeat(&mut tasks, shared, "repair", repair::step);
        }
    }
    tasks
}

/// A step says whether there is more to do at once. Of failures in a row, the first is a warning.
fn repeat<F>(
    tasks: &mut JoinSet<()>,
    shared: &Arc<Shared>,
    work: &'static str,
    step: impl Fn(Arc<Shared>) -> F + Send + 'static,
) where
    F: Future<Output = Result<bool>> + Send,
{
    let shared = shared.clone();
    tasks.spawn(async move {
        let mut is_failing = false;
        loop {
            let outcome = step(shared.clone()).await;
            match &outcome {
                Err(error) if is_failing => tracing::debug!(
                    work,
                    cause = error.to_string(),
                    "background work has failed again"
                ),
                Err(error) => tracing::warn!(
                    work,
                    cause = error.to_string(),
                    "background work has failed, and will be tried again"
                ),
                Ok(_) => {}
            }
            is_failing = outcome.is_err();
            if !outcome.unwrap_or(false) {
                sleep(IDLE_PAUSE).await;
            }
        }
    });
}
