//! `--wait`: following the gateways' work through the cluster's status.

use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use chunkserver::cluster::ClusterStatus;
use chunkserver::{Advice, Cluster};

use crate::cli::commands::status::one_line;
use crate::cli::progress;

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// A gateway may be restarting.
const GATEWAY_PATIENCE: Duration = Duration::from_secs(15);

/// Waits for the gateways' work, unless something else has to happen first.
pub(super) async fn wait(
    cluster: &Cluster,
    is_done: impl Fn(&ClusterStatus) -> bool,
) -> Result<ClusterStatus> {
    let spinner = progress::spinner("waiting for the gateways");
    let mut gateway_seen = Instant::now();
    loop {
        let status = cluster.status().await?;
        if is_done(&status) {
            return Ok(status);
        }
        ensure!(
            status.lost_chunks == 0,
            "chunks that lack too many shards: {}; `chunkserver ls --lost` names them",
            status.lost_chunks
        );
        if status.gateways > 0 {
            gateway_seen = Instant::now();
        }
        let repairs = status.repairs + status.conversions;
        let is_obstacle = |advice: &&Advice| match &*advice.subject {
            "hosts" | "repairs" => repairs > 0,
            "gateways" => gateway_seen.elapsed() > GATEWAY_PATIENCE,
            "catalog" => status.is_catalog_in_doubt,
            _ => false,
        };
        if let Some(obstacle) = status.advice.iter().find(is_obstacle) {
            bail!(one_line(obstacle));
        }
        let label = format!("waiting for the gateways; blobs to move or rewrite: {repairs}");
        spinner.set_prefix(label);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
