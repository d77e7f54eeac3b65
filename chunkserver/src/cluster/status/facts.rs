//! Asking the catalog and every node, afresh, what `status` needs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use tokio::time::timeout;

use super::values::{NodeState, NodeStatus};
use crate::cluster::catalog::{LogReport, NodeMode, Summary, catalog_unavailable};
use crate::cluster::format::names::NodeId;
use crate::cluster::log::admission::Comparison;
use crate::cluster::nodes::{Member, Probe, View, unavailable};
use crate::cluster::shared::Shared;
use crate::{Error, Result};

const PATIENCE: Duration = Duration::from_secs(3);

pub struct Facts {
    pub view: Arc<View>,
    pub report: LogReport,
    /// Why the catalog is refused.
    pub objection: Option<String>,
    pub commit_failure: Option<Error>,
    /// Taken after the report.
    pub probes: BTreeMap<NodeId, Result<Probe>>,
    pub summary: Summary,
    is_read_only: bool,
}

async fn probe(member: &Member) -> (NodeId, Result<Probe>) {
    let node = &member.node;
    let fresh = async {
        node.probe()?;
        let silent = |_| unavailable(format!("no answer from {} in {PATIENCE:?}", node.url));
        timeout(PATIENCE, node.prober.probe())
            .await
            .map_err(silent)?
    };
    (node.id, fresh.await)
}

impl Facts {
    pub async fn gather(shared: &Shared) -> Result<Self> {
        let view = shared.view();
        let comparison = Comparison::read(shared).await?;
        let is_read_only = shared.gate.is_read_only;
        let objection = comparison.objection().filter(|_| !is_read_only);
        let probes = join_all(Vec::from_iter(view.members.values().map(probe))).await;
        let summary = shared.catalog.summary().await?;
        let mut commit_failure = None;
        if objection.is_none() {
            let silent = |_| Err(catalog_unavailable("it confirms no commit"));
            commit_failure = timeout(PATIENCE, shared.catalog.confirm())
                .await
                .unwrap_or_else(silent)
                .err();
        }
        Ok(Self {
            view,
            report: comparison.report,
            objection,
            commit_failure,
            probes: probes.into_iter().collect(),
            summary,
            is_read_only,
        })
    }

    fn state(&self, member: &Member) -> NodeState {
        let id = member.node.id;
        let is_impaired = |probe: &Probe| {
            let is_set_back =
                self.report.state.noted.get(&id) > Some(&probe.notes.note.position.number);
            probe.has_unreadable_data || is_set_back || self.summary.suspects.contains(&id)
        };
        match (member.mode, &self.probes[&id]) {
            (NodeMode::Failed, _) => NodeState::Failed,
            (_, Err(_)) => NodeState::Away,
            (_, Ok(probe)) if is_impaired(probe) => NodeState::Impaired,
            (NodeMode::Draining, _) => NodeState::Draining,
            (NodeMode::Active, _) => NodeState::Online,
        }
    }

    pub fn describe(&self, member: &Member) -> NodeStatus {
        let id = member.node.id;
        let summary = &self.summary;
        let holds_log = self.report.totals.chunks > 0
            && self.report.state.needed_nodes().any(|node| node == id);
        let is_awaited = member.mode == NodeMode::Draining
            && (holds_log || summary.unfinished_drains.contains(&id));
        NodeStatus {
            id,
            pool_id: crate::PoolId(member.node.pool.as_u128()),
            url: member.node.url.clone(),
            domain: member.domain.clone(),
            state: self.state(member),
            holds_shards: summary.holders.contains(&id) || is_awaited,
            is_scrubbing: summary.scrubbing.contains(&id),
            capacity_bytes: member.capacity_bytes,
            writable_bytes: self.probes[&id]
                .as_ref()
                .ok()
                .map(|probe| probe.writable_bytes),
        }
    }

    /// The parity shards of the blobs that were written with the fewest.
    fn parity_shards_min(&self) -> usize {
        let new = self.view.parity_shards;
        self.summary
            .parity_shards_min
            .map_or(new, |old| old.min(new))
    }

    /// How many domains have a node with shards that `is_out`.
    fn domains_out(&self, nodes: &[NodeStatus], is_out: impl Fn(&NodeStatus) -> bool) -> usize {
        let out = nodes
            .iter()
            .filter(|node| self.summary.holders.contains(&node.id) && is_out(node));
        BTreeSet::from_iter(out.map(|node| &node.domain)).len()
    }

    pub fn failures_tolerated(&self, nodes: &[NodeStatus]) -> usize {
        let out = self.domains_out(nodes, |node| {
            !matches!(node.state, NodeState::Online | NodeState::Draining)
        });
        let spare = self
            .summary
            .spare_shards
            .unwrap_or(usize::MAX)
            .min(self.parity_shards_min());
        match self.objection {
            Some(_) => 0,
            None => spare.saturating_sub(out),
        }
    }

    pub fn lacks_too_many_hosts(&self, nodes: &[NodeStatus]) -> bool {
        let cannot_read = |node: &NodeStatus| {
            !self.probes[&node.id]
                .as_ref()
                .is_ok_and(|probe| !probe.has_unreadable_data)
        };
        self.domains_out(nodes, cannot_read) > self.parity_shards_min()
    }

    pub fn lacks_gateway(&self) -> bool {
        self.summary.gateways.is_empty() && !self.is_read_only
    }

    /// The share of the drives' bytes that users get, going by the nodes that answer.
    pub fn usable_share(&self) -> Option<f64> {
        let probes = self.probes.values().flatten();
        let pools: u64 = probes.clone().map(|probe| probe.capacity_bytes).sum();
        let drives: u64 = probes.map(|probe| probe.drive_bytes).sum();
        let active = self
            .view
            .members
            .values()
            .filter(|member| member.mode == NodeMode::Active);
        let all_pools: u64 = active.map(|member| member.capacity_bytes).sum();
        let has_all_hosts =
            self.view.capacities().len() >= self.view.data_shards + self.view.parity_shards;
        (has_all_hosts && drives > 0 && all_pools > 0).then(|| {
            pools as f64 / drives as f64 * self.view.capacity_bytes() as f64 / all_pools as f64
        })
    }
}
