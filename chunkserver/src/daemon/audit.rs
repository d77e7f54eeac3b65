//! Showing in the status and the metrics how the audit log fares.

use std::time::Duration;

use tokio::time::sleep;

use super::Context;
use crate::grpc::server::Backend;

const WATCH_INTERVAL: Duration = Duration::from_secs(1);
/// How long a server that stops waits for its last lines.
const FLUSH_TIME_MAX: Duration = Duration::from_secs(5);

/// Returns when the server stops.
pub(super) async fn watch(context: &Context) {
    let Some(log) = &context.audit_log else {
        return;
    };
    let worker = context.storage.private().workers().named("audit_log");
    let counter = &context.metrics.audit_lost_lines;
    while !context.stopping.is_cancelled() {
        let lost_lines = log.lost_lines() - counter.get();
        counter.inc_by(lost_lines);
        match log.trouble() {
            Some(cause) => worker.fail(cause),
            None if lost_lines > 0 => worker.fail("lines come faster than the file takes them"),
            None => worker.clear_failure(),
        }
        (context.stopping.run_until_cancelled(sleep(WATCH_INTERVAL))).await;
    }
}

/// Waits for the last lines, but not for a disk that hangs.
pub(super) async fn flush(context: &Context) {
    let Some(log) = context.audit_log.clone() else {
        return;
    };
    let flushed = tokio::task::spawn_blocking(move || log.flush(FLUSH_TIME_MAX));
    if !flushed.await.unwrap_or(false) {
        tracing::error!("the last lines of the audit log could not be written");
    }
}
