//! What all gRPC connections and calls of a server share.

use std::sync::Arc;
use std::time::Duration;

use chunkserver_ec::Codec;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use tonic::service::Routes;
use tonic_health::ServingStatus;
use tonic_health::server::HealthReporter;

use super::backend::Backend;
use super::memory::Memory;
use super::routes::{report_health, routes};
use crate::grpc::messages::stripe;
use crate::{Chunks, Result};

pub(crate) struct Service {
    pub chunks: Arc<dyn Chunks>,
    pub memory: Memory,
    pub(super) routes: Routes,
    pub(super) codec: Codec,
    pub(super) message_bytes_max: usize,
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
        let message_bytes_max = stripe::message_bytes_max(pool.data_shards + pool.parity_shards);
        Ok(Self {
            chunks,
            memory: Memory::new(budget_bytes, message_bytes_max),
            routes: routes(backend, &health),
            codec: stripe::codec(&pool)?,
            message_bytes_max,
            streams: Semaphore::new(streams_max),
            streams_max,
            idle_timeout,
            stopping,
            health,
        })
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
