//! The nodes as the catalog last listed them, their capacity, and where new shards go.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use futures::future::join_all;

use super::choice::choose;
use super::node::Node;
use super::probe::{Probe, unavailable};
use super::space::{Space, transfers, usable_bytes};
use crate::cluster::catalog::{Identity, Move, NodeMode, NodeRecord};
use crate::cluster::format::names::NodeId;
use crate::runtime::random::Random;
use crate::{Error, ErrorKind, Health, Result};

/// A shard needs this much room beyond its length, for its node's records.
const SLACK_BYTES: u64 = 1 << 20;
/// The catalog's log grows by this much at least before it gets a new snapshot.
pub const LOG_BYTES_MIN: u64 = 512 << 10;

#[derive(Clone)]
pub struct Member {
    pub node: Arc<Node>,
    pub domain: String,
    pub mode: NodeMode,
    /// It has failed, or has been away for longer than the repair grace.
    pub is_written_off: bool,
    /// It may lack shards that the catalog names.
    pub is_suspect: bool,
    pub capacity_bytes: u64,
    /// The room that shards leave on it for the catalog's log.
    reserved_bytes: u64,
}

#[derive(Clone, Default)]
pub struct View {
    pub data_shards: usize,
    pub parity_shards: usize,
    pub members: BTreeMap<NodeId, Member>,
    pub random: Random,
}

impl Member {
    /// Its last probe, if it answers and can read all its data.
    pub fn readable(&self) -> Option<Probe> {
        self.node
            .probe()
            .ok()
            .filter(|probe| !probe.has_unreadable_data)
    }

    /// The room on it, if it can take writes now.
    fn room_for_log(&self) -> Option<u64> {
        let probe = self.readable().filter(|_| self.mode == NodeMode::Active)?;
        (probe.health != Health::ReadOnly).then_some(probe.writable_bytes)
    }

    /// The room for shards on it, if it can take writes now.
    fn room(&self) -> Option<u64> {
        Some(self.room_for_log()?.saturating_sub(self.reserved_bytes))
    }

    pub fn takes_shards(&self) -> bool {
        self.room().is_some()
    }

    fn capacity_for_shards(&self) -> Option<u64> {
        (self.mode == NodeMode::Active)
            .then(|| self.capacity_bytes.saturating_sub(self.reserved_bytes))
    }
}

impl View {
    pub fn new(
        identity: Identity,
        records: Vec<NodeRecord>,
        random: Random,
        node_for: impl Fn(&NodeRecord) -> Arc<Node>,
    ) -> Self {
        let member = |record: NodeRecord| Member {
            node: node_for(&record),
            domain: record.domain,
            mode: match record.mode {
                // One that has been turned off will never delete its garbage.
                NodeMode::Draining if record.is_written_off => NodeMode::Failed,
                mode => mode,
            },
            is_written_off: record.is_written_off,
            is_suspect: record.is_suspect,
            capacity_bytes: record.capacity_bytes,
            reserved_bytes: 0,
        };
        Self {
            data_shards: identity.data_shards,
            parity_shards: identity.parity_shards,
            members: (records
                .into_iter()
                .map(|record| (record.id, member(record))))
            .collect(),
            random,
        }
    }

    pub async fn first_probed(&self) {
        let nodes = self
            .members
            .values()
            .map(|member| member.node.first_probed());
        join_all(Vec::from_iter(nodes)).await;
    }

    /// Keeps room for two more snapshots and the log between them, even with m hosts lost.
    /// `log_bytes` is the most that the next snapshot will take.
    pub fn reserve_for_log(&mut self, log_bytes: u64) {
        let all = 3 * log_bytes.max(LOG_BYTES_MIN) * (self.parity_shards as u64 + 1);
        let mut hosts = self.capacities();
        hosts.sort_unstable();
        // With fewer than m+1 hosts left no record is written, so a mirror needs no more than that.
        hosts.truncate(
            hosts
                .len()
                .saturating_sub(self.parity_shards)
                .max(self.parity_shards + 1),
        );
        let left = u128::from(hosts.iter().sum::<u64>().max(1));
        for member in self.members.values_mut() {
            member.reserved_bytes =
                (u128::from(all) * u128::from(member.capacity_bytes) / left) as u64;
        }
    }

    /// How many bytes of records the nodes could take now.
    pub fn room_for_log(&self) -> u64 {
        let rooms = self.by_domain(Member::room_for_log);
        match rooms.len() > self.parity_shards {
            true => usable_bytes(rooms, 1, self.parity_shards),
            false => 0,
        }
    }

    /// One node of each host that can take a record, in the order in which to ask them.
    pub fn nodes_for_log(&self) -> Vec<Arc<Node>> {
        let members = self.members.values();
        let candidates = members
            .filter_map(|member| Some((member.room_for_log().filter(|room| *room > 0)?, member)));
        let mut candidates = Vec::from_iter(candidates);
        let mut nodes = Vec::new();
        while let Some(member) = self.choose_hosts(&candidates, 1).pop() {
            candidates.retain(|(_, other)| other.domain != member.domain);
            nodes.push(member.node.clone());
        }
        nodes
    }

