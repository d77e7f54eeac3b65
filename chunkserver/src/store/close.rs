//! Closing a store: its last flush, its last checkpoint, and the end of its tasks.

use std::sync::Arc;
use std::time::Duration;

use super::engine::Engine;
use super::shared::Shared;
use super::tasks::roots;
use super::write;
use crate::{Error, Result};

/// The longest that closing waits for the drives, at each of its steps.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn close(shared: &Arc<Shared>) -> Result<()> {
    if !shared.step(Engine::start_closing) {
        shared.tasks.stop.cancelled().await;
        shared.tasks.end().await;
        return Ok(());
    }
    let _stop = shared.tasks.stop.clone().drop_guard();
    let late = |_| {
        shared.look(|engine| {
            engine
                .pool()
                .drives()
                .unavailable("the drives did not take the last writes in time")
        })
    };
    let flushed = tokio::time::timeout(CLOSE_TIMEOUT, write::flush(shared, None))
        .await
        .map_err(late)
        .flatten();
    // The checkpoint only shortens the next open, so its failure loses nothing.
    let _ = tokio::time::timeout(CLOSE_TIMEOUT, async {
        shared.step(|engine| engine.close_where(|_| true));
        shared.checkpoint().await?;
        roots::settle(shared).await;
        Ok::<_, Error>(())
    })
    .await;
    shared.tasks.end().await;
    flushed
}
