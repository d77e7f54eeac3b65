//! The operator's calls. They change only the catalog, and the gateways then move the shards.

use uuid::Uuid;

use super::catalog::{Catalog, blobs, schema};
use super::guard::check_can_fail;
use super::handle::Cluster;
use super::names::NodeId;
use super::options::ClusterOptions;
use super::status::{self, ClusterStatus};

use super::view::Role;
use crate::api::invalid;
use crate::api::ruled_out;
use crate::{Client, Condition, Error, ErrorKind, OnLoss, PutOptions, Result, limits};

/// Accepting a catalog also passes the marks of nodes that are away, which may be a little ahead.
const EPOCHS_SKIPPED: i64 = 1 << 20;

/// A node that holds shards keeps its domain, or two shards of a blob might share one.
const ADD: &str = "
    insert into nodes (pool, url, domain, capacity_bytes) values ($1, $2, coalesce($3, $4), $5)
    on conflict (pool) do update set url = $2, domain = coalesce($3, nodes.domain), capacity_bytes = $5,
        state = 'active', away_since = null, is_overdue = false, scrubbed_to = null, scrub_due = now()
    where coalesce($3, nodes.domain) = nodes.domain or nodes.state = 'removed' or (
        not exists (select from shards where node = nodes.id) and not exists (select from intents
            where nodes.id = any(intents.nodes))
    )
    returning id";

impl Cluster {
    /// Makes a catalog in an empty database. Each blob will have k data and m parity shards on
    /// different hosts, with k > m >= 1. With k = 1 the shards are mirrors.
    pub async fn init(
        options: ClusterOptions,
        data_shards: usize,
        parity_shards: usize,
    ) -> Result<()> {
        let (k, m) = (data_shards, parity_shards);
        if m == 0 || (k <= m && k != 1) || k.saturating_add(m) > limits::SHARDS_MAX {
            return Err(invalid(format!(
                "{k}+{m} is no layout for a cluster: it needs 1 or more parity shards, more data shards \
                 than that or else 1 for mirrors, and 32 shards at most"
            )));
        }
        schema::create(&Catalog::new(&options)?, k as i32, m as i32).await
    }

    /// Adds the node that serves at `url`. Its domain is by default the host in `url`.
    ///
    /// If its pool is known already, this gives that node the new address, and ends a drain or a failure.
    pub async fn add_node(&self, url: &str, domain: Option<&str>) -> Result<NodeId> {
        let (shared, domain) = (&self.shared, domain.map(str::trim));
        if domain.is_some_and(|domain| {
            !(1..=64).contains(&domain.len()) || domain.contains(char::is_control)
        }) {
            return Err(invalid(
                "the label of a domain is 1 to 64 bytes, without control characters",
            ));
        }
        let client = Client::connect(url, shared.options.nodes.clone()).await?;
        let (status, url) = (client.status().await?, client.url());
        if status.drives.is_empty() {
            return Err(invalid(format!(
                "{url} is a gateway; add the nodes themselves"
            )));
        }
        let pool = Uuid::from_u128(status.pool_id.0);
        match client
            .put(
                &shared.names.badge(pool),
                "",
                PutOptions::new().condition(Condition::IfAbsent),
            )
            .await
        {
            Err(error) if error.kind() == ErrorKind::ConditionFailed => {}
            outcome => drop(outcome?),
        }
        let host = url
            .parse::<http::Uri>()
            .ok()
            .and_then(|uri| Some(uri.host()?.to_lowercase()));
        let rows = shared
            .catalog
            .run(
                ADD,
                &[&pool, &url, &domain, &host, &(status.capacity_bytes as i64)],
            )
            .await?;
        let row = rows.first().ok_or_else(|| {
            ruled_out(format!(
                "{url} holds shards, so its domain cannot change; drain it first"
            ))
        })?;
        blobs::queue_anew(&shared.catalog, row.get(0)).await?;
        self.survey.run(shared).await.map(|()| row.get(0))
    }

    /// Moves a node's shards to the others, after which it leaves the cluster.
    /// `ConditionFailed` if the others are too few, or too small.
    pub async fn drain_node(&self, node: NodeId) -> Result<()> {
        let live_bytes = self.status().await?.live_bytes;
        let mut rest = (*self.shared.view()).clone();
        rest.members
            .get_mut(&node)
            .ok_or_else(|| no_such_node(node))?
            .role = Role::Draining;
        let (domains, width, capacity) = (
            rest.capacities().len(),
            rest.data_shards + rest.parity_shards,
            rest.capacity_bytes(),
        );
        if live_bytes > 0 && domains < width {
            return Err(ruled_out(format!(
                "a blob needs {width} hosts, and {domains} would be left; add a node first"
            )));
        } else if live_bytes > capacity {
            return Err(ruled_out(format!(
                "the other nodes can hold {capacity} of the {live_bytes} bytes; add a node first"
            )));
        }
        self.set_state(node, "draining").await
    }

    /// [`give_up_node`](Self::give_up_node), which refuses to give up chunks.
    pub async fn fail_node(&self, node: NodeId) -> Result<()> {
        self.give_up_node(node, OnLoss::Refuse).await
    }

    /// Stops using a node at once, and rebuilds its shards from parity. If the other nodes that
    /// answer hold too few shards of some chunks, it goes by `on_loss`.
    pub async fn give_up_node(&self, node: NodeId, on_loss: OnLoss) -> Result<()> {
        self.survey.run(&self.shared).await?;
        check_can_fail(&self.shared, node, on_loss).await?;
        self.set_state(node, "failed").await
    }

    async fn set_state(&self, node: NodeId, state: &str) -> Result<()> {
        let sql = "update nodes set state = $2 where id = $1 and state <> 'removed' returning id";
        self.shared
            .catalog
            .run(sql, &[&node, &state])
            .await?
            .first()
            .ok_or_else(|| no_such_node(node))?;
        blobs::queue_anew(&self.shared.catalog, node).await?;
        self.survey.run(&self.shared).await
    }

    /// Starts to compare every node's shards with the catalog. Those that a node lacks are
    /// repaired, and those that the catalog lacks are deleted.
    pub async fn start_scrub(&self) -> Result<()> {
        self.shared
            .catalog
            .run(
                "update nodes set scrub_due = now(), scrubbed_to = null",
                &[],
            )
            .await
            .map(drop)
    }

    /// Takes a restored catalog for the truth. The shards that it does not know are then deleted.
    pub async fn accept_catalog(&self) -> Result<()> {
        self.survey.run(&self.shared).await?;
        let (mark, is_of_most) = self.shared.view().mark();
        if !is_of_most {
            return Err(ruled_out(
                "most nodes must answer, to tell how far the catalog had come; see \
                `chunkserver cluster status`"
                    .into(),
            ));
        }
        let sql = "
            update cluster set doubt = null, home = catalog_home(), epoch = greatest(epoch, $1) + $2
                where doubt is not null
            returning skip_numbers($3)";
        if self
            .shared
            .catalog
            .run(sql, &[&mark.epoch, &EPOCHS_SKIPPED, &mark.number])
            .await?
            .is_empty()
        {
            return Err(ruled_out(
                "the catalog is not in doubt, so there is nothing to accept".into(),
            ));
        }
        self.start_scrub().await
    }

    /// Describes the cluster for operators.
    pub async fn status(&self) -> Result<ClusterStatus> {
        status::read(&self.shared).await
    }
}

fn no_such_node(node: NodeId) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("the cluster has no node {node}; `chunkserver cluster status` lists the ids"),
    )
}
