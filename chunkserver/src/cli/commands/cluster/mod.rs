//! `cluster`: the operator's commands. They talk to the catalog and the nodes, not to a gateway.

mod recovery;
mod status;
mod waiting;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use chunkserver::cluster::{ClusterStatus, NodeId, NodeState, NodeStatus};
use chunkserver::{Cluster, OnLoss};
use serde_json::json;
use waiting::wait;

use crate::cli::config::Config;
use crate::cli::config::value::Secret;
use crate::cli::output::Format;

/// By then the gateways have deleted the shards that a drain has moved.
const LEAVING_TIME: Duration = Duration::from_secs(20);

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(subcommand)]
    command: Command,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    access: Access,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Connection")]
struct Access {
    /// Take the settings below from a gateway's configuration file
    #[arg(long, global = true, value_name = "FILE")]
    config: Option<PathBuf>,
    /// The catalog, as postgresql://USER@HOST,HOST/DATABASE
    #[arg(long, global = true, value_name = "URL")]
    #[arg(env = "CHUNKSERVER_CATALOG", hide_env_values = true)]
    catalog: Option<Secret>,
    /// Demand TLS of the catalog, and trust these certificates (PEM)
    #[arg(long, global = true, value_name = "FILE")]
    catalog_tls_ca: Option<PathBuf>,
    /// A file with the token for the nodes
    #[arg(long, global = true, value_name = "FILE")]
    node_token_file: Option<PathBuf>,
    /// The certificates to trust for https:// nodes (PEM)
    #[arg(long, global = true, value_name = "FILE")]
    node_tls_ca: Option<PathBuf>,
    /// The certificate to show to the nodes, for mutual TLS (PEM)
    #[arg(long, global = true, value_name = "FILE")]
    node_tls_cert: Option<PathBuf>,
    /// Its private key (PEM)
    #[arg(long, global = true, value_name = "FILE")]
    node_tls_key: Option<PathBuf>,
    /// Reach a catalog and nodes beyond loopback even without TLS
    #[arg(long, global = true, value_name = "BOOL", hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    insecure: Option<bool>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Make a catalog in an empty database
    Init {
        /// The data shards of a blob; 1 makes mirrors
        #[arg(long, default_value_t = 4, value_name = "K")]
        data: usize,
        /// Its parity shards: how many hosts may fail
        #[arg(long, default_value_t = 2, value_name = "M")]
        parity: usize,
    },
    /// Add a node, give one a new address, or keep one that was to leave
    Add {
        /// Where it serves gRPC, as the gateways reach it
        url: String,
        /// Nodes that may fail together share one [default: the host in URL]
        #[arg(long, value_name = "LABEL")]
        domain: Option<String>,
    },
    /// Move a node's shards to the others, and take it out of the cluster
    Drain(Leaving),
    /// Give a node up at once, and rebuild its shards from parity
    Fail {
        #[command(flatten)]
        leaving: Leaving,
        /// Go ahead even if that gives up chunks
        #[arg(long)]
        accept_loss: bool,
    },
    /// Compare the catalog with the nodes; repair what they lack, and find what it lacks
    Scrub {
        /// Wait for the pass and its repairs
        #[arg(long)]
        wait: bool,
    },
    /// Show the cluster's health, space and nodes
    Status,
    /// Change the layout; the gateways rewrite the blobs in the background
    Layout {
        /// The data shards of a blob; 1 makes mirrors
        #[arg(long, value_name = "K")]
        data: usize,
        /// Its parity shards: how many hosts may fail
        #[arg(long, value_name = "M")]
        parity: usize,
        /// Wait until all blobs have been rewritten
        #[arg(long)]
        wait: bool,
    },
    /// Fill an empty database from the log on the nodes, and make it the cluster's catalog
    Restore(recovery::RestoreArgs),
    /// Make a catalog that was moved, or restored from a backup, the cluster's
    AcceptCatalog {
        /// Go ahead even if it lacks changes that the nodes have recorded
        #[arg(long)]
        accept_loss: bool,
    },
    /// List, save or delete the blobs on the nodes that the catalog does not know
    Unclaimed(recovery::UnclaimedArgs),
    /// Copy out what the nodes hold, without the catalog
    Salvage(recovery::SalvageArgs),
}

