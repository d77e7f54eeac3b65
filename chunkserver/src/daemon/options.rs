//! Where a server listens, whom it lets in, and its bounds.

use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use crate::Result;
use crate::grpc::messages::invalid;
use crate::grpc::server::Role;

/// Where a server listens unless told otherwise.
pub const DEFAULT_ADDRESS: &str = "127.0.0.1:7420";

/// Options of [`Server::bind`](super::Server::bind). By default it listens on loopback, and lets
/// in only root and the user that it runs as.
#[derive(Clone, Debug)]
pub struct ServerOptions {
    pub(super) listen: String,
    pub(super) metrics_listen: Option<String>,
    #[cfg(feature = "s3")]
    pub(super) s3: Option<super::S3Options>,
    pub(super) tls: Option<(PathBuf, PathBuf)>,
    pub(super) client_ca: Option<PathBuf>,
    pub(super) client_role: Option<Role>,
    pub(super) token_files: Vec<(Role, PathBuf)>,
    pub(super) audit_log: Option<PathBuf>,
    pub(super) insecure: bool,
    pub(super) connections_max: usize,
    pub(super) streams_max: usize,
    pub(super) idle_timeout: Duration,
    pub(super) shutdown_timeout: Duration,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            listen: DEFAULT_ADDRESS.into(),
            metrics_listen: None,
            #[cfg(feature = "s3")]
            s3: None,
            tls: None,
            client_ca: None,
            client_role: None,
            token_files: Vec::new(),
            audit_log: None,
            insecure: false,
            connections_max: 2048,
            streams_max: 2048,
            idle_timeout: Duration::from_secs(300),
            shutdown_timeout: Duration::from_secs(5),
        }
    }
}

impl ServerOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self::default()
    }

    /// Serves gRPC on `HOST:PORT`. Port 0 picks a free one. Default: [`DEFAULT_ADDRESS`].
    pub fn listen(mut self, address: impl Into<String>) -> Self {
        self.listen = address.into();
        self
    }

    /// Serves `/metrics` and the status page on `HOST:PORT`, under the same TLS and tokens as
    /// gRPC. Default: off.
    pub fn metrics_listen(mut self, address: impl Into<String>) -> Self {
        self.metrics_listen = Some(address.into());
        self
    }

    /// Also serves S3, with the same TLS, limits and memory as gRPC. Default: off.
    #[cfg(feature = "s3")]
    pub fn s3(mut self, options: super::S3Options) -> Self {
        self.s3 = Some(options);
        self
    }

    /// Serves TLS with this certificate chain and key, both PEM files.
    pub fn tls(mut self, certificate: impl Into<PathBuf>, key: impl Into<PathBuf>) -> Self {
        self.tls = Some((certificate.into(), key.into()));
        self
    }

    /// Requires of each client a certificate signed by an authority in this PEM file.
    pub fn client_ca(mut self, path: impl Into<PathBuf>) -> Self {
        self.client_ca = Some(path.into());
        self
    }

    /// The role that a client certificate grants when there are no token files. Default: admin, but
    /// none if S3 is served, whose clients have certificates of the same authority.
    pub fn client_role(mut self, role: Role) -> Self {
        self.client_role = Some(role);
        self
    }

    /// Grants `role` to each token in a file: one a line, with `#` starting a comment line. With
    /// any such file, every call needs a token. A file that other users may read is refused, as are
    /// such files of TLS and S3 keys.
    pub fn token_file(mut self, role: Role, path: impl Into<PathBuf>) -> Self {
        self.token_files.push((role, path.into()));
        self
    }

    /// Appends a line of JSON to this file for each S3 request, each call that needs the admin
    /// role, and each call that is refused for want of a role. Default: off.
    pub fn audit_log(mut self, path: impl Into<PathBuf>) -> Self {
        self.audit_log = Some(path.into());
        self
    }

    /// Allows addresses beyond loopback without TLS and authentication. If gRPC listens on such
    /// an address without authentication, everyone who reaches it is an admin.
    pub fn insecure(mut self, insecure: bool) -> Self {
        self.insecure = insecure;
        self
    }

    /// The most gRPC connections, and the most S3 ones; a further one takes the place of an idle
    /// one, or is closed at once if there is none. Default: 2,048.
    pub fn connections_max(mut self, connections: usize) -> Self {
        self.connections_max = connections;
        self
    }

    /// The most calls in progress, over all connections; further ones are `UNAVAILABLE`.
    /// Default: 2,048.
    pub fn streams_max(mut self, streams: usize) -> Self {
        self.streams_max = streams;
        self
    }

    /// How long a connection may have no call, and a call may wait for its client.
    /// Default: 5 minutes.
    pub fn idle_timeout(mut self, timeout: Duration) -> Self {
        self.idle_timeout = timeout;
        self
    }

    /// How long calls in progress may take to end at shutdown. Default: 5 s.
    pub fn shutdown_timeout(mut self, timeout: Duration) -> Self {
        self.shutdown_timeout = timeout;
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        const COUNT_MAX: usize = 1 << 20;
        for (name, count) in [
            ("connections", self.connections_max),
            ("streams", self.streams_max),
        ] {
            if !(1..=COUNT_MAX).contains(&count) {
                return Err(invalid(format!(
                    "the limit on {name} is {count}; it must be 1 to {COUNT_MAX}"
                )));
            }
        }
        #[cfg(feature = "s3")]
        self.s3.iter().try_for_each(super::S3Options::check)?;
        if self.idle_timeout.is_zero() {
            return Err(invalid("the idle timeout must be above zero"));
        }
        if self.client_ca.is_some() && self.tls.is_none() {
            return Err(invalid(
                "mutual TLS needs the server's own certificate and key too",
            ));
        }
        Ok(())
    }

    pub(super) fn serves_s3(&self) -> bool {
        #[cfg(feature = "s3")]
        return self.s3.is_some();
        #[cfg(not(feature = "s3"))]
        false
    }

    /// Whether gRPC and the status page ask who their callers are.
    pub(super) fn authenticates(&self) -> bool {
        self.client_ca.is_some() || !self.token_files.is_empty()
    }

    pub(super) fn may_listen_on(&self, address: IpAddr, authenticates: bool) -> bool {
        let protected = self.tls.is_some() && authenticates;
        address.to_canonical().is_loopback() || protected || self.insecure
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_loopback_may_lack_tls_or_authentication() {
        let tls = ServerOptions::new().tls("certificate", "key");
        for (options, allowed) in [
            (ServerOptions::new(), false),
            (ServerOptions::new().token_file(Role::Read, "tokens"), false),
            (tls.clone(), false),
            (tls.clone().token_file(Role::Read, "tokens"), true),
            (tls.client_ca("authority"), true),
            (ServerOptions::new().insecure(true), true),
        ] {
            for address in ["0.0.0.0", "::"] {
                assert_eq!(
                    options.may_listen_on(address.parse().unwrap(), options.authenticates()),
                    allowed
                );
            }
            for address in ["127.0.0.1", "::1", "::ffff:127.0.0.1"] {
                assert!(options.may_listen_on(address.parse().unwrap(), options.authenticates()));
            }
        }
    }
}
