//! The settings of `serve` and `gateway`. Every key of the file is also a flag, and the flag wins.

mod daemon;
mod file;
mod options;
#[cfg(test)]
mod tests;
pub(crate) mod value;

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Result, ensure};
use chunkserver::device::Engine;
use chunkserver::{Fill, Spread, StoreOptions};
use clap::ValueEnum;
pub(crate) use daemon::Daemon;
use serde::Deserialize;
use value::{Address, Delay, Period, Schedule, Secret, ShardSize, Share, Size, named, parsed};

use crate::cli::usage::Usage;

/// A smaller limit is a size without its unit. It would make a run of every few puts.
const INDEX_LIMIT_BYTES_MIN: u64 = 1 << 20;

/// Declares the settings, and how one set of them is laid over another.
macro_rules! settings {
    ($($(#[$meta:meta])* $name:ident: $type:ty,)*) => {
        /// What the operator has set. The rest keeps the library's defaults.
        #[derive(Clone, Debug, Default, PartialEq, Deserialize, clap::Args)]
        #[serde(default, deny_unknown_fields)]
        pub(crate) struct Config {
            /// The pool's drives: paths or glob patterns, in any order
            #[arg(value_name = "DRIVE")]
            pub drives: Vec<String>,
            $($(#[$meta])* #[arg(long)] pub $name: Option<$type>,)*
        }

        impl Config {
            /// Takes from `base` whatever `self` leaves unset.
            fn over(self, base: Self) -> Self {
                Self {
                    drives: if self.drives.is_empty() { base.drives } else { self.drives },
                    $($name: self.$name.or(base.$name),)*
                }
            }

            /// The keys whose values differ.
            pub(crate) fn differences(&self, other: &Self) -> Vec<&'static str> {
                [
                    ("drives", self.drives != other.drives),
                    $((stringify!($name), self.$name != other.$name),)*
                ]
                .into_iter()
                .filter_map(|(key, differs)| differs.then_some(key))
                .collect()
            }
        }
    };
}

settings! {
    /// Where to serve gRPC; port 0 picks one [default: 127.0.0.1:7420]
    #[arg(value_name = "ADDR")]
    #[serde(deserialize_with = "parsed")]
    listen: Address,
    /// Where to serve Prometheus metrics and the status page [default: nowhere]
    #[arg(value_name = "ADDR")]
    #[serde(deserialize_with = "parsed")]
    metrics_listen: Address,
    /// The most memory for buffers [default: 1 GiB per 8 drives, at most 4 GiB or 1/4 of RAM; 1 GiB for a gateway]
    #[arg(value_name = "SIZE")]
    #[serde(deserialize_with = "parsed")]
    memory_budget: Size,
    /// Keep the server's pages out of swap
    #[arg(value_name = "BOOL", hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    lock_memory: bool,

    /// The catalog, as postgresql://USER@HOST,HOST/DATABASE
    #[arg(help_heading = "Cluster", value_name = "URL")]
    #[serde(deserialize_with = "parsed")]
    catalog: Secret,
    /// Demand TLS of the catalog, and trust these certificates (PEM)
    #[arg(help_heading = "Cluster", value_name = "FILE")]
    catalog_tls_ca: PathBuf,
    /// The most connections to the catalog [default: 16]
    #[arg(help_heading = "Cluster", value_name = "N")]
    #[serde(deserialize_with = "parsed")]
    catalog_connections: NonZeroUsize,
    /// A file with the token for the nodes, of the write role
    #[arg(help_heading = "Cluster", value_name = "FILE")]
    node_token_file: PathBuf,
    /// The certificates to trust for https:// nodes (PEM)
    #[arg(help_heading = "Cluster", value_name = "FILE")]
    node_tls_ca: PathBuf,
    /// The certificate to show to the nodes, for mutual TLS (PEM)
    #[arg(help_heading = "Cluster", value_name = "FILE")]
    node_tls_cert: PathBuf,
    /// Its private key (PEM)
    #[arg(help_heading = "Cluster", value_name = "FILE")]
    node_tls_key: PathBuf,
    /// How long a node may be away before its shards are rebuilt on others [default: 1h]
    #[arg(help_heading = "Cluster", value_name = "DURATION")]
    #[serde(deserialize_with = "parsed")]
    repair_grace: Delay,
    /// The most that this gateway reads each second for repairs and rewrites [default: 1GB]
    #[arg(help_heading = "Cluster", value_name = "SIZE")]
    #[serde(deserialize_with = "parsed")]
    repair_rate: Size,
    /// How long shards stay once nothing needs them [default: 1h]
    #[arg(help_heading = "Cluster", value_name = "DURATION")]
    #[serde(deserialize_with = "parsed")]
    garbage_grace: Period,
    /// For drills: serve any copy of the catalog, and change nothing
    #[arg(help_heading = "Cluster", value_name = "BOOL", hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    read_only: bool,

    /// How stripes are placed in zones [default: fill]
    #[arg(help_heading = "Store", ignore_case = true)]
    #[serde(deserialize_with = "named")]
    allocator: AllocatorName,
    /// How requests reach the drives: auto, uring or threads [default: auto]
    #[arg(help_heading = "Store")]
    #[serde(deserialize_with = "parsed")]
    engine: Engine,
    /// The most memory for the index, 1MiB or more; the rest of it lies on the drives [default: 1/4 of RAM]
    #[arg(help_heading = "Store", value_name = "SIZE")]
    #[serde(deserialize_with = "parsed")]
    index_limit: Size,
    /// The longest that a commit waits to share a cache flush [default: 500ms]
    #[arg(help_heading = "Store", value_name = "DURATION")]
    #[serde(deserialize_with = "parsed")]
    commit_interval: Delay,
    /// The fewest working drives with which the pool takes puts [default: k+1]
    #[arg(help_heading = "Store", value_name = "N")]
    #[serde(deserialize_with = "parsed")]
    min_write_shards: NonZeroUsize,
    /// The largest shard to write [default: 1MiB]
    #[arg(help_heading = "Store", value_name = "SIZE")]
    #[serde(deserialize_with = "parsed")]
    shard_bytes: ShardSize,
    /// The least to write between checkpoints while free zones last [default: 10GB]
    #[arg(help_heading = "Store", value_name = "SIZE")]
    #[serde(deserialize_with = "parsed")]
    checkpoint_interval: Size,
    /// How long a drive may take over a request before it counts as missing [default: 30s]
    #[arg(help_heading = "Store", value_name = "DURATION")]
    #[serde(deserialize_with = "parsed")]
    io_timeout: Period,
    /// How long an idle upload or download may hold up cleaning [default: 30s]
    #[arg(help_heading = "Store", value_name = "DURATION")]
    #[serde(deserialize_with = "parsed")]
    stall_timeout: Period,
    /// Write around a drive that is far behind its peers [default: true]
    #[arg(help_heading = "Store", value_name = "BOOL", hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    avoid_slow_drives: bool,
    /// How long to wait for a missing drive before rebuilding onto the others [default: 10m]
    #[arg(help_heading = "Store", value_name = "DURATION")]
    #[serde(deserialize_with = "parsed")]
    rebuild_grace: Delay,
    /// The time over which all data is scrubbed once, or "never" [default: 30d]
    #[arg(help_heading = "Store", value_name = "DURATION")]
    #[serde(deserialize_with = "parsed")]
    scrub_interval: Schedule,
    /// How long a heavily edited chunk must rest before it is rewritten, or "never" [default: 5m]
    #[arg(help_heading = "Store", value_name = "DURATION")]
    #[serde(deserialize_with = "parsed")]
    defragment_after: Schedule,
    /// How long a hard drive must have been idle before it is stopped, or "never" [default: never]
    #[arg(help_heading = "Store", value_name = "DURATION")]
    #[serde(deserialize_with = "parsed")]
    standby_after: Schedule,
    /// The share of drive time that rebuilds and scrubs may take from clients [default: 20%]
    #[arg(help_heading = "Store", value_name = "SHARE")]
    #[serde(deserialize_with = "parsed")]
    background_share: Share,

    /// The server's certificate chain (PEM)
    #[arg(help_heading = "Access", value_name = "FILE")]
    tls_cert: PathBuf,
    /// Its private key (PEM)
    #[arg(help_heading = "Access", value_name = "FILE")]
    tls_key: PathBuf,
    /// Demand client certificates from this authority (PEM)
    #[arg(help_heading = "Access", value_name = "FILE")]
    tls_client_ca: PathBuf,
    /// What a client certificate allows when there are no token files [default: admin; nothing if S3 is served]
    #[arg(help_heading = "Access", value_name = "ROLE", ignore_case = true)]
    #[serde(deserialize_with = "named")]
    tls_client_role: RoleName,
    /// Tokens that may see only status and metrics, one a line
    #[arg(help_heading = "Access", value_name = "FILE")]
    monitor_token_file: PathBuf,
    /// Tokens that may also read chunks
    #[arg(help_heading = "Access", value_name = "FILE")]
    read_token_file: PathBuf,
    /// Tokens that may also write and delete
    #[arg(help_heading = "Access", value_name = "FILE")]
    write_token_file: PathBuf,
    /// Tokens that may also scrub and manage drives
    #[arg(help_heading = "Access", value_name = "FILE")]
    admin_token_file: PathBuf,
    /// Listen beyond loopback even without TLS and authentication; without authentication, all who reach gRPC there are admins. A gateway may also reach its catalog and nodes without TLS
    #[arg(help_heading = "Access", value_name = "BOOL", hide_possible_values = true)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    insecure: bool,
    /// The most connections at once; idle ones make way for new ones [default: 2048]
    #[arg(help_heading = "Access", value_name = "N")]
    #[serde(deserialize_with = "parsed")]
    connections_max: NonZeroUsize,
    /// The most calls at once [default: 2048]
    #[arg(help_heading = "Access", value_name = "N")]
    #[serde(deserialize_with = "parsed")]
    streams_max: NonZeroUsize,
    /// How long a silent client is kept [default: 5m]
    #[arg(help_heading = "Access", value_name = "DURATION")]
    #[serde(deserialize_with = "parsed")]
    idle_timeout: Period,
    /// How long calls may go on after SIGTERM [default: 5s]
    #[arg(help_heading = "Access", value_name = "DURATION")]
    #[serde(deserialize_with = "parsed")]
    shutdown_timeout: Delay,

    /// Where to serve S3 [default: nowhere]
    #[arg(help_heading = "S3", value_name = "ADDR")]
    #[serde(deserialize_with = "parsed")]
    s3_listen: Address,
    /// S3 keys besides those of `key create`, as `s3-key` prints them [default: none]
    #[arg(help_heading = "S3", value_name = "FILE")]
    s3_keys_file: PathBuf,
    /// The region that buckets are said to be in [default: us-east-1]
    #[arg(help_heading = "S3", value_name = "NAME")]
    s3_region: String,
    /// Also find buckets under host names such as BUCKET.NAME
    #[arg(help_heading = "S3", value_name = "NAME")]
    s3_domain: String,
    /// Encrypt all new S3 objects under the master key in this file [default: no encryption]
    #[arg(help_heading = "S3", value_name = "FILE")]
    encryption_key_file: PathBuf,

    /// The least severe messages to log [default: info]
    #[arg(help_heading = "Logs", value_name = "LEVEL", ignore_case = true)]
    #[serde(deserialize_with = "named")]
    log_level: LogLevel,
    /// The form of log lines [default: text]
    #[arg(help_heading = "Logs", value_name = "FORMAT", ignore_case = true)]
    #[serde(deserialize_with = "named")]
    log_format: LogFormat,
    /// Append a line of JSON for each S3 request and admin call; reopened on SIGHUP [default: none]
    #[arg(help_heading = "Logs", value_name = "FILE")]
    audit_log: PathBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum AllocatorName {
    Fill,
    Spread,
}

impl AllocatorName {
    pub(crate) fn set_in(self, options: StoreOptions) -> StoreOptions {
        match self {
            Self::Fill => options.allocator(Fill::default()),
            Self::Spread => options.allocator(Spread::default()),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub(crate) enum RoleName {
    Monitor,
    Read,
    Write,
    Admin,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub(crate) enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
    Trace,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, ValueEnum)]
pub(crate) enum LogFormat {
    #[default]
    Text,
    Json,
}

impl Config {
    /// Reads a file. Relative paths in it count from its directory.
    pub(crate) fn load(path: &Path) -> Result<Self> {
        let mut config = file::read(path)?;
        config.anchor(path.parent().unwrap_or(Path::new("")));
        Ok(config)
    }

    /// Takes what `self` leaves unset from a file, if there is one.
    pub(crate) fn over_file(self, file: Option<&Path>) -> Result<Self> {
        let base = file.map(Self::load).transpose()?;
        let config = self.over(base.unwrap_or_default());
        if let Some(Size(bytes)) = config.index_limit {
            ensure!(
                bytes >= INDEX_LIMIT_BYTES_MIN,
                Usage(format!(
                    "index_limit is {bytes} bytes; give it at least 1 MiB"
                ))
            );
        }
        Ok(config)
    }

    fn anchor(&mut self, directory: &Path) {
        for drive in &mut self.drives {
            *drive = directory.join(&*drive).display().to_string();
        }
        let files = [
            &mut self.tls_cert,
            &mut self.tls_key,
            &mut self.tls_client_ca,
            &mut self.monitor_token_file,
            &mut self.read_token_file,
            &mut self.write_token_file,
            &mut self.admin_token_file,
            &mut self.s3_keys_file,
            &mut self.audit_log,
            &mut self.encryption_key_file,
            &mut self.catalog_tls_ca,
            &mut self.node_token_file,
            &mut self.node_tls_ca,
            &mut self.node_tls_cert,
            &mut self.node_tls_key,
        ];
        for file in files.into_iter().flatten() {
            *file = directory.join(&*file);
        }
    }
}
