//! The nodes.

use std::time::Duration;

use async_trait::async_trait;

use super::server::Connection;
use super::tables::{NodeRow, Step};
use crate::Result;
use crate::cluster::catalog::{NewNode, NodeMode, NodeRecord, Nodes};
use crate::cluster::format::names::{BlobId, NodeId};

const SCRUB_INTERVAL: Duration = Duration::from_secs(7 * 24 * 3600);

impl Step<'_> {
    pub fn node_mut(&mut self, id: NodeId) -> &mut NodeRow {
        self.edit().nodes.get_mut(&id).expect("the node exists")
    }

    fn queue_anew(&mut self, id: NodeId) {
        let nodes = self.edit().nodes.values_mut();
        for node in nodes.filter(|node| node.id == id || node.is_to_be_emptied()) {
            node.queued_at = None;
        }
    }
}

#[async_trait]
impl Nodes for Connection {
    async fn nodes(&self) -> Result<Vec<NodeRecord>> {
        self.run(|step| step.nodes.values().filter_map(NodeRow::record).collect())
            .await
    }

    async fn add_node(&self, node: NewNode<'_>) -> Result<Option<NodeId>> {
        self.run(|step| {
            let known = step.nodes.values().find(|known| known.pool == node.pool);
            let domain = node
                .domain
                .or(known.map(|known| &*known.domain))
                .unwrap_or(node.host);
            if known.is_some_and(|known| {
                known.domain != domain
                    && known.mode.is_some()
                    && step.has_shards_or_intents(known.id)
            }) {
                return None;
            }
            let id = known.map_or(step.nodes.len() as NodeId + 1, |known| known.id);
            let row = NodeRow {
                id,
                pool: node.pool,
                url: node.url.into(),
                domain: domain.into(),
                mode: Some(NodeMode::Active),
                away_since: None,
                is_overdue: false,
                capacity_bytes: node.capacity_bytes,
                queued_at: None,
                scrubbed_to: None,
                scrub_due: step.now,
            };
            step.edit().nodes.insert(id, row);
            step.queue_anew(id);
            Some(id)
        })
        .await
    }

    async fn set_mode(&self, node: NodeId, mode: NodeMode) -> Result<bool> {
        self.run(|step| {
            let exists = step.nodes.get(&node).is_some_and(|row| row.mode.is_some());
            if exists {
                step.node_mut(node).mode = Some(mode);
                step.queue_anew(node);
            }
            exists
        })
        .await
    }

    async fn note_probes(&self, capacities: &[(NodeId, Option<u64>)]) -> Result<()> {
        self.run(|step| {
            for &(id, capacity) in capacities {
                let Some(old) = step.nodes.get(&id) else {
                    continue;
                };
                let away_since = capacity
                    .is_none()
                    .then(|| old.away_since.unwrap_or(step.now));
                let is_overdue =
                    away_since.is_some_and(|since| since + step.terms.repair_grace <= step.now);
                let capacity_bytes = capacity.unwrap_or(old.capacity_bytes);
                let was_overdue = old.is_overdue;
                if (away_since, is_overdue, capacity_bytes)
                    != (old.away_since, was_overdue, old.capacity_bytes)
                {
                    let row = step.node_mut(id);
                    row.away_since = away_since;
                    row.is_overdue = is_overdue;
                    row.capacity_bytes = capacity_bytes;
                }
                if is_overdue != was_overdue {
                    step.queue_anew(id);
                }
            }
        })
        .await
    }

    async fn remove_emptied_nodes(&self) -> Result<Vec<NodeId>> {
        self.run(|step| {
            let has_left = |node: &NodeId| step.nodes[node].mode.is_none();
            for garbage in
                Vec::from_iter(step.garbage.keys().filter(|key| has_left(&key.0)).copied())
            {
                step.edit().garbage.remove(&garbage);
            }
            let is_emptied = |node: &&NodeRow| {
                matches!(node.mode, Some(NodeMode::Draining | NodeMode::Failed))
                    && !step.has_shards_or_intents(node.id)
                    && !step.garbage.keys().any(|(holder, _)| *holder == node.id)
            };
            let emptied =
                Vec::from_iter(step.nodes.values().filter(is_emptied).map(|node| node.id));
            emptied.iter().for_each(|&id| step.node_mut(id).mode = None);
            emptied
        })
        .await
    }

    async fn start_scrub(&self) -> Result<()> {
        self.run(|step| {
            let now = step.now;
            for node in step.edit().nodes.values_mut() {
                node.scrub_due = now;
                node.scrubbed_to = None;
            }
        })
        .await
    }

    async fn scrubs_due(&self) -> Result<Vec<(NodeId, Option<BlobId>)>> {
        self.run(|step| {
            let due = step
                .nodes
                .values()
                .filter(|node| node.scrub_due <= step.now);
            due.map(|node| (node.id, node.scrubbed_to)).collect()
        })
        .await
    }

    async fn advance_scrub(
        &self,
        node: NodeId,
        from: Option<BlobId>,
        to: Option<BlobId>,
    ) -> Result<()> {
        self.run(|step| {
            let next_pass = step.now + SCRUB_INTERVAL;
            if step
                .nodes
                .get(&node)
                .is_some_and(|row| row.scrubbed_to == from)
            {
                let row = step.node_mut(node);
                row.scrubbed_to = to;
                row.scrub_due = to.map_or(next_pass, |_| row.scrub_due);
            }
        })
        .await
    }
}
