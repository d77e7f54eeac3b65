//! The operator's calls. They change only the catalog, and the gateways then move the shards.

use bytes::Bytes;
use uuid::Uuid;

use super::catalog::{Identity, NewNode, NodeMode};
use super::format::names::NodeId;
use super::guard::{check_can_fail, check_holds_no_other_cluster, check_quorum_answers};
use super::handle::Cluster;
use super::nodes::View;
use super::options::ClusterOptions;
use super::status::{self, ClusterStatus};
use super::survey;
use crate::api::{invalid, ruled_out};
use crate::{Condition, Error, ErrorKind, OnLoss, PutOptions, Result, limits};

fn check_layout(k: usize, m: usize) -> Result<()> {
    if m == 0 || (k <= m && k != 1) || k.saturating_add(m) > limits::SHARDS_MAX {
        return Err(invalid(format!(
            "{k}+{m} is no layout for a cluster: it needs 1 or more parity shards, more data shards \
             than that or else 1 for mirrors, and 32 shards at most"
        )));
    }
    Ok(())
}

/// Refuses a change after which the hosts would be too few or too small.
fn check_fits(after: &View, live_bytes: u64) -> Result<()> {
    let domains = after.capacities().len();
    let width = after.data_shards + after.parity_shards;
    let capacity = after.capacity_bytes();
    if live_bytes > 0 && domains < width {
        Err(ruled_out(format!(
            "a blob needs {width} hosts, and there would be {domains}; add a node first"
        )))
    } else if live_bytes > capacity {
        Err(ruled_out(format!(
            "the nodes could then hold {capacity} of the {live_bytes} bytes; add a node first"
        )))
    } else {
        Ok(())
    }
}

impl Cluster {
    /// Makes a catalog in an empty database. Each blob will have k data and m parity shards on
    /// different hosts, with k > m >= 1. With k = 1 the shards are mirrors.
    pub async fn init(
        options: ClusterOptions,
        data_shards: usize,
        parity_shards: usize,
    ) -> Result<()> {
        check_layout(data_shards, parity_shards)?;
        let identity = Identity {
            id: options.random.draw(),
            data_shards,
            parity_shards,
        };
        let (catalog, _) = options.open_catalog()?;
        catalog.create(identity).await
    }

    /// Gives new blobs another layout. The gateways then rewrite the old ones.
    /// `ConditionFailed` if the hosts are too few or too small for it.
    pub async fn set_layout(&self, data_shards: usize, parity_shards: usize) -> Result<()> {
        let shared = &self.shared;
        check_layout(data_shards, parity_shards)?;
        shared.check_writable()?;
        survey::run(shared).await?;
        let mut after = (*shared.view()).clone();
        check_quorum_answers(&after)?;
        after.data_shards = data_shards;
        after.parity_shards = parity_shards;
        check_fits(&after, shared.live_bytes_now().await?)?;
        shared
            .catalog
            .set_layout(data_shards, parity_shards)
            .await?;
        survey::run(shared).await
    }

    /// Adds the node that serves at `url`. Its domain is by default the host in `url`.
    ///
    /// If its pool is known already, this gives that node the new address, and ends a drain or a failure.
    pub async fn add_node(&self, url: &str, domain: Option<&str>) -> Result<NodeId> {
        let shared = &self.shared;
        shared.check_writable()?;
        // A catalog that is refused writes nothing to the nodes, and so no tag.
        shared.catalog.confirm().await?;
        let domain = domain.map(str::trim);
        if domain.is_some_and(|domain| {
            !(1..=64).contains(&domain.len()) || domain.contains(char::is_control)
        }) {
            return Err(invalid(
                "the label of a domain is 1 to 64 bytes, without control characters",
            ));
        }
        let link = shared.options.network.connect(url).await?;
        let status = link.status().await?;
        let url = link.url();
        if status.drives.is_empty() {
            return Err(invalid(format!(
                "{url} is a gateway; add the nodes themselves"
            )));
        }
        let pool = Uuid::from_u128(status.pool_id.0);
        let view = shared.view();
        if view.members.values().all(|member| member.node.pool != pool) {
            check_quorum_answers(&view)?;
            check_holds_no_other_cluster(shared, &*link).await?;
        }
        let if_absent = PutOptions::new().condition(Condition::IfAbsent);
        match link
            .put(&shared.names.tag(pool), Bytes::new(), if_absent)
            .await
        {
            Err(error) if error.kind() == ErrorKind::ConditionFailed => {}
            outcome => drop(outcome?),
        }
        let uri = url.parse::<http::Uri>().unwrap_or_default();
        let node = NewNode {
            pool,
            url,
            domain,
            host: &uri.host().unwrap_or(url).to_lowercase(),
            capacity_bytes: status.capacity_bytes,
        };
        let id = shared.catalog.add_node(node).await?;
        let id = id.ok_or_else(|| {
            ruled_out(format!(
                "{url} holds shards, so its domain cannot change; drain it first"
            ))
        })?;
        survey::run(shared).await.map(|()| id)
    }

