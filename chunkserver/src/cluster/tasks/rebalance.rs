//! Queueing moves to a host with more free space than new blobs could use. Repair carries them out.

use std::time::Duration;

use tokio::time::sleep;

use crate::Result;
use crate::cluster::format::names::random_id;
use crate::cluster::shared::Shared;

const POLL_INTERVAL: Duration = Duration::from_secs(2);
/// After so many polls without repairs, the shards that have moved are gone from their old nodes,
/// and the probes show it.
const QUIET_POLLS: u32 = 5;
/// The pause if no blob can make the moves that are wanted.
const REST: Duration = Duration::from_secs(60);

/// Returns how long to wait before the next step.
pub async fn step(shared: &Shared) -> Result<Duration> {
    let catalog = &shared.catalog;
    for _ in 0..QUIET_POLLS {
        if shared.view().wanted_moves().is_empty() || catalog.has_repairs().await? {
            return Ok(POLL_INTERVAL);
        }
        sleep(POLL_INTERVAL).await;
    }
    if catalog.has_repairs().await?
        || !catalog
            .take_turn("rebalance", POLL_INTERVAL * QUIET_POLLS)
            .await?
    {
        return Ok(POLL_INTERVAL);
    }
    let mut queued = 0;
    for (wanted, bytes) in shared.view().wanted_moves() {
        queued += catalog
            .queue_moves(wanted, bytes, random_id(&shared.random))
            .await?;
    }
    Ok(if queued == 0 { REST } else { POLL_INTERVAL })
}
