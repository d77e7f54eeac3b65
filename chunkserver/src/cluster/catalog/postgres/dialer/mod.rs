//! Finds a server of the catalog that will do, and logs in to it.

use std::error::Error as _;
use std::io;
use std::net::IpAddr;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use tokio::net::lookup_host;
use tokio::time::timeout;
use tokio_postgres::Client;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;

use super::address::Address;
use super::driver::Driver;
use super::libpq::{Environment, Parameters, Route, Server, Tls};
use crate::Result;
use crate::api::invalid;
use crate::cluster::catalog::catalog_unavailable;
use crate::cluster::loopback::WAY_OUT;
use crate::runtime::random::Random;

/// How long a server may take to accept a socket, and to finish the login. `connect_timeout`
/// replaces both.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const LOGIN_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a server is tried before the next one is tried too. One that hangs must not hide the rest.
const HEAD_START: Duration = Duration::from_millis(500);

const NO_PASSWORD: &str = "it asks for a password; give one in the URL, in PGPASSWORD, or in a \
    passfile that other users cannot read";

/// A session, or why there is none.
type Attempt = Result<(Client, Driver), String>;

/// The kind of server that will do.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Target {
    Any,
    ReadWrite,
    ReadOnly,
    Primary,
    Standby,
}

pub struct Dialer {
    servers: Vec<Server>,
    tls: Tls,
    /// The second counts only if no server is of the first kind.
    targets: &'static [Target],
    /// Present if the servers are tried in a random order.
    shuffler: Option<Random>,
    connect_timeout: Option<Duration>,
    is_insecure: bool,
    is_read_only: bool,
}

impl Dialer {
    /// Reads every file that the address needs, and connects to nothing.
    pub fn new(address: &Address, environment: Environment<'_>) -> Result<Self> {
        let parameters = Parameters::read(&address.url, environment)?;
        let servers = Server::all(&parameters)?;
        let is_shuffled = parameters.get("load_balance_hosts") == Some("random");
        let seconds = parameters.number::<i32>("connect_timeout")?;
        let seconds = seconds.filter(|seconds| *seconds > 0);
        let dialer = Self {
            tls: Tls::new(&parameters, address.authorities.as_deref(), &servers)?,
            servers,
            targets: targets(&parameters, address.is_read_only)?,
            shuffler: is_shuffled.then(Random::default),
            connect_timeout: seconds.map(|seconds| Duration::from_secs(seconds as u64)),
            is_insecure: address.is_insecure,
            is_read_only: address.is_read_only,
        };
        dialer.check_protection()?;
        Ok(dialer)
    }

    fn check_protection(&self) -> Result<()> {
        let Some(server) = self.servers.iter().find(|server| self.needs_tls(server)) else {
            return Ok(());
        };
        if self.tls.modes == [SslMode::Disable] {
            return Err(invalid(format!(
                "sslmode=disable would reach the catalog at {server} without TLS, beyond loopback; \
                 use sslmode=verify-full, or {WAY_OUT}"
            )));
        }
        if !self.tls.verifies {
            tracing::warn!(
                "the catalog's certificate is not verified; set catalog_tls_ca, or \
                 sslmode=verify-full"
            );
        }
        Ok(())
    }

    /// The canonical names of the servers, sorted.
    pub fn places(&self) -> Vec<String> {
        let mut places = Vec::from_iter(self.servers.iter().map(Server::place));
        places.sort();
        places.dedup();
        places
    }

    fn needs_tls(&self, server: &Server) -> bool {
        !self.is_insecure && !server.is_local()
    }

    fn modes(&self, server: &Server) -> &'static [SslMode] {
        if server.is_socket() {
            &[SslMode::Disable]
        } else if self.needs_tls(server) {
            &[SslMode::Require]
        } else {
            self.tls.modes
        }
    }

    /// An error says of each server why it would not do.
    pub async fn dial(&self) -> Result<(Client, Driver)> {
        let mut servers = Vec::from_iter(&self.servers);
        if let Some(random) = &self.shuffler {
            servers.sort_by_cached_key(|_| random.draw::<u64>());
        }
        let mut causes = String::new();
        for &target in self.targets {
            let attempts = servers.iter().map(|server| self.try_server(server, target));
            match first_success(Vec::from_iter(attempts)).await {
                Ok(session) => return Ok(session),
                Err(found) => causes = found,
            }
        }
        Err(catalog_unavailable(causes))
    }

    async fn try_server(&self, server: &Server, target: Target) -> Attempt {
        let attempt = async {
            let addresses = addresses(server).await.map_err(|error| error.to_string())?;
            let attempts = (addresses.into_iter()).map(|ip| self.try_address(server, ip, target));
            first_success(Vec::from_iter(attempts)).await
        };
        let patience = self.connect_timeout.unwrap_or(LOGIN_TIMEOUT);
        let outcome = timeout(patience, attempt).await;
        let outcome = outcome.unwrap_or_else(|_| Err(format!("no answer in {patience:?}")));
        outcome.map_err(|cause| format!("{server}: {cause}"))
    }

    async fn try_address(&self, server: &Server, ip: Option<IpAddr>, target: Target) -> Attempt {
        let (client, driver) = self.log_in(server, ip).await?;
        let mismatch = target.mismatch(&client).await;
        if let Some(mismatch) = mismatch.map_err(|error| cause(&error))? {
            return Err(mismatch.into());
        }
        if self.is_read_only {
            let setting = client.batch_execute("set default_transaction_read_only = on");
            setting.await.map_err(|error| cause(&error))?;
        }
        Ok((client, driver))
    }

    async fn log_in(&self, server: &Server, ip: Option<IpAddr>) -> Attempt {
        let mut config = server.config.clone();
        config.connect_timeout(self.connect_timeout.unwrap_or(CONNECT_TIMEOUT));
        if let Some(ip) = ip {
            config.hostaddr(ip);
        }
        let tls = &self.tls.connector;
        let mut causes = Vec::new();
        for &mode in self.modes(server) {
            let error = match config.ssl_mode(mode).connect(tls.clone()).await {
                Ok((client, messages)) => {
                    let driver = Driver::start(&client, messages, tls.clone());
                    return Ok((client, driver));
                }
                Err(error) => error,
            };
            causes.push(cause(&error));
            if !may_depend_on_tls(&error) {
                break;
            }
            let would_go_plain = self.tls.modes.contains(&SslMode::Disable);
            if would_go_plain && self.needs_tls(server) {
                causes.push(format!(
                    "beyond loopback it is not tried without TLS, unless you {WAY_OUT}"
                ));
            }
        }
        Err(join(causes))
    }
}