    /// Moves a node's shards to the others, after which it leaves the cluster.
    /// `ConditionFailed` if the others are too few, or too small.
    pub async fn drain_node(&self, node: NodeId) -> Result<()> {
        let live_bytes = self.shared.live_bytes_now().await?;
        let mut rest = (*self.shared.view()).clone();
        rest.members
            .get_mut(&node)
            .ok_or_else(|| no_such_node(node))?
            .mode = NodeMode::Draining;
        check_fits(&rest, live_bytes)?;
        if live_bytes > 0 && rest.width_now().is_err() && self.shared.view().width_now().is_ok() {
            return Err(ruled_out(format!(
                "without node {node}, too few hosts could take writes; first bring back those that are away"
            )));
        }
        self.set_mode(node, NodeMode::Draining).await
    }

    /// [`give_up_node`](Self::give_up_node), which refuses to give up chunks.
    pub async fn fail_node(&self, node: NodeId) -> Result<()> {
        self.give_up_node(node, OnLoss::Refuse).await
    }

    /// Stops using a node at once, and rebuilds its shards from parity. If the other nodes that
    /// answer hold too few shards of some chunks, it goes by `on_loss`.
    pub async fn give_up_node(&self, node: NodeId, on_loss: OnLoss) -> Result<()> {
        survey::run(&self.shared).await?;
        check_can_fail(&self.shared, node, on_loss).await?;
        self.set_mode(node, NodeMode::Failed).await
    }

    async fn set_mode(&self, node: NodeId, mode: NodeMode) -> Result<()> {
        self.shared.check_writable()?;
        if !self.shared.catalog.set_mode(node, mode).await? {
            return Err(no_such_node(node));
        }
        survey::run(&self.shared).await
    }

    /// Starts to compare every node's shards with the catalog. Those that a node lacks are
    /// repaired, and those that the catalog lacks are counted as unclaimed.
    pub async fn start_scrub(&self) -> Result<()> {
        self.shared.check_writable()?;
        self.shared.catalog.start_scrub().await
    }

    /// Describes the cluster for operators.
    pub async fn status(&self) -> Result<ClusterStatus> {
        let status = status::read(&self.shared).await?;
        #[cfg(feature = "s3")]
        let status = self.with_replication_advice(status).await;
        Ok(status)
    }

    #[cfg(feature = "s3")]
    async fn with_replication_advice(&self, mut status: ClusterStatus) -> ClusterStatus {
        // Only a cluster with buckets has clocks.
        if status.clocks.is_some() && !status.is_catalog_in_doubt {
            (status.advice).extend(crate::s3::replication_advice(&*self.private()).await);
        }
        status
    }

    /// Whether the pool of a node holds S3 buckets that were made at that node. No gateway serves those.
    pub async fn node_has_buckets(&self, url: &str) -> Result<bool> {
        let link = self.shared.options.network.connect(url).await?;
        Ok(link.status().await?.clocks.is_some())
    }
}

fn no_such_node(node: NodeId) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("the cluster has no node {node}; `chunkserver cluster status` lists the ids"),
    )
}
