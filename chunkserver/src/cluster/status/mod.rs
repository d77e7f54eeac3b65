//! What a cluster reports about itself, with advice.

mod advice;
mod facts;
mod values;

use facts::Facts;
pub use values::{ClusterStatus, NodeState, NodeStatus};

use super::log_watch::LAG_MAX;
use super::shared::Shared;
use crate::{Health, Result};

pub(super) async fn read(shared: &Shared) -> Result<ClusterStatus> {
    let facts = Facts::gather(shared).await?;
    let Facts {
        view,
        summary,
        report,
        ..
    } = &facts;
    let nodes = Vec::from_iter(view.members.values().map(|member| facts.describe(member)));
    let live_bytes = report.totals.bytes as u64;
    let mut status = ClusterStatus {
        cluster_id: shared.names.id(),
        data_shards: view.data_shards,
        parity_shards: view.parity_shards,
        health: Health::Ok,
        failures_tolerated: facts.failures_tolerated(&nodes),
        catalog_failures_tolerated: summary.standbys_awaited.min(summary.standbys_streaming),
        is_catalog_in_doubt: facts.objection.is_some(),
        log_lag_seconds: report.lag.as_secs_f64(),
        gateways: summary.gateways.len(),
        clocks: summary.has_buckets.then(|| shared.clock.read()),
        chunks: report.totals.chunks as u64,
        lost_chunks: summary.lost_chunks,
        live_bytes,
        capacity_bytes: view.capacity_bytes(),
        writable_bytes: view.writable_bytes(live_bytes),
        usable_share: facts.usable_share(),
        repairs: summary.repairs,
        conversions: summary.conversions,
        unclaimed_blobs: summary.unclaimed_blobs,
        advice: Vec::new(),
        nodes,
        workers: shared.workers.statuses(),
    };
    status.health = health(&status, &facts);
    status.advice = advice::advise(&status, &facts);
    (status.advice).extend(status.clocks.and_then(|_| shared.clock.advice()));
    Ok(status)
}

fn health(status: &ClusterStatus, facts: &Facts) -> Health {
    let view = &facts.view;
    let is_ailing = |node: &NodeStatus| matches!(node.state, NodeState::Away | NodeState::Impaired);
    if facts.objection.is_some() {
        Health::Unavailable
    } else if status.lost_chunks > 0 {
        Health::DataLoss
    } else if facts.commit_failure.is_some() || facts.lacks_too_many_hosts(&status.nodes) {
        Health::Unavailable
    } else if view.width_now().is_err() || (facts.report.lag > LAG_MAX && !facts.lacks_gateway()) {
        Health::ReadOnly
    } else if status.failures_tolerated < view.parity_shards
        || status.nodes.iter().any(is_ailing)
        || view.lacks_hosts()
        || facts.lacks_gateway()
        || facts.report.state.head.is_miscounted
    {
        Health::Degraded
    } else {
        Health::Ok
    }
}
