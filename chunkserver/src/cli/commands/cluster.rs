//! `cluster`: the operator's commands. They talk to the catalog and the nodes, not to a gateway.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use chunkserver::cluster::{ClusterStatus, NodeId, NodeState, NodeStatus, Salvage};
use chunkserver::{Advice, Cluster, OnLoss};
use serde_json::json;

use super::salvage;
use super::status::{advice, one_line, percent, word};
use crate::cli::config::Config;
use crate::cli::config::value::Secret;
use crate::cli::output::{self, Format};
use crate::cli::progress;
use crate::cli::units::size;

const POLL_INTERVAL: Duration = Duration::from_millis(500);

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
    /// Compare the catalog with the nodes; repair what they lack, and delete what it lacks
    Scrub {
        /// Wait for the pass and its repairs
        #[arg(long)]
        wait: bool,
    },
    /// Show the cluster's health, space and nodes
    Status,
    /// Take a catalog that was restored from a backup for the truth
    AcceptCatalog,
    /// Copy out what the nodes hold, without the catalog
    Salvage {
        /// The directory to fill; it is created for you alone, and nothing in it is overwritten
        #[arg(long, value_name = "DIR")]
        to: PathBuf,
        /// All nodes that are left
        #[arg(required = true, value_name = "URL")]
        urls: Vec<String>,
    },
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
                "made a {data}+{parity} cluster; add {} or more hosts with `chunkserver cluster add`",
                data + parity
            );
            let result = json!({ "data_shards": data, "parity_shards": parity });
            format.print(&result, text)
        }
        Command::Add { url, domain } => {
            let id = connect().await?.add_node(&url, domain.as_deref()).await?;
            format.print(&json!({ "id": id }), format!("node {id} is in the cluster"))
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
            format.print(&status, describe(&status))
        }
        Command::AcceptCatalog => {
            connect().await?.accept_catalog().await?;
            let text =
                "accepted; the gateways now delete the shards that the catalog does not know";
            format.print(&json!({ "accepted": true }), text)
        }
        Command::Salvage { to, urls } => {
            let warning = "only the catalog knows of renames, copies, truncations and deletes, so each file \
                           is what was written under its key, and a key may have several";
            let search = Salvage::open(&urls, config.node_options()?);
            salvage::save(search, warning, &to, format).await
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
            text = format!("node {id} holds nothing that is needed, and may be turned off");
        }
        format.print(&json!({ "id": id, "finished": self.wait }), text)
    }
}

async fn scrub(cluster: &Cluster, waits: bool, format: Format) -> Result<()> {
    cluster.start_scrub().await?;
    if !waits {
        let text = "the gateways have begun a scrub";
        return format.print(&json!({ "finished": false }), text);
    }
    let is_busy = |node: &NodeStatus| {
        node.is_scrubbing && matches!(node.state, NodeState::Online | NodeState::Draining)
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

/// Waits for the gateways' work, unless something else has to happen first.
async fn wait(
    cluster: &Cluster,
    is_done: impl Fn(&ClusterStatus) -> bool,
) -> Result<ClusterStatus> {
    let spinner = progress::spinner("waiting for the gateways");
    loop {
        let status = cluster.status().await?;
        if is_done(&status) {
            return Ok(status);
        }
        ensure!(
            status.lost_chunks == 0,
            "chunks that lack too many shards: {}; `chunkserver ls --lost` names them",
            status.lost_chunks
        );
        let repairs = status.repairs;
        let is_obstacle =
            |advice: &&Advice| ["hosts", "repairs"].contains(&&*advice.subject) && repairs > 0;
        if let Some(obstacle) = status.advice.iter().find(is_obstacle) {
            bail!(one_line(obstacle));
        }
        let label = format!("waiting for the gateways; blobs to repair: {repairs}");
        spinner.set_prefix(label);
        tokio::time::sleep(POLL_INTERVAL).await;
    }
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

fn describe(status: &ClusterStatus) -> String {
    let row = |node: &NodeStatus| {
        vec![
            node.id.to_string(),
            word(node.state),
            node.url.clone(),
            node.domain.clone(),
            size(node.capacity_bytes),
            node.writable_bytes.map_or("-".into(), size),
        ]
    };
    let titles = [">id", "state", "url", "domain", ">capacity", ">free"];
    let nodes = output::table(&titles, status.nodes.iter().map(row));
    let stripe = format!("{}+{}", status.data_shards, status.parity_shards);
    let health = word(status.health);
    let tolerated = status.failures_tolerated;
    let live = size(status.live_bytes);
    let capacity = size(status.capacity_bytes);
    let share = percent(status.live_bytes, status.capacity_bytes);
    let advice = advice(&status.advice);
    format!(
        "cluster   {}, {stripe}\n\
         health    {health}; host failures tolerated: {tolerated}\n\
         chunks    {}, holding {live} of {capacity} ({share})\n\
         repairs   {} blobs\n\n{advice}{nodes}",
        status.cluster_id, status.chunks, status.repairs
    )
}
