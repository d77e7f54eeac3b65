//! A gateway's metrics, and its status page.

use http::StatusCode;
use maud::{DOCTYPE, html};
use prometheus::Registry;

use super::metrics::registry;
use super::page::size;
use super::pool_metrics::{self, Family, HEALTHS, Row};
use super::{buckets, health_name};
use crate::cluster::{ClusterStatus, NodeState};
use crate::daemon::Context;
use crate::{Clocks, Cluster, S3Usage};

#[rustfmt::skip]
const CLUSTER: [Row<ClusterStatus>; 15] = [
    ("cluster_failures_tolerated", "How many more hosts the worst-off data can lose.", |s| s.failures_tolerated as f64),
    ("cluster_parity_shards", "How many hosts the data is meant to survive.", |s| s.parity_shards as f64),
    ("cluster_catalog_failures_tolerated", "The standbys that are streaming and that a commit of the catalog waits for.", |s| s.catalog_failures_tolerated as f64),
    ("cluster_catalog_in_doubt", "1 if the catalog is refused: it is a copy, or is behind the log on the nodes.", |s| s.is_catalog_in_doubt.into()),
    ("cluster_log_lag_seconds", "The age of the oldest change that is not in the log on the nodes.", |s| s.log_lag_seconds),
    ("cluster_unclaimed_blobs", "Blobs on the nodes that the catalog does not know.", |s| s.unclaimed_blobs as f64),
    ("cluster_conversions", "Blobs that are to be rewritten in the cluster's layout.", |s| s.conversions as f64),
    ("cluster_writable_bytes", "How much more could be placed on the nodes now.", |s| s.writable_bytes as f64),
    ("cluster_problems", "Problems that status gives advice on.", |s| s.advice.len() as f64),
    ("clock_gap_seconds", "How far the host's clock is ahead of the store's; 0 without S3 buckets.", |s| s.clocks.map_or(0.0, Clocks::gap_seconds)),
    ("cluster_chunks", "Chunks in the cluster.", |s| s.chunks as f64),
    ("cluster_lost_chunks", "Chunks that lack too many shards to be read.", |s| s.lost_chunks as f64),
    ("cluster_live_bytes", "The sum of the chunks' lengths.", |s| s.live_bytes as f64),
    ("cluster_capacity_bytes", "What users can store.", |s| s.capacity_bytes as f64),
    ("cluster_repairs", "Blobs that wait for repair, a drain or a move.", |s| s.repairs as f64),
];

const STATES: [(NodeState, &str); 5] = [
    (NodeState::Online, "online"),
    (NodeState::Away, "away"),
    (NodeState::Impaired, "impaired"),
    (NodeState::Draining, "draining"),
    (NodeState::Failed, "failed"),
];

pub(super) async fn content(
    context: &Context,
    cluster: &Cluster,
    path: &str,
) -> Result<(&'static str, String), (StatusCode, String)> {
    let (status, usage, backlogs) = tokio::join!(
        cluster.status(),
        buckets::read(context),
        buckets::backlogs(context)
    );
    match (path, status) {
        ("/metrics", status) => {
            let registry = collect(status.ok());
            buckets::collect(&registry, usage.as_ref());
            backlogs(&registry);
            Ok((prometheus::TEXT_FORMAT, context.metrics.render(registry)))
        }
        ("/", Ok(status)) => Ok(("text/html", page(&status, usage.as_ref()))),
        ("/", Err(error)) => Err((StatusCode::SERVICE_UNAVAILABLE, error.to_string())),
        _ => Err((StatusCode::NOT_FOUND, "there are / and /metrics".into())),
    }
}

fn collect(status: Option<ClusterStatus>) -> Registry {
    let registry = registry();
    let family = |name, help, labels: &[&str]| Family::new(&registry, name, help, labels);
    family("cluster_catalog_up", "1 if the catalog answers.", &[])
        .add(&[], status.is_some().into());
    let Some(status) = status else {
        return registry;
    };
    for (name, help, value) in CLUSTER {
        family(name, help, &[]).add(&[], value(&status));
    }
    pool_metrics::workers(&registry, &status.workers);
    let healths = family("cluster_health", "1 for the cluster's health.", &["health"]);
    for health in HEALTHS {
        healths.add(&[health_name(health)], (health == status.health).into());
    }
    let labels = ["node", "url", "domain", "state"];
    let states = family("cluster_node_state", "1 for the node's state.", &labels);
    for node in &status.nodes {
        for (state, name) in STATES {
            let labels = [&node.id.to_string(), &node.url, &node.domain, name];
            states.add(&labels, (state == node.state).into());
        }
    }
    registry
}

fn page(status: &ClusterStatus, usage: Option<&S3Usage>) -> String {
    let markup = html! {
        (DOCTYPE)
        meta http-equiv="refresh" content="10";
        title { "chunkserver gateway" }
        style { "body { font-family: sans-serif; margin: 2em } th, td { text-align: left; padding-right: 2em }" }
        h1 { "The cluster is " (health_name(status.health)) }
        p {
            (status.data_shards) "+" (status.parity_shards) "; host failures tolerated: " (status.failures_tolerated) "; "
            (status.chunks) " chunks hold " (size(status.live_bytes)) " of " (size(status.capacity_bytes))
        }
        @for advice in &status.advice {
            p { b { (advice.subject) } ": " (advice.problem) br; "To do: " (advice.action) }
        }
        table {
            tr { th { "Node" } th { "State" } th { "URL" } th { "Domain" } th { "Capacity" } th { "Free" } }
            @for node in &status.nodes {
                tr {
                    td { (node.id) } td { (format!("{:?}", node.state).to_lowercase()) } td { (node.url) } td { (node.domain) }
                    td { (size(node.capacity_bytes)) } td { (node.writable_bytes.map_or("-".into(), size)) }
                }
            }
        }
        (super::page::workers(&status.workers))
        (buckets::render(usage))
    };
    markup.into_string()
}