/// A session that writes needs a server that takes writes, whatever else the URL would accept.
fn targets(parameters: &Parameters, is_read_only: bool) -> Result<&'static [Target]> {
    const KEYWORD: &str = "target_session_attrs";
    Ok(match (parameters.get(KEYWORD), is_read_only) {
        (Some("read-only" | "standby"), false) => {
            let cause = "it rules out every server that takes writes; use read-write";
            return Err(parameters.refuse(KEYWORD, cause));
        }
        (_, false) | (Some("read-write"), true) => &[Target::ReadWrite],
        (Some("read-only"), true) => &[Target::ReadOnly],
        (Some("primary"), true) => &[Target::Primary],
        (Some("standby"), true) => &[Target::Standby],
        (Some("prefer-standby"), true) => &[Target::Standby, Target::Any],
        (_, true) => &[Target::Any],
    })
}

impl Target {
    /// Why the server of a new session will not do.
    async fn mismatch(self, client: &Client) -> Result<Option<&str>, tokio_postgres::Error> {
        let sql = "select pg_is_in_recovery(), current_setting('transaction_read_only')::boolean";
        let row = client.query_typed_one(sql, &[]).await?;
        let is_standby: bool = row.try_get(0)?;
        let is_read_only: bool = row.try_get(1)?;
        Ok(match self {
            Self::ReadWrite | Self::Primary if is_standby => Some("it is a standby"),
            Self::ReadWrite if is_read_only => Some("it takes no writes"),
            Self::ReadOnly if !is_read_only => Some("it is not read-only"),
            Self::Standby if !is_standby => Some("it is not a standby"),
            _ => None,
        })
    }
}

/// One name may stand for several servers. A socket has one entry, which is `None`.
async fn addresses(server: &Server) -> io::Result<Vec<Option<IpAddr>>> {
    Ok(match &server.route {
        Route::Socket(_) => vec![None],
        Route::Address(address) => vec![Some(*address)],
        Route::Name(name) => {
            let found = lookup_host((name.as_str(), server.port)).await?;
            found.map(|address| Some(address.ip())).collect()
        }
    })
}

/// Starts each attempt when an earlier one has failed, or has had its head start.
async fn first_success<T>(
    attempts: Vec<impl Future<Output = Result<T, String>>>,
) -> Result<T, String> {
    let mut waiting = attempts.into_iter();
    let mut running = FuturesUnordered::new();
    let mut causes = Vec::new();
    loop {
        running.extend(waiting.next());
        match timeout(HEAD_START, running.next()).await {
            Ok(Some(Ok(value))) => return Ok(value),
            Ok(Some(Err(cause))) => causes.push(cause),
            Ok(None) => return Err(join(causes)),
            Err(_) => {}
        }
    }
}

fn join(mut causes: Vec<String>) -> String {
    causes.dedup();
    causes.join("; ")
}

/// Whether the handshake or the login failed, which `pg_hba.conf` can make depend on TLS.
fn may_depend_on_tls(error: &tokio_postgres::Error) -> bool {
    let refusals = [
        SqlState::INVALID_AUTHORIZATION_SPECIFICATION,
        SqlState::INVALID_PASSWORD,
    ];
    match error.code() {
        Some(code) => refusals.contains(code),
        // `tokio_postgres` shows the kind of an error only in its text.
        None => error.to_string().contains("TLS"),
    }
}

/// What went wrong, in the server's own words if it has answered.
pub fn cause(error: &tokio_postgres::Error) -> String {
    match (error.as_db_error(), error.source()) {
        (Some(refusal), _) => refusal.message().into(),
        (None, Some(source)) if source.to_string() == "password missing" => NO_PASSWORD.into(),
        (None, Some(source)) => format!("{error}: {source}"),
        (None, None) => error.to_string(),
    }
}

#[cfg(test)]
mod tests;
