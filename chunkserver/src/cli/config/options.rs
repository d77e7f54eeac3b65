//! Turns settings into the library's options.

use anyhow::{Result, bail, ensure};
use chunkserver::device::{DriveSource, Paths};
use chunkserver::server::{Role, S3Options, ServerOptions};
use chunkserver::{ClientOptions, ClusterOptions, StoreOptions};

use super::{Config, RoleName};
use crate::cli::builder::Builder;
use crate::cli::usage::Usage;

impl Config {
    pub(crate) fn paths(&self) -> Result<Paths> {
        ensure!(
            !self.drives.is_empty(),
            Usage("no drives are given; name them, or set `drives` in a --config file".into())
        );
        let paths = Paths::new(&self.drives).engine(self.engine.unwrap_or_default());
        let patterns = self.drives.join(" ");
        ensure!(!paths.names().is_empty(), "no drive matches {patterns}");
        Ok(paths)
    }

    pub(crate) fn store_options(&self) -> StoreOptions {
        StoreOptions::new()
            .with(self.allocator, |o, v| v.set_in(o))
            .with(self.memory_budget, |o, v| o.memory_budget(v.0))
            .with(self.index_limit, |o, v| o.index_limit(v.0))
            .with(self.commit_interval, |o, v| o.commit_interval(v.0))
            .with(self.min_write_shards, |o, v| o.min_write_shards(v.get()))
            .with(self.shard_bytes, |o, v| o.shard_bytes(v.0))
            .with(self.checkpoint_interval, |o, v| o.checkpoint_interval(v.0))
            .with(self.io_timeout, |o, v| o.io_timeout(v.0))
            .with(self.stall_timeout, |o, v| o.stall_timeout(v.0))
            .with(self.avoid_slow_drives, StoreOptions::avoid_slow_drives)
            .with(self.rebuild_grace, |o, v| o.rebuild_grace(v.0))
            .with(self.scrub_interval, |o, v| o.scrub_interval(v.0))
            .with(self.standby_after, |o, v| o.standby_after(v.0))
            .with(self.defragment_after, |o, v| o.defragment_after(v.0))
            .with(self.background_share, |o, v| o.background_share(v.0))
    }

    /// How a gateway reaches its nodes.
    pub(crate) fn node_options(&self) -> Result<ClientOptions> {
        ensure!(
            self.node_tls_cert.is_some() == self.node_tls_key.is_some(),
            "only one of node_tls_cert and node_tls_key is set; set both, or neither"
        );
        let identity = self.node_tls_cert.as_ref().zip(self.node_tls_key.as_ref());
        Ok(ClientOptions::new()
            .with(self.node_token_file.as_ref(), ClientOptions::token_file)
            .with(self.node_tls_ca.as_ref(), ClientOptions::ca_file)
            .with(identity, |o, (cert, key)| o.identity_files(cert, key)))
    }

    pub(crate) fn cluster_options(&self) -> Result<ClusterOptions> {
        let Some(catalog) = &self.catalog else {
            bail!(Usage("no catalog is given; set --catalog, CHUNKSERVER_CATALOG, or `catalog` in a --config file".into()));
        };
        self.options_for(&catalog.0)
    }

    /// For a command that needs only the nodes.
    pub(crate) fn cluster_options_without_catalog(&self) -> Result<ClusterOptions> {
        self.options_for("")
    }

    fn options_for(&self, catalog: &str) -> Result<ClusterOptions> {
        Ok(ClusterOptions::new(catalog)
            .nodes(self.node_options()?)
            .with(self.insecure, ClusterOptions::insecure)
            .with(self.read_only, ClusterOptions::read_only)
            .with(self.catalog_tls_ca.as_ref(), ClusterOptions::catalog_ca)
            .with(self.catalog_connections, |o, v| {
                o.catalog_connections(v.get())
            })
            .with(self.memory_budget, |o, v| o.memory_budget(v.0))
            .with(self.repair_grace, |o, v| o.repair_grace(v.0))
            .with(self.repair_rate, |o, v| o.repair_rate(v.0))
            .with(self.garbage_grace, |o, v| o.garbage_grace(v.0)))
    }

    fn s3_options(&self) -> Result<Option<S3Options>> {
        ensure!(
            self.s3_listen.is_some() || self.encryption_key_file.is_none(),
            "encryption_key_file needs s3_listen: it encrypts S3 objects, and no other chunks"
        );
        let options = match (&self.s3_listen, &self.s3_keys_file) {
            (Some(listen), Some(keys)) => S3Options::new(&listen.0, keys),
            (Some(listen), None) => S3Options::without_keys_file(&listen.0),
            (None, _) => return Ok(None),
        };
        let options = options
            .with(self.s3_region.as_deref(), S3Options::region)
            .with(
                self.encryption_key_file.as_ref(),
                S3Options::encryption_key_file,
            )
            .with(self.s3_domain.as_deref(), S3Options::domain);
        Ok(Some(options))
    }

    pub(crate) fn server_options(&self) -> Result<ServerOptions> {
        let options = match (&self.tls_cert, &self.tls_key) {
            (Some(cert), Some(key)) => ServerOptions::new().tls(cert, key),
            (None, None) => ServerOptions::new(),
            _ => bail!("only one of tls_cert and tls_key is set; set both, or neither"),
        };
        let role = self.tls_client_role.map(|name| match name {
            RoleName::Monitor => Role::Monitor,
            RoleName::Read => Role::Read,
            RoleName::Write => Role::Write,
            RoleName::Admin => Role::Admin,
        });
        let tokens = |role| move |o: ServerOptions, file| o.token_file(role, file);
        Ok(options
            .with(self.listen.as_ref(), |o, v| o.listen(&v.0))
            .with(self.metrics_listen.as_ref(), |o, v| o.metrics_listen(&v.0))
            .with(self.tls_client_ca.as_ref(), ServerOptions::client_ca)
            .with(self.s3_options()?, ServerOptions::s3)
            .with(role, ServerOptions::client_role)
            .with(self.monitor_token_file.as_ref(), tokens(Role::Monitor))
            .with(self.read_token_file.as_ref(), tokens(Role::Read))
            .with(self.write_token_file.as_ref(), tokens(Role::Write))
            .with(self.admin_token_file.as_ref(), tokens(Role::Admin))
            .with(self.audit_log.as_ref(), ServerOptions::audit_log)
            .with(self.insecure, ServerOptions::insecure)
            .with(self.connections_max, |o, v| o.connections_max(v.get()))
            .with(self.streams_max, |o, v| o.streams_max(v.get()))
            .with(self.idle_timeout, |o, v| o.idle_timeout(v.0))
            .with(self.shutdown_timeout, |o, v| o.shutdown_timeout(v.0)))
    }
}
