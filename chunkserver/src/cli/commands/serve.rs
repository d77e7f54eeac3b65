//! `serve` and `gateway`: a daemon's life, from its configuration to its last flush.

use std::path::PathBuf;

use anyhow::{Context, Result};

use chunkserver::device::Paths;
use chunkserver::server::{Reloader, Server};
use chunkserver::{Cluster, ClusterOptions, Store};
use futures::FutureExt;
use sd_notify::NotifyState;
use tokio::signal::unix::{SignalKind, signal};
use tracing::{debug, error, info, warn};

use super::Reported;
use super::logs::Logs;
use crate::cli::config::{Config, Daemon, LogFormat};
use crate::cli::output;
use crate::cli::process::{self, Stop};
use crate::cli::usage::Usage;

const VERSION: &str = env!("CARGO_PKG_VERSION");

/// How long systemd is asked to wait after each sign of progress. Some steps move no bytes, such
/// as building a large index from what has been read.
const TIMEOUT_EXTENSION_MICROS: u32 = 300_000_000;

#[derive(clap::Args)]
pub(super) struct Args {
    /// A TOML file of settings; its keys are the flags below, with _ for -
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    #[command(flatten)]
    flags: Config,
}

impl Args {
    fn settings(&self) -> Result<Config> {
        self.flags.clone().over_file(self.config.as_deref())
    }
}

/// What a daemon serves.
enum Backend {
    Pool(Store),
    Cluster(Cluster),
}

pub(super) async fn run(args: Args, daemon: Daemon) -> Result<()> {
    let config = args.settings()?;
    daemon.check(&config)?;
    let format = config.log_format.unwrap_or_default();
    let logs = Logs::start(config.log_level.unwrap_or_default(), format, extend_timeout);
    // A restart recovers from a broken invariant. Serving on with one task dead may not.
    std::panic::set_hook(Box::new(|panic| {
        error!(backtrace = %std::backtrace::Backtrace::capture(), "{panic}");
        std::process::abort();
    }));
    match serve(&args, daemon, &config, &logs).await {
        Err(error) if format == LogFormat::Json && !error.is::<Usage>() => {
            error!("{}", output::describe(&error));
            Err(Reported.into())
        }
        result => result,
    }
}

async fn serve(args: &Args, daemon: Daemon, config: &Config, logs: &Logs) -> Result<()> {
    let mut stop = Stop::listen()?;
    let mut hangup = signal(SignalKind::hangup())?;
    debug!(?config, "settings");
    let open = match daemon {
        Daemon::Node => open_pool(config.paths()?, config).boxed_local(),
        Daemon::Gateway => connect(config.cluster_options()?).boxed_local(),
    };
    let server = Server::bind(config.server_options()?).await?;
    if config.lock_memory == Some(true) {
        process::lock_memory()?;
    }
    let backend = tokio::select! {
        backend = open => backend?,
        // An open may be cut short at any point, and nothing has been acknowledged yet.
        () = stop.requested() => return Ok(()),
    };
    announce(&server, &backend, config).await?;

    let reloader = server.reloader();
    let until_stopped = async move {
        stop.requested().await;
        info!("stopping");
        notify(&[NotifyState::Stopping]);
    };
    let mut serving = match &backend {
        Backend::Pool(store) => server.serve(store.clone(), until_stopped).boxed_local(),
        Backend::Cluster(cluster) => server
            .serve_cluster(cluster.clone(), until_stopped)
            .boxed_local(),
    };
    let served = loop {
        tokio::select! {
            served = &mut serving => break served,
            _ = hangup.recv() => reload(args, config, &reloader, logs),
        }
    };
    if let Backend::Pool(store) = &backend {
        close(store).await?;
    }
    Ok(served?)
}

async fn open_pool(paths: Paths, config: &Config) -> Result<Backend> {
    info!(version = VERSION, "opening the pool");
    let store = Store::open(paths, config.store_options()).await?;
    Ok(Backend::Pool(store))
}

async fn connect(options: ClusterOptions) -> Result<Backend> {
    info!(version = VERSION, "connecting to the catalog");
    Ok(Backend::Cluster(Cluster::connect(options).await?))
}

async fn announce(server: &Server, backend: &Backend, config: &Config) -> Result<()> {
    let status = match backend {
        Backend::Pool(store) => {
            let status = store.status().await?;
            crate::cli::doctor::log_static_findings(&status, config.engine.unwrap_or_default());
            status
        }
        Backend::Cluster(cluster) => cluster.status().await?.into(),
    };
    info!(
        pool = %status.pool_id,
        health = ?status.health,
        drives = status.drives.len(),
        chunks = status.chunks,
        url = server.url(),
        metrics_url = server.metrics_url(), s3_url = server.s3_url(),
        "serving"
    );
    let mut text = format!("listening on {}", server.url());
    let metrics_url = server.metrics_url();
    text.extend(metrics_url.map(|url| format!("\nmetrics on {url}")));
    text.extend(server.s3_url().map(|url| format!("\ns3 on {url}")));
    if let Err(error) = output::line(text) {
        warn!("cannot print the address: {error:#}");
    }
    notify(&[NotifyState::Ready]);
    Ok(())
}

fn reload(args: &Args, running: &Config, reloader: &Reloader, logs: &Logs) {
    if let Ok(now) = NotifyState::monotonic_usec_now() {
        notify(&[NotifyState::Reloading, now]);
    }
    match args.settings() {
        Ok(config) => {
            logs.set_level(config.log_level.unwrap_or_default());
            let mut keys = config.differences(running);
            keys.retain(|&key| key != "log_level");
            if !keys.is_empty() {
                let keys = keys.join(", ");
                warn!(keys, "changed settings wait for a restart");
            }
        }
        Err(error) => error!(cause = output::describe(&error), "the next start will fail"),
    }
    match reloader.reload() {
        Ok(()) => info!("reloaded certificates, tokens and keys"),
        Err(error) => error!(
            cause = error.to_string(),
            "kept the old contents of a file that cannot be used"
        ),
    }
    notify(&[NotifyState::Ready]);
}

/// Fails only if an acknowledged write could not be made durable.
async fn close(store: &Store) -> Result<()> {
    let flushed = store.flush(None).await;
    match store.close().await {
        Ok(()) => info!("stopped"),
        Err(error) => warn!(cause = error.to_string(), "stopped without a checkpoint"),
    }
    flushed.context("buffered writes may be lost")
}

/// A failure goes unlogged, because this runs within the logger. The other messages fail alike.
fn extend_timeout() {
    let _ = sd_notify::notify(&[NotifyState::ExtendTimeoutUsec(TIMEOUT_EXTENSION_MICROS)]);
}

/// Tells systemd, if it started this process.
fn notify(states: &[NotifyState]) {
    if let Err(error) = sd_notify::notify(states) {
        warn!(%error, "cannot notify the service manager");
    }
}
