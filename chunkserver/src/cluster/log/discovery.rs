//! Finding a cluster's log from the URLs of some of its nodes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use uuid::Uuid;

use super::chain::Chain;
use crate::api::invalid;
use crate::cluster::catalog::{Identity, NodeMode, NodeRecord};
use crate::cluster::format::log::{Position, Record, first_of_home};
use crate::cluster::format::names::{self, Names, NodeId};
use crate::cluster::nodes::{Network, Node, NodeWatch, Notes, View};
use crate::runtime::random::Random;
use crate::{Error, ListOptions, Result};

/// Each round may learn of more nodes, which may have a later record.
const ROUNDS_MAX: usize = 8;

/// The nodes that an operator has named, and that answer.
pub struct NamedNodes {
    network: Arc<dyn Network>,
    /// By pool.
    urls: BTreeMap<Uuid, String>,
    /// The clusters that any of them belongs to.
    pub clusters: BTreeSet<Names>,
}

pub struct FoundLog {
    names: Names,
    /// The nodes of the last record, and as failed ones with negative ids the others that were named.
    pub view: View,
    pub nodes: Vec<NodeRecord>,
    /// Of the nodes that answer.
    pub notes: BTreeMap<NodeId, Notes>,
    /// The highest that any node has noted.
    tip: Position,
    /// The last that can be read.
    pub record: Record,
}

impl NamedNodes {
    /// Fails if none answers.
    pub async fn connect(network: Arc<dyn Network>, urls: &[String]) -> Result<Self> {
        let mut named = Self {
            network,
            urls: BTreeMap::new(),
            clusters: BTreeSet::new(),
        };
        let mut failure = invalid("no node is named");
        for url in urls {
            if let Err(error) = named.add(url).await {
                tracing::warn!(url, cause = error.to_string(), "a node is left out");
                failure = error;
            }
        }
        if named.urls.is_empty() {
            let message = format!("no node was reached; name nodes, and not gateways: {failure}");
            Err(Error::new(failure.kind(), message).caused_by(failure))
        } else {
            Ok(named)
        }
    }

    async fn add(&mut self, url: &str) -> Result<()> {
        let link = self.network.connect(url).await?;
        let status = link.status().await?;
        if status.drives.is_empty() {
            return Err(invalid(format!(
                "{url} is a gateway; name the nodes themselves"
            )));
        }
        let page = link
            .list(ListOptions::new().prefix(names::ROOT).delimiter("/"))
            .await?;
        let clusters = page
            .prefixes
            .iter()
            .filter_map(|prefix| names::parse_cluster(prefix));
        self.clusters.extend(clusters);
        self.urls
            .insert(Uuid::from_u128(status.pool_id.0), link.url().into());
        Ok(())
    }

    /// The `listed` nodes, each at the URL that was named for it if one was, and then the others.
    fn beside(&self, mut listed: Vec<NodeRecord>) -> Vec<NodeRecord> {
        let mut others = self.urls.clone();
        for node in &mut listed {
            node.url = others.remove(&node.pool).unwrap_or(node.url.clone());
        }
        listed.extend(
            others
                .into_iter()
                .zip(1..)
                .map(|((pool, url), number)| NodeRecord {
                    id: -number,
                    pool,
                    url,
                    domain: String::new(),
                    mode: NodeMode::Failed,
                    is_written_off: true,
                    is_suspect: false,
                    capacity_bytes: 0,
                }),
        );
        listed
    }

    fn view_of(&self, identity: Identity, nodes: Vec<NodeRecord>) -> View {
        let watch = NodeWatch {
            network: self.network.clone(),
            names: Names(identity.id),
            must_write: false,
        };
        View::new(identity, nodes, Random::default(), |record| {
            Arc::new(Node::unwatched(record, &watch))
        })
    }

    /// Only the named nodes.
    pub fn view(&self, names: Names) -> View {
        let identity = Identity {
            id: names.0,
            data_shards: 0,
            parity_shards: 0,
        };
        self.view_of(identity, self.beside(Vec::new()))
    }

    /// `None` if the nodes have no record of this cluster.
    pub async fn find_log(&self, names: Names) -> Result<Option<FoundLog>> {
        let mut view = self.view(names);
        let mut nodes = Vec::new();
        for round in 1.. {
            let notes = view.read_notes().await;
            let tip = notes
                .values()
                .map(|seen| seen.note.position)
                .max()
                .unwrap_or_default();
            let answering = answering(&view, &notes);
            let Some(record) = Chain::new(names, &answering, tip, 0).next_record().await? else {
                break;
            };
            let listed = self.beside(record.nodes.iter().map(Into::into).collect());
            let is_same = |(a, b): (&NodeRecord, &NodeRecord)| {
                (a.id, a.pool, a.mode) == (b.id, b.pool, b.mode)
            };
            if round == ROUNDS_MAX
                || (listed.len() == nodes.len() && listed.iter().zip(&nodes).all(is_same))
            {
                view.parity_shards = record.head.parity_shards as usize;
                return Ok(Some(FoundLog {
                    names,
                    view,
                    nodes,
                    notes,
                    tip,
                    record,
                }));
            }
            nodes = listed;
            view = self.view_of(identity(names, &record), nodes.clone());
        }
        Ok(None)
    }
}

fn identity(names: Names, record: &Record) -> Identity {
    Identity {
        id: names.0,
        data_shards: record.head.data_shards as usize,
        parity_shards: record.head.parity_shards as usize,
    }
}

fn answering(view: &View, notes: &BTreeMap<NodeId, Notes>) -> Vec<Arc<Node>> {
    notes
        .keys()
        .map(|id| view.members[id].node.clone())
        .collect()
}

impl FoundLog {
    pub fn identity(&self) -> Identity {
        identity(self.names, &self.record)
    }

    /// All records that a restore needs, the newest first.
    pub fn chain(&self) -> Chain {
        let nodes = answering(&self.view, &self.notes);
        Chain::new(self.names, &nodes, self.tip, self.record.head.base)
    }

    /// Why the chain may not give the catalog's last state. It reads only the names of records.
    pub async fn doubts(&self) -> Result<Vec<String>> {
        let mut doubts = Vec::from_iter(super::takeover::silent_nodes(&self.view, &self.notes));
        let floor = first_of_home((self.tip.number >> 32) as u32).max(self.record.settled + 1);
        let mut others = BTreeMap::from_iter(
            self.notes
                .iter()
                .map(|(id, seen)| (*id, seen.note.position)),
        );
        others.retain(|_, position| position.number >= floor.max(self.record.head.base));
        let mut chain = self.chain();
        while let Some(link) = chain.next_link().await? {
            others.retain(|_, position| *position != link.position);
        }
        if self.record.head.base == 0 {
            doubts.push("the nodes hold no whole snapshot of the catalog".into());
        } else if chain.gaps > 0 {
            doubts.push("some records of the log were not found".into());
        } else if let Some((id, other)) = others.first_key_value() {
            let tips = self
                .notes
                .iter()
                .filter(|(_, seen)| seen.note.position == self.tip);
            let urls = Vec::from_iter(tips.map(|(id, _)| &*self.view.members[id].node.url));
            doubts.push(format!(
                "two catalogs have written to the log: one up to record {} at {}, which would be \
                 restored, and another up to record {} at {}",
                self.tip.number,
                urls.join(", "),
                other.number,
                self.view.members[id].node.url
            ));
        }
        Ok(doubts)
    }
}
