//! When TLS is used, and with which certificates.

use std::path::Path;
use std::sync::Arc;

use tokio_postgres::config::SslMode;
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{ClientConfig, DEFAULT_VERSIONS};

use super::parameters::Parameters;
use super::servers::Server;
use super::verifier::{Trust, Verifier};
use crate::Result;
use crate::runtime::credentials;

pub struct Tls {
    /// The ways to connect over TCP. The second is tried if a server turns the first down.
    pub modes: &'static [SslMode],
    /// Whether a server's certificate is checked.
    pub verifies: bool,
    pub connector: MakeRustlsConnect,
}

impl Tls {
    /// `authorities` stands for `sslmode=verify-full` and `sslrootcert`.
    pub fn new(
        parameters: &Parameters,
        authorities: Option<&Path>,
        servers: &[Server],
    ) -> Result<Self> {
        let mode = match authorities {
            _ if servers.iter().all(Server::is_socket) => "disable",
            Some(_) => "verify-full",
            None => sslmode(parameters)?,
        };
        let trust = match authorities {
            _ if mode == "disable" => None,
            Some(path) => Some(Trust::file(path, true)?),
            None => trust(parameters, mode)?,
        };
        let shows_certificate =
            mode != "disable" && parameters.get("sslcertmode") != Some("disable");
        Ok(Self {
            modes: match mode {
                "disable" => &[SslMode::Disable],
                "allow" => &[SslMode::Disable, SslMode::Require],
                "prefer" => &[SslMode::Prefer, SslMode::Disable],
                _ => &[SslMode::Require],
            },
            verifies: trust.is_some(),
            connector: MakeRustlsConnect::new(config(parameters, trust, shows_certificate)?),
        })
    }
}

fn sslmode(parameters: &Parameters) -> Result<&str> {
    match (parameters.get("sslmode"), parameters.get("sslrootcert")) {
        (None | Some("verify-full"), Some("system")) => Ok("verify-full"),
        (Some(_), Some("system")) => {
            let cause = "with sslrootcert=system it must be verify-full";
            Err(parameters.refuse("sslmode", cause))
        }
        (mode, _) => Ok(mode.unwrap_or("prefer")),
    }
}

/// As in libpq, a file of authorities is used in every mode.
fn trust(parameters: &Parameters, mode: &str) -> Result<Option<Trust>> {
    let file = parameters.file("sslrootcert", ".postgresql/root.crt");
    let trust = match file.filter(|path| path != Path::new("system")) {
        Some(path) => Trust::file(&path, mode == "verify-full")
            .map_err(|error| parameters.refuse("sslrootcert", error))?,
        None if mode.starts_with("verify-") => Trust::system()?,
        None => return Ok(None),
    };
    if let Some(path) = parameters.file("sslcrl", ".postgresql/root.crl") {
        let path = path.display();
        let cause = format!("revocation lists are not supported; move {path} away");
        return Err(parameters.refuse("sslcrl", cause));
    }
    Ok(Some(trust))
}

fn config(
    parameters: &Parameters,
    trust: Option<Trust>,
    shows_certificate: bool,
) -> Result<ClientConfig> {
    let versions = match parameters.get("ssl_min_protocol_version") {
        Some("TLSv1.3") => &[&TLS13],
        _ => DEFAULT_VERSIONS,
    };
    let builder = ClientConfig::builder_with_provider(credentials::provider())
        .with_protocol_versions(versions)
        .map_err(|error| parameters.refuse("ssl_min_protocol_version", error))?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(Verifier::new(trust)));
    let certificate = parameters.file("sslcert", ".postgresql/postgresql.crt");
    let mut config = match certificate.filter(|_| shows_certificate) {
        Some(certificate) => {
            let key = parameters.file("sslkey", ".postgresql/postgresql.key");
            let key = key.ok_or_else(|| {
                let cause = format!("it must name the key of {}", certificate.display());
                parameters.refuse("sslkey", cause)
            })?;
            let (chain, key) = credentials::read_identity(&certificate, &key)
                .map_err(|error| parameters.refuse("sslcert", error))?;
            builder
                .with_client_auth_cert(chain, key)
                .map_err(|error| parameters.refuse("sslcert", error))?
        }
        None => builder.with_no_client_auth(),
    };
    config.enable_sni = parameters.get("sslsni") != Some("0");
    Ok(config)
}
