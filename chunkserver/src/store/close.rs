//! Closing a store: its last flush, its last checkpoint, and the end of its tasks.

use std::sync::Arc;
use std::time::Duration;

use super::shared::Shared;
use super::tasks::roots;
use super::{progress, write};
use crate::Result;

/// Each step of closing is given up once the drives have made no progress for this long.
const PATIENCE: Duration = Duration::from_secs(10);
const STAGE: &str = "closing";

pub async fn close(shared: &Arc<Shared>) -> Result<()> {
    let is_first = shared.try_step(|engine| Ok(engine.start_closing()));
    let flushed = if is_first.unwrap_or(false) {
        let _stop = shared.tasks.stop.clone().drop_guard();
        shared.wake_waiters();
        shared.while_open(save(shared)).await
    } else {
        shared.tasks.stop.cancelled().await;
        Ok(())
    };
    shared.tasks.end().await;
    shared.tasks.failure.check().and(flushed)
}

/// Flushes, and writes a checkpoint. Returns the outcome of the flush.
async fn save(shared: &Arc<Shared>) -> Result<()> {
    let flushed = unless_stalled(shared, write::flush(shared, None)).await;
    let flushed = flushed.inspect(|()| progress::report(STAGE));
    shared.step(|engine| engine.reports_mut().has_made_last_flush = flushed.is_ok());
    let checkpoint = async {
        shared.step(|engine| engine.close_where(|_| true));
        shared.checkpoint().await?;
        roots::settle(shared).await;
        Ok(())
    };
    // The checkpoint shortens the next open and records the clean stop. Its failure loses nothing.
    if let Err(error) = unless_stalled(shared, checkpoint).await {
        tracing::warn!(%error, "the last checkpoint is incomplete, so the next open may take longer");
    }
    flushed
}

async fn unless_stalled(shared: &Shared, work: impl Future<Output = Result<()>>) -> Result<()> {
    tokio::select! {
        biased;
        outcome = work => outcome,
        () = progress::report_until_stalled(shared, STAGE, PATIENCE) => {
            let what = "the drives did not take the last writes in time";
            Err(shared.look(|engine| engine.drives().unavailable(what)))
        }
    }
}
