//! What the operator has said about the way to the catalog.

use std::path::PathBuf;

/// How to reach PostgreSQL.
#[derive(Clone)]
pub struct Address {
    /// A URL or `key=value` pairs, as `psql` takes them. It may hold a password.
    pub url: String,
    /// A PEM file. It stands for `sslmode=verify-full` and `sslrootcert`, whatever the URL says.
    pub authorities: Option<PathBuf>,
    pub connections: usize,
    /// Whether a server beyond loopback may be reached without TLS.
    pub is_insecure: bool,
    /// Whether sessions refuse writes. A standby will then do, unless the URL rules it out.
    pub is_read_only: bool,
}

impl Address {
    pub fn new(url: &str) -> Self {
        Self {
            url: url.trim().into(),
            authorities: None,
            connections: 16,
            is_insecure: false,
            is_read_only: false,
        }
    }
}
