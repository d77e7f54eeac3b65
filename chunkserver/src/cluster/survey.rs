//! Keeps a gateway's view of the nodes fresh.

use std::sync::Arc;

use super::nodes::{Node, View};
use super::shared::Shared;
use crate::Result;

pub async fn run(shared: &Shared) -> Result<()> {
    let _turn = shared.survey_turn.lock().await;
    let identity = shared.catalog.identity().await?;
    let records = shared.catalog.nodes().await?;
    let old = shared.view();
    let mut view = View::new(identity, records, shared.random.clone(), |record| match old
        .members
        .get(&record.id)
    {
        Some(old) if old.node.url == record.url && old.node.pool == record.pool => old.node.clone(),
        _ => Arc::new(Node::watched(record, &shared.node_watch)),
    });
    if let Some(report) = shared.log.last_report() {
        view.reserve_for_log(report.state.head.snapshot_bytes + report.state.head.change_bytes);
    }
    // A node that has just been added is not taken for one that is away.
    view.first_probed().await;
    shared.set_view(Arc::new(view));
    Ok(())
}