#[derive(clap::Args)]
struct Leaving {
    /// Its id, URL or domain in `cluster status`
    node: String,
    /// Wait until all its shards have moved
    #[arg(long)]
    wait: bool,
}

impl Access {
    fn settings(self) -> Result<Config> {
        let flags = Config {
            catalog: self.catalog,
            catalog_tls_ca: self.catalog_tls_ca,
            node_token_file: self.node_token_file,
            node_tls_ca: self.node_tls_ca,
            node_tls_cert: self.node_tls_cert,
            node_tls_key: self.node_tls_key,
            insecure: self.insecure,
            ..Config::default()
        };
        flags.over_file(self.config.as_deref())
    }
}

pub(super) async fn run(args: Args) -> Result<()> {
    let format = args.format;
    let config = args.access.settings()?;
    let connect =
        async || anyhow::Ok(Cluster::connect(config.cluster_options()?.upkeep(false)).await?);
    match args.command {
        Command::Init { data, parity } => {
            Cluster::init(config.cluster_options()?, data, parity).await?;
            let text = format!(
                "made a cluster of {}\nadd {} or more hosts with `chunkserver cluster add`",
                describe_layout(data, parity),
                data + parity
            );
            let result = json!({ "data_shards": data, "parity_shards": parity });
            format.print(&result, text)
        }
        Command::Add { url, domain } => {
            let cluster = connect().await?;
            let has_buckets = cluster.node_has_buckets(&url).await?;
            let id = cluster.add_node(&url, domain.as_deref()).await?;
            let mut text = format!("node {id} is in the cluster");
            if has_buckets {
                text += "\nit has S3 buckets of its own, which no gateway serves and no other host \
                         protects; copy them into the cluster with `chunkserver s3-import`";
            }
            format.print(&json!({ "id": id, "has_buckets": has_buckets }), text)
        }
        Command::Drain(leaving) => {
            let cluster = connect().await?;
            let id = find(&cluster.status().await?, &leaving.node)?;
            cluster.drain_node(id).await?;
            leaving.follow(&cluster, id, format).await
        }
        Command::Fail {
            leaving,
            accept_loss,
        } => {
            let cluster = connect().await?;
            let id = find(&cluster.status().await?, &leaving.node)?;
            let on_loss = OnLoss::accept_if(accept_loss);
            cluster.give_up_node(id, on_loss).await?;
            leaving.follow(&cluster, id, format).await
        }
        Command::Scrub { wait } => scrub(&connect().await?, wait, format).await,
        Command::Status => {
            let status = connect().await?.status().await?;
            format.print(&status, status::describe(&status))
        }
        Command::Layout { data, parity, wait } => {
            set_layout(&connect().await?, data, parity, wait, format).await
        }
        Command::Restore(args) => recovery::restore(args, config.cluster_options()?, format).await,
        Command::AcceptCatalog { accept_loss } => {
            connect()
                .await?
                .take_over(OnLoss::accept_if(accept_loss))
                .await?;
            let text = "this is now the cluster's catalog; `chunkserver cluster unclaimed` lists any puts that are later than it";
            format.print(&json!({ "accepted": true }), text)
        }
        Command::Unclaimed(args) => recovery::unclaimed(args, &connect().await?, format).await,
        Command::Salvage(args) => {
            recovery::salvage(args, config.cluster_options_without_catalog()?, format).await
        }
    }
}

