//! Which sets of nodes are enough for the log. `docs/internals/cluster-log.md` says why.

use std::collections::BTreeMap;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::time::{Instant, timeout_at};

use super::probe::Notes;
use super::view::{Member, View};
use crate::cluster::catalog::NodeMode;
use crate::cluster::format::log::Note;
use crate::cluster::format::names::NodeId;

/// A gateway waits this long for the notes of a quorum.
const PATIENCE: Duration = Duration::from_secs(2);

impl View {
    /// For each host, whether each of its nodes `has` something.
    fn hosts(&self, has: impl Fn(NodeId) -> bool) -> Vec<Vec<bool>> {
        let mut hosts = BTreeMap::<&str, Vec<bool>>::new();
        for (&id, member) in &self.members {
            if member.mode != NodeMode::Failed {
                hosts.entry(&member.domain).or_default().push(has(id));
            }
        }
        hosts.into_values().collect()
    }

    /// Whether nodes of more than m hosts have it, so that it outlasts the loss of m.
    pub fn is_spread(&self, has: impl Fn(NodeId) -> bool) -> bool {
        let hosts = self.hosts(has);
        hosts.iter().filter(|nodes| nodes.contains(&true)).count() > self.parity_shards
    }

    /// Whether all nodes of all but m hosts have it. They share a node with any set that is spread.
    pub fn is_quorum(&self, has: impl Fn(NodeId) -> bool) -> bool {
        let hosts = self.hosts(has);
        let whole = hosts.iter().filter(|nodes| !nodes.contains(&false)).count();
        whole > 0 && whole + self.parity_shards >= hosts.len()
    }

    /// The note that was read last from each node.
    pub fn last_notes(&self) -> BTreeMap<NodeId, Note> {
        let members = self.members.iter();
        (members.map(|(&id, member)| (id, member.node.prober.last_note()))).collect()
    }

    fn note_reads(
        &self,
    ) -> FuturesUnordered<impl Future<Output = Option<(NodeId, Notes)>> + use<>> {
        let read = |member: &Member| {
            let node = member.node.clone();
            async move { Some((node.id, node.prober.read_notes().await.ok()?)) }
        };
        self.members.values().map(read).collect()
    }

    /// Reads the notes of all nodes that answer.
    pub async fn read_notes(&self) -> BTreeMap<NodeId, Notes> {
        let reads: Vec<_> = self.note_reads().collect().await;
        reads.into_iter().flatten().collect()
    }

    /// Renews [`last_notes`](Self::last_notes) for a quorum, or for as many as answer soon.
    pub async fn renew_notes(&self) {
        let deadline = Instant::now() + PATIENCE;
        let mut reads = self.note_reads();
        let mut answered = Vec::new();
        while !self.is_quorum(|id| answered.contains(&id))
            && let Ok(Some(read)) = timeout_at(deadline, reads.next()).await
        {
            answered.extend(read.map(|(id, _)| id));
        }
    }
}
