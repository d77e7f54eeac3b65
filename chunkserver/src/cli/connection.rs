//! The flags that lead to a running server.

use std::path::PathBuf;

use anyhow::Result;
use chunkserver::client::DEFAULT_URL;
use chunkserver::{Client, ClientOptions};

use super::builder::Builder;

/// Where the server is, and what to show it.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Connection")]
pub(crate) struct Connection {
    /// The server's address
    #[arg(long, global = true, env = "CHUNKSERVER_URL", value_name = "URL")]
    #[arg(default_value = DEFAULT_URL)]
    pub server: String,
    /// A file that holds a bearer token
    #[arg(long, global = true, env = "CHUNKSERVER_TOKEN_FILE")]
    #[arg(value_name = "FILE")]
    pub token_file: Option<PathBuf>,
    /// The certificates to trust for an https:// server (PEM)
    #[arg(long, global = true, env = "CHUNKSERVER_TLS_CA", value_name = "FILE")]
    pub tls_ca: Option<PathBuf>,
    /// This client's certificate, for mutual TLS (PEM)
    #[arg(long, global = true, env = "CHUNKSERVER_TLS_CERT", value_name = "FILE")]
    #[arg(requires = "tls_key")]
    pub tls_cert: Option<PathBuf>,
    /// The private key of --tls-cert (PEM)
    #[arg(long, global = true, env = "CHUNKSERVER_TLS_KEY", value_name = "FILE")]
    #[arg(requires = "tls_cert")]
    pub tls_key: Option<PathBuf>,
}

impl Connection {
    pub(crate) fn options(&self) -> ClientOptions {
        let identity = self.tls_cert.as_ref().zip(self.tls_key.as_ref());
        ClientOptions::new()
            .with(self.token_file.as_ref(), ClientOptions::token_file)
            .with(self.tls_ca.as_ref(), ClientOptions::ca_file)
            .with(identity, |o, (cert, key)| o.identity_files(cert, key))
    }

    pub(crate) async fn connect(&self) -> Result<Client> {
        self.connect_with(self.options()).await
    }

    /// Connects with additions to [`Self::options`].
    pub(crate) async fn connect_with(&self, options: ClientOptions) -> Result<Client> {
        Ok(Client::connect(&self.server, options).await?)
    }
}