impl Leaving {
    /// Reports on the node `id`, which has been marked to leave, and waits for that if asked to.
    async fn follow(self, cluster: &Cluster, id: NodeId, format: Format) -> Result<()> {
        let mut text = format!("node {id} is marked to leave; the gateways move its shards");
        if self.wait {
            let has_shards = |node: &NodeStatus| node.id == id && node.holds_shards;
            let waited = wait(cluster, |status| !status.nodes.iter().any(has_shards)).await;
            waited.with_context(|| format!("{text}, but the wait failed"))?;
            release(cluster, id).await?;
            text = format!("node {id} holds nothing that is needed, and may be turned off");
        }
        format.print(&json!({ "id": id, "finished": self.wait }), text)
    }
}

/// Returns once neither the gateways nor a restore count on an emptied node.
async fn release(cluster: &Cluster, id: NodeId) -> Result<()> {
    let began = Instant::now();
    let is_member = |status: &ClusterStatus| {
        let mut nodes = status.nodes.iter();
        nodes.any(|node| node.id == id && node.state != NodeState::Failed)
    };
    let status = wait(cluster, |status| {
        !is_member(status) || began.elapsed() > LEAVING_TIME
    })
    .await?;
    // Only the shards of deleted data keep it, until their grace is over.
    if is_member(&status) {
        cluster.fail_node(id).await?;
    }
    let left = Instant::now();
    let is_logged = |status: &ClusterStatus| {
        status.chunks == 0 || status.log_lag_seconds <= left.elapsed().as_secs_f64()
    };
    wait(cluster, is_logged).await.map(drop)
}

async fn scrub(cluster: &Cluster, waits: bool, format: Format) -> Result<()> {
    cluster.start_scrub().await?;
    if !waits {
        let text = "the gateways have begun a scrub";
        return format.print(&json!({ "finished": false }), text);
    }
    let is_busy = |node: &NodeStatus| {
        node.is_scrubbing && !matches!(node.state, NodeState::Away | NodeState::Failed)
    };
    let is_done = |status: &ClusterStatus| status.repairs == 0 && !status.nodes.iter().any(is_busy);
    let status = wait(cluster, is_done).await?;
    let is_left_out = |node: &&NodeStatus| node.is_scrubbing && node.state == NodeState::Away;
    if let Some(node) = status.nodes.iter().find(is_left_out) {
        bail!("node {} is away, and was not scrubbed", node.id);
    }
    let text = "the nodes have every shard that the catalog names";
    format.print(&json!({ "finished": true }), text)
}

fn describe_layout(data: usize, parity: usize) -> String {
    let share = 100.0 * data as f64 / (data + parity) as f64;
    format!(
        "{data}+{parity}: it survives the loss of {parity} of its hosts, and users get {share:.0}% of the pools' \
         capacity, or about {:.0}% of the drives with pools of 6+2",
        share * 6.0 / 8.0
    )
}

async fn set_layout(
    cluster: &Cluster,
    data: usize,
    parity: usize,
    waits: bool,
    format: Format,
) -> Result<()> {
    cluster.set_layout(data, parity).await?;
    let mut progress = "the gateways rewrite the older blobs";
    if waits {
        let waited = wait(cluster, |status| status.conversions == 0).await;
        waited.context("the layout is set, but the wait failed")?;
        progress = "all blobs have this layout";
    }
    let result = json!({ "data_shards": data, "parity_shards": parity, "finished": waits });
    format.print(
        &result,
        format!(
            "the layout is now {}\n{progress}",
            describe_layout(data, parity)
        ),
    )
}

fn find(status: &ClusterStatus, name: &str) -> Result<NodeId> {
    let name = name.trim().trim_end_matches('/');
    if let Some(node) = status.nodes.iter().find(|node| node.id.to_string() == name) {
        return Ok(node.id);
    }
    let is_named = |node: &&NodeStatus| {
        node.domain == name || node.url == name || node.url.ends_with(&format!("://{name}"))
    };
    match Vec::from_iter(status.nodes.iter().filter(is_named).map(|node| node.id))[..] {
        [id] => Ok(id),
        [] => bail!(
            "no node has the id, URL or domain {name:?}; `chunkserver cluster status` lists them"
        ),
        ref ids => bail!("{name:?} fits the nodes {ids:?}; name one by its id"),
    }
}
