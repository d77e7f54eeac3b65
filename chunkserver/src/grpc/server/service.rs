//! What all gRPC connections and calls of a server share.

use std::sync::Arc;
use std::time::Duration;

use http::HeaderMap;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::backend::Backend;
use super::codes::Codes;
use super::memory::Memory;
use super::routes::{report_health, routes};
use crate::grpc::messages::{CALLER_HEADER, GATEWAY_CALLER};
use crate::{Chunks, Result, Store};

pub(crate) struct Service {
    /// For gateways.
    all_chunks: Arc<dyn Chunks>,
    /// For all other callers. On a node it keeps them off the keys that belong to a cluster.
    guarded_chunks: Arc<dyn Chunks>,
    pub memory: Memory,
    pub(super) routes: Routes,
    pub(super) codes: Arc<Codes>,
    /// A permit for each call that may be in progress.
    pub(super) streams: Semaphore,
    pub(super) streams_max: usize,
    pub(super) idle_timeout: Duration,
    pub(super) stopping: CancellationToken,
    health: HealthReporter,
}

impl Service {
    pub async fn new(
        backend: Arc<dyn Backend>,
        streams_max: usize,
        idle_timeout: Duration,
        stopping: CancellationToken,
    ) -> Result<Self> {
        let health = HealthReporter::new();
        report_health(&health, ServingStatus::Serving).await;
        let chunks = backend.chunks();
        let pool = chunks.info().await?;
        let budget_bytes = backend.status().await?.memory_budget_bytes;
        let codes = Arc::new(Codes::new(&pool)?);
        let guarded_chunks = backend.store().map(Store::guarded);
        Ok(Self {
            guarded_chunks: guarded_chunks.unwrap_or_else(|_| chunks.clone()),
            all_chunks: chunks,
            memory: Memory::new(budget_bytes, codes.message_bytes_max()),
            routes: routes(backend, codes.clone(), &health),
            codes,
            streams: Semaphore::new(streams_max),
            streams_max,
            idle_timeout,
            stopping,
            health,
        })
    }

    /// The chunks as a call with these headers sees them. Anyone can claim to be a gateway: the
    /// guard is against slips, and roles decide what a caller may do.
    pub(super) fn chunks_for(&self, headers: &HeaderMap) -> &Arc<dyn Chunks> {
        match headers.get(CALLER_HEADER) {
            Some(caller) if caller == GATEWAY_CALLER => &self.all_chunks,
            _ => &self.guarded_chunks,
        }
    }

    /// Runs a check against the codes. If it fails, it is repeated once the pool's code is known for
    /// sure, because that may have changed.
    pub(super) async fn check_codes<T>(&self, check: impl Fn(&Codes) -> Result<T>) -> Result<T> {
        if let Ok(outcome) = check(&self.codes) {
            return Ok(outcome);
        }
        self.codes.learn(&self.all_chunks.info().await?)?;
        check(&self.codes)
    }

    /// Keeps the windows sized until `shutdown` resolves. Then it tells those who watch the
    /// server's health, and cancels `stopping`.
    pub async fn run_until(&self, shutdown: impl Future<Output = ()>) {
        tokio::select! {
            () = shutdown => {}
            () = self.memory.windows.regrow() => {}
        }
        report_health(&self.health, ServingStatus::NotServing).await;
        self.stopping.cancel();
    }
}