    /// Picks nodes of `count` different domains by their room, or as many as there are. Slow nodes
    /// are taken only if the others are too few.
    fn choose_hosts<'a>(&self, candidates: &[(u64, &'a Member)], count: usize) -> Vec<&'a Member> {
        let mut chosen = Vec::<&Member>::new();
        for takes_slow in [false, true] {
            let mut domains = BTreeMap::<&str, (Vec<u64>, Vec<&Member>)>::new();
            for &(room, member) in candidates {
                if (takes_slow || !member.node.is_slow())
                    && chosen.iter().all(|other| other.domain != member.domain)
                {
                    let (rooms, members) = domains.entry(&member.domain).or_default();
                    rooms.push(room);
                    members.push(member);
                }
            }
            let domains = Vec::from_iter(domains.into_values());
            let rooms = Vec::from_iter(domains.iter().map(|(rooms, _)| rooms.iter().sum::<u64>()));
            for domain in choose(&rooms, count - chosen.len(), &self.random) {
                let (rooms, members) = &domains[domain];
                chosen.push(members[choose(rooms, 1, &self.random)[0]]);
            }
            if chosen.len() == count {
                break;
            }
        }
        chosen
    }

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
        self.by_domain(Member::capacity_for_shards)
    }

    pub fn capacity_bytes(&self) -> u64 {
        usable_bytes(self.capacities(), self.data_shards, self.parity_shards)
    }

    /// How many data shards a blob can have now. It always gets all its parity.
    pub fn width_now(&self) -> Result<usize> {
        self.width_without(&[])
    }

    /// How many data shards a blob can have that is on none of the nodes `excluded`.
    pub fn width_without(&self, excluded: &[NodeId]) -> Result<usize> {
        let room = |member: &Member| {
            member
                .room()
                .filter(|_| !excluded.contains(&member.node.id))
        };
        let domains = self.by_domain(room).len();
        let needed = self.parity_shards + 1;
        if domains < needed {
            return Err(unavailable(format!(
                "a write needs {needed} hosts, and {domains} can take it; `chunkserver cluster status` says why"
            )));
        }
        Ok(self.data_shards.min(domains - self.parity_shards))
    }

    /// Whether fewer hosts can take shards than a whole blob needs.
    pub fn lacks_hosts(&self) -> bool {
        self.by_domain(Member::room).len() < self.data_shards + self.parity_shards
    }

    /// How much more the cluster would take now, if its chunks hold `live_bytes`.
    pub fn writable_bytes(&self, live_bytes: u64) -> u64 {
        let rooms = self.by_domain(Member::room);
        let data_shards = self
            .data_shards
            .min(rooms.len().saturating_sub(self.parity_shards));
        let placeable = usable_bytes(rooms, data_shards, self.parity_shards);
        placeable.min(self.capacity_bytes().saturating_sub(live_bytes))
    }

    /// The bytes that have to move so that all free space can be used. None are while a node that
    /// may return is away, since its room is not known.
    pub fn wanted_moves(&self) -> Vec<(Move, u64)> {
        let mut domains = BTreeMap::<&str, Vec<(Space, NodeId)>>::new();
        for (&id, member) in self
            .members
            .iter()
            .filter(|(_, member)| !member.is_written_off)
        {
            match (member.capacity_for_shards(), member.room()) {
                (Some(capacity), Some(room)) => {
                    domains
                        .entry(&member.domain)
                        .or_default()
                        .push((Space { capacity, room }, id));
                }
                (Some(_), None) => return Vec::new(),
                (None, _) => {}
            }
        }
        let domains = Vec::from_iter(domains.into_values());
        let spaces = domains.iter().map(|nodes| Space {
            capacity: nodes.iter().map(|(space, _)| space.capacity).sum(),
            room: nodes.iter().map(|(space, _)| space.room).sum(),
        });
        let transfers = transfers(
            &Vec::from_iter(spaces),
            self.data_shards + self.parity_shards,
        );
        let moves = transfers.iter().filter_map(|transfer| {
            let (_, from) = domains[transfer.from]
                .iter()
                .max_by_key(|(space, _)| space.capacity.saturating_sub(space.room))?;
            let (space, to) = domains[transfer.to]
                .iter()
                .max_by_key(|(space, _)| space.room)?;
            Some((
                Move {
                    from: *from,
                    to: *to,
                },
                transfer.bytes.min(space.room),
            ))
        });
        moves.collect()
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
        let domains: BTreeSet<_> = taken
            .iter()
            .filter_map(|id| Some(&self.members.get(id)?.domain))
            .collect();
        let eligible = self.members.values().filter(|member| {
            !domains.contains(&member.domain) && !excluded.contains(&member.node.id)
        });
        let mut candidates =
            Vec::from_iter(eligible.filter_map(|member| Some((member.room()?, member))));
        let reachable =
            BTreeSet::from_iter(candidates.iter().map(|(.., member)| &member.domain)).len();
        if reachable < count {
            return Err(unavailable(format!(
                "{count} more hosts must take a shard, and {reachable} can; `chunkserver cluster status` says why"
            )));
        }
        candidates.retain(|&(room, _)| room >= shard_bytes + SLACK_BYTES);
        let chosen = self.choose_hosts(&candidates, count);
        if chosen.len() < count {
            let message = format!(
                "the pool is full: {count} hosts must have room for a shard of {shard_bytes} bytes, and \
                 {} have; delete chunks, or add a node",
                chosen.len()
            );
            return Err(Error::new(ErrorKind::PoolFull, message));
        }
        Ok(chosen.iter().map(|member| member.node.clone()).collect())
    }
}
