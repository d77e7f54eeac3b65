//! The nodes as the catalog last listed them, their capacity, and where new shards go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::node::{Node, unavailable};
use crate::cluster::catalog::{Mark, NodeMode};
use crate::cluster::format::names::NodeId;
use crate::runtime::random::Random;
use crate::{Error, ErrorKind, Health, Result};

/// A shard needs this much room beyond its length, for its node's records.
const SLACK_BYTES: u64 = 1 << 20;

#[derive(Clone)]
pub struct Member {
    pub node: Arc<Node>,
    pub domain: String,
    pub mode: NodeMode,
    /// It has failed, or has been away for longer than the repair grace.
    pub is_written_off: bool,
    pub capacity_bytes: u64,
}

#[derive(Clone, Default)]
pub struct View {
    pub data_shards: usize,
    pub parity_shards: usize,
    pub members: BTreeMap<NodeId, Member>,
    pub random: Random,
}

/// The data that domains of these sizes hold in blobs of `data` + `parity` shards. With too few
/// domains, those that are lacking are taken to be like the smallest.
fn usable_bytes(mut sizes: Vec<u64>, data: usize, parity: usize) -> u64 {
    sizes.sort_unstable();
    let mut width = (data + parity).min(sizes.len()) as u64;
    let mut total = sizes.iter().sum::<u64>();
    // A domain that could take a shard of every blob has room that cannot be used.
    while let Some(largest) = sizes.pop_if(|largest| *largest > total / width) {
        width -= 1;
        total -= largest;
    }
    total.checked_div(width).unwrap_or(0) * data as u64
}

impl Member {
    /// The room on it, if it can take shards now.
    fn room(&self) -> Option<u64> {
        let probe = self
            .node
            .probe()
            .ok()
            .filter(|probe| self.mode == NodeMode::Active && probe.health != Health::ReadOnly);
        probe.map(|probe| probe.writable_bytes)
    }
}

impl View {
    fn by_domain(&self, size: impl Fn(&Member) -> Option<u64>) -> Vec<u64> {
        let mut sizes = BTreeMap::<&str, u64>::new();
        for member in self.members.values() {
            if let Some(size) = size(member) {
                *sizes.entry(&member.domain).or_default() += size;
            }
        }
        sizes.into_values().collect()
    }

    /// The capacity of each domain, without the nodes that are leaving.
    pub fn capacities(&self) -> Vec<u64> {
        self.by_domain(|member| (member.mode == NodeMode::Active).then_some(member.capacity_bytes))
    }

    pub fn capacity_bytes(&self) -> u64 {
        usable_bytes(self.capacities(), self.data_shards, self.parity_shards)
    }

    /// How many data shards a blob can have now. It always gets all its parity.
    pub fn width_now(&self) -> Result<usize> {
        let domains = self.by_domain(Member::room).len();
        let needed = self.parity_shards + 1;
        if domains < needed {
            return Err(unavailable(format!(
                "a write needs {needed} hosts, and {domains} can take it; `chunkserver cluster status` says why"
            )));
        }
        Ok(self.data_shards.min(domains - self.parity_shards))
    }

    /// What the nodes that are up still have room for.
    pub fn free_bytes(&self) -> u64 {
        (self.width_now()).map_or(0, |data| {
            usable_bytes(self.by_domain(Member::room), data, self.parity_shards)
        })
    }

    /// Picks nodes for `count` shards of `shard_bytes`, at random by their free space. Each is in
    /// a domain of its own, which none of the nodes `taken` is in. None of them is `excluded`.
    pub fn place(
        &self,
        count: usize,
        shard_bytes: u64,
        taken: &[NodeId],
        excluded: &[NodeId],
    ) -> Result<Vec<Arc<Node>>> {
        let mut domains: BTreeSet<_> = taken
            .iter()
            .filter_map(|id| Some(&self.members.get(id)?.domain))
            .collect();
        let eligible = self.members.values().filter(|member| {
            !domains.contains(&member.domain) && !excluded.contains(&member.node.id)
        });
        let mut candidates = Vec::from_iter(eligible.filter_map(|member| {
            let room = member.room()?;
            Some((
                (
                    member.node.is_slow(),
                    -(1.0 - self.random.draw::<f64>()).ln() / room as f64,
                ),
                room,
                member,
            ))
        }));
        let reachable =
            BTreeSet::from_iter(candidates.iter().map(|(.., member)| &member.domain)).len();
        if reachable < count {
            return Err(unavailable(format!(
                "{count} more hosts must take a shard, and {reachable} can; `chunkserver cluster status` says why"
            )));
        }
        candidates.retain(|&(_, room, _)| room >= shard_bytes + SLACK_BYTES);
        candidates.sort_by(|(a, ..), (b, ..)| a.0.cmp(&b.0).then(a.1.total_cmp(&b.1)));
        candidates.retain(|(.., member)| domains.insert(&member.domain));
        if candidates.len() < count {
            let message = format!(
                "the pool is full: {count} hosts must have room for a shard of {shard_bytes} bytes, and \
                 {} have; delete chunks, or add a node",
                candidates.len()
            );
            return Err(Error::new(ErrorKind::PoolFull, message));
        }
        Ok(candidates[..count]
            .iter()
            .map(|(.., member)| member.node.clone())
            .collect())
    }

    /// The greatest mark on the nodes that answer, and whether most of those that are to stay do.
    pub fn mark(&self) -> (Mark, bool) {
        let marks = self
            .members
            .values()
            .filter_map(|member| Some(member.node.probe().ok()?.mark));
        let active = self
            .members
            .values()
            .filter(|member| member.mode == NodeMode::Active);
        let answering = active
            .clone()
            .filter(|member| member.node.probe().is_ok())
            .count();
        (
            marks.max().unwrap_or_default(),
            2 * answering > active.count(),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::usable_bytes;

    #[test]
    fn a_large_domain_counts_only_for_one_shard_of_each_blob() {
        for (sizes, usable) in [
            (&[10, 10, 10][..], 20),
            (&[10, 90, 10], 20),
            (&[10, 10, 10, 90], 30),
            (&[10, 20], 20),
            (&[0, 5, 5], 0),
            (&[], 0),
        ] {
            assert_eq!(usable_bytes(sizes.into(), 2, 1), usable, "{sizes:?}");
        }
    }
}
