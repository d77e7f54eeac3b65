//! Bringing a catalog of an earlier release up to date.

use std::sync::Arc;

use super::catalog::{Catalog, Identity};
use super::nodes::{Node, NodeWatch, View};
use super::options::ClusterOptions;
use crate::Result;
use crate::api::ruled_out;

/// Nothing is deleted until the first snapshot is on the nodes. So a cluster without room for it
/// stays with its old gateways, which can still make room.
pub async fn run(
    options: &ClusterOptions,
    catalog: &dyn Catalog,
    identity: Identity,
    watch: &NodeWatch,
) -> Result<()> {
    let Some(needed) = catalog.migration_bytes().await? else {
        return Ok(());
    };
    if options.is_read_only() {
        return Err(ruled_out(
            "the catalog is of an earlier release, and --read-only does not upgrade it; use that \
             release's gateway, or run `chunkserver cluster status` on this copy first"
                .into(),
        ));
    }
    let records = catalog.nodes().await?;
    let view = View::new(identity, records, options.random.clone(), |record| {
        Arc::new(Node::watched(record, watch))
    });
    view.first_probed().await;
    let room = view.room_for_log();
    if view.is_spread(|_| true) && room < needed {
        let away = view
            .members
            .values()
            .find_map(|member| member.node.probe().err());
        return Err(ruled_out(format!(
            "the catalog was not upgraded: its copy on the nodes needs up to {needed} bytes on each \
             of {} hosts, and the nodes that answer have room for {room}{}. Bring nodes back, or use \
             the earlier release to delete chunks or add a node",
            identity.parity_shards + 1,
            away.map(|error| format!(" ({error})")).unwrap_or_default(),
        )));
    }
    tracing::info!("upgrading the catalog; this waits for any dump of it that is under way");
    catalog.migrate().await
}
