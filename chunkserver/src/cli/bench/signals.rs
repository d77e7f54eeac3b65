//! Lets a benchmark tidy up when it is interrupted.

use anyhow::Result;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use crate::cli::output;
use crate::cli::process::Stop;

/// Watches for SIGINT and SIGTERM until the handle is dropped. The first signal cancels `stop`.
/// The second ends the process.
pub fn cancel_on_interrupt(stop: CancellationToken) -> Result<AbortOnDropHandle<()>> {
    let mut signals = Stop::listen()?;
    let watcher = tokio::spawn(async move {
        loop {
            signals.requested().await;
            if stop.is_cancelled() {
                output::note("error: interrupted again; the benchmark's data is left behind");
                std::process::exit(1);
            }
            output::note("removing the benchmark's data; interrupt again to leave it");
            stop.cancel();
        }
    });
    Ok(AbortOnDropHandle::new(watcher))
}
