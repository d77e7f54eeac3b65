//! `cluster status` as text.

use chunkserver::cluster::{ClusterStatus, NodeStatus};

use crate::cli::commands::status::{advice, percent, word};
use crate::cli::output;
use crate::cli::units::size;

pub(super) fn describe(status: &ClusterStatus) -> String {
    let row = |node: &NodeStatus| {
        vec![
            node.id.to_string(),
            word(node.state),
            node.url.clone(),
            node.domain.clone(),
            size(node.capacity_bytes),
            node.writable_bytes.map_or("-".into(), size),
        ]
    };
    let titles = [">id", "state", "url", "domain", ">capacity", ">free"];
    let nodes = output::table(&titles, status.nodes.iter().map(row));
    let mut lines = vec![
        format!(
            "cluster   {}, {}+{}",
            status.cluster_id, status.data_shards, status.parity_shards
        ),
        format!(
            "health    {}; host failures tolerated: {}",
            word(status.health),
            status.failures_tolerated
        ),
        format!("chunks    {}, holding {}", status.chunks, fill(status)),
    ];
    lines.extend(status.usable_share.map(|share| {
        format!(
            "usable    {:.0}% of the drives, after the parity of the pools and of the cluster",
            100.0 * share
        )
    }));
    lines.push(format!("gateways  {}", status.gateways));
    lines.push(format!("repairs   {} blobs", status.repairs));
    if status.conversions > 0 {
        lines.push(format!(
            "layout    {} blobs are still to be rewritten",
            status.conversions
        ));
    }
    format!("{}\n\n{}{nodes}", lines.join("\n"), advice(&status.advice))
}

fn fill(status: &ClusterStatus) -> String {
    let live = size(status.live_bytes);
    if status.live_bytes > status.capacity_bytes {
        return format!("{live}, more than the hosts in use can hold");
    }
    let share = percent(status.live_bytes, status.capacity_bytes);
    let capacity = size(status.capacity_bytes);
    format!(
        "{live} of {capacity} ({share}); room now for {}",
        size(status.writable_bytes)
    )
}
