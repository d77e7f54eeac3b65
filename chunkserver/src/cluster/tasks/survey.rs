//! Keeps a gateway's view of the nodes fresh, and notices a catalog that has been restored.

use std::sync::Arc;

use futures::future::join_all;

use crate::Result;
use crate::cluster::catalog::{NodeMode, NodeRecord};
use crate::cluster::nodes::{Member, Node, View};
use crate::cluster::shared::Shared;

pub async fn run(shared: &Shared) -> Result<()> {
    let _turn = shared.survey_turn.lock().await;
    let view = Arc::new(load(shared).await?);
    // A node that has just been added is not taken for one that is away.
    join_all(Vec::from_iter(
        view.members
            .values()
            .map(|member| member.node.first_probed()),
    ))
    .await;
    shared.set_view(view.clone());
    let (mark, is_of_most_nodes) = view.mark();
    let wanted_mark = &shared.node_watch.wanted_mark;
    let mark = mark.max(*wanted_mark.lock());
    let mark = shared.catalog.compare(mark).await?;
    if !shared.options.has_upkeep {
        return Ok(());
    }
    let capacity = |member: &Member| Some(member.node.probe().ok()?.capacity_bytes);
    let capacities = Vec::from_iter(
        view.members
            .iter()
            .map(|(id, member)| (*id, capacity(member))),
    );
    shared.catalog.note_probes(&capacities).await?;
    if let Some(next) = shared.catalog.next_epoch(mark, is_of_most_nodes).await? {
        *wanted_mark.lock() = next;
    }
    Ok(())
}

async fn load(shared: &Shared) -> Result<View> {
    let identity = shared.catalog.identity().await?;
    let records = shared.catalog.nodes().await?;
    let old = shared.view();
    let members = records
        .into_iter()
        .map(|record| (record.id, member(shared, &old, record)));
    Ok(View {
        data_shards: identity.data_shards,
        parity_shards: identity.parity_shards,
        members: members.collect(),
        random: shared.random.clone(),
    })
}

fn member(shared: &Shared, old: &View, record: NodeRecord) -> Member {
    let node = match old.members.get(&record.id) {
        Some(old) if old.node.url == record.url && old.node.pool == record.pool => old.node.clone(),
        _ => Arc::new(Node::watched(&record, &shared.node_watch)),
    };
    Member {
        node,
        domain: record.domain,
        mode: match record.mode {
            // One that has been turned off will never delete its garbage.
            NodeMode::Draining if record.is_written_off => NodeMode::Failed,
            mode => mode,
        },
        is_written_off: record.is_written_off,
        capacity_bytes: record.capacity_bytes,
    }
}

/// Whether the catalog is known not to be an older one. Nothing is deleted from nodes otherwise.
pub async fn is_trusted(shared: &Shared) -> Result<bool> {
    let (mark, is_of_most_nodes) = shared.view().mark();
    Ok(is_of_most_nodes && shared.catalog.is_trusted(mark).await?)
}
