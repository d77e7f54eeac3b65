//! How to reach a server.

use std::path::PathBuf;
use std::time::Duration;

use crate::runtime::credentials::Token;

/// Options of [`Client::connect`](super::Client::connect). Files are read when it is called.
#[derive(Clone, Debug)]
pub struct ClientOptions {
    pub(super) token: Option<TokenSource>,
    pub(super) ca_file: Option<PathBuf>,
    pub(super) identity_files: Option<(PathBuf, PathBuf)>,
    pub(super) connections: usize,
    pub(super) connect_timeout: Duration,
    pub(super) stripes: bool,
    pub(super) is_gateway: bool,
}

#[derive(Clone, Debug)]
pub(super) enum TokenSource {
    Given(Token),
    File(PathBuf),
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            token: None,
            ca_file: None,
            identity_files: None,
            connections: 1,
            connect_timeout: Duration::from_secs(10),
            stripes: false,
            is_gateway: false,
        }
    }
}

impl ClientOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sends this bearer token with every call.
    pub fn token(mut self, token: impl Into<String>) -> Self {
        self.token = Some(TokenSource::Given(Token::new(&token.into())));
        self
    }

    /// Sends the first token in this file with every call.
    pub fn token_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.token = Some(TokenSource::File(path.into()));
        self
    }

    /// Trusts the certificates in this PEM file instead of the system's.
    pub fn ca_file(mut self, path: impl Into<PathBuf>) -> Self {
        self.ca_file = Some(path.into());
        self
    }

    /// Presents this certificate chain and key, both PEM files, for mutual TLS.
    pub fn identity_files(
        mut self,
        certificate: impl Into<PathBuf>,
        key: impl Into<PathBuf>,
    ) -> Self {
        self.identity_files = Some((certificate.into(), key.into()));
        self
    }

    /// Spreads calls over this many connections, from 1 to 1,024. One connection keeps about one
    /// core busy at each end. Default: 1.
    pub fn connections(mut self, connections: usize) -> Self {
        self.connections = connections;
        self
    }

    /// How long connecting may take. Default: 10 s.
    pub fn connect_timeout(mut self, timeout: Duration) -> Self {
        self.connect_timeout = timeout;
        self
    }

    /// Computes parity here and sends stripes instead of data frames. Default: off.
    pub fn stripes(mut self, stripes: bool) -> Self {
        self.stripes = stripes;
        self
    }

    /// Says with every call that the caller is a gateway, so that a node lets it reach the keys
    /// that belong to a cluster. The token's role applies as it does to any caller.
    #[doc(hidden)]
    pub fn as_gateway(mut self) -> Self {
        self.is_gateway = true;
        self
    }

    pub(super) fn has_tls_files(&self) -> bool {
        self.ca_file.is_some() || self.identity_files.is_some()
    }
}
