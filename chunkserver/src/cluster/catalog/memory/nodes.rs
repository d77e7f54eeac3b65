//! The nodes.

use std::time::Duration;

use async_trait::async_trait;

use super::server::Connection;
use super::tables::{Changed, NodeRow, Step};
use crate::Result;
use crate::cluster::catalog::{NewNode, NodeMode, NodeRecord, Nodes, ScrubCursor};
use crate::cluster::format::names::{BlobId, NodeId};

const SCRUB_INTERVAL: Duration = Duration::from_secs(7 * 24 * 3600);

impl Step<'_> {
    pub fn node_mut(&mut self, id: NodeId) -> &mut NodeRow {
        self.edit().nodes.get_mut(&id).expect("the node exists")
    }

    pub fn start_scrub(&mut self, id: NodeId, is_suspect: bool) {
        let now = self.now;
        let row = self.node_mut(id);
        row.scrub_due = now;
        row.scrubbed_to = None;
        row.scrub_round += 1;
        row.is_suspect |= is_suspect;
        if is_suspect {
            self.log_change(Changed::Setup);
        }
    }

    fn set_mode(&mut self, id: NodeId, mode: Option<NodeMode>) {
        self.node_mut(id).mode = mode;
        self.log_change(Changed::Setup);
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
        self.call_ungated(|step| {
            step.identity()?;
            Ok(step.nodes.values().filter_map(NodeRow::record).collect())
        })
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
            let last = step.nodes.keys().last().copied().unwrap_or(0);
            let id = known.map_or(last + 1, |known| known.id);
            let record = NodeRecord {
                id,
                pool: node.pool,
                url: node.url.into(),
                domain: domain.into(),
                mode: NodeMode::Active,
                is_written_off: false,
                is_suspect: known.is_some_and(|known| known.is_suspect),
                capacity_bytes: node.capacity_bytes,
            };
            let row = NodeRow {
                scrub_round: known.map_or(0, |known| known.scrub_round + 1),
                ..NodeRow::new(&record, step.now)
            };
            step.edit().nodes.insert(id, row);
            step.log_change(Changed::Setup);
            step.queue_anew(id);
            Some(id)
        })
        .await
    }

    async fn set_mode(&self, node: NodeId, mode: NodeMode) -> Result<bool> {
        self.run(|step| {
            let exists = step.nodes.get(&node).is_some_and(|row| row.mode.is_some());
            if exists {
                step.set_mode(node, Some(mode));
                if mode == NodeMode::Draining {
                    step.start_scrub(node, false);
                }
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

    async fn remove_emptied_nodes(&self, needed: &[NodeId]) -> Result<Vec<NodeId>> {
        self.run(|step| {
            let has_left = |node: &NodeId| step.nodes[node].mode.is_none();
            for garbage in
                Vec::from_iter(step.garbage.keys().filter(|key| has_left(&key.0)).copied())
            {
                step.edit().garbage.remove(&garbage);
            }
            let has_left = |row: &&(_, NodeId, _)| step.nodes[&row.1].mode.is_none();
            for row in Vec::from_iter(step.unclaimed.iter().filter(has_left).copied()) {
                step.edit().unclaimed.remove(&row);
            }
            let is_emptied = |node: &&NodeRow| {
                let is_awaited = node.scrub_due <= step.now
                    || needed.contains(&node.id)
                    || step.has_unclaimed(node.id);
                matches!(node.mode, Some(NodeMode::Draining | NodeMode::Failed))
                    && (node.is_written_off() || !is_awaited)
                    && !step.has_shards_or_intents(node.id)
                    && !step.garbage.keys().any(|(holder, _)| *holder == node.id)
            };
            let emptied =
                Vec::from_iter(step.nodes.values().filter(is_emptied).map(|node| node.id));
            emptied.iter().for_each(|&id| step.set_mode(id, None));
            emptied
        })
        .await
    }

    async fn suspect_node(&self, node: NodeId) -> Result<()> {
        self.run(|step| {
            if step.nodes.contains_key(&node) {
                step.start_scrub(node, true);
            }
        })
        .await
    }

    async fn start_scrub(&self) -> Result<()> {
        self.run(|step| {
            for node in Vec::from_iter(step.nodes.keys().copied()) {
                step.start_scrub(node, false);
            }
        })
        .await
    }

    async fn scrubs_due(&self) -> Result<Vec<ScrubCursor>> {
        self.run(|step| {
            let due = (step.nodes.values()).filter(|node| node.scrub_due <= step.now);
            due.map(scrub_cursor).collect()
        })
        .await
    }

    async fn advance_scrub(&self, from: ScrubCursor, to: Option<BlobId>) -> Result<()> {
        self.run(|step| {
            if step.nodes.get(&from.node).map(scrub_cursor) != Some(from) {
                return;
            }
            let next_pass = step.now + SCRUB_INTERVAL;
            let row = step.node_mut(from.node);
            row.scrubbed_to = to;
            row.scrub_due = to.map_or(next_pass, |_| row.scrub_due);
            if to.is_none() && std::mem::take(&mut row.is_suspect) {
                step.log_change(Changed::Setup);
            }
        })
        .await
    }
}

fn scrub_cursor(node: &NodeRow) -> ScrubCursor {
    ScrubCursor {
        node: node.id,
        round: node.scrub_round,
        after: node.scrubbed_to,
    }
}
