//! One connection to PostgreSQL, and how it is made.

use std::collections::HashMap;
use std::error::Error as _;
use std::future::poll_fn;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use deadpool::managed::{self, Metrics, RecycleError, RecycleResult};
use futures::future::try_join_all;
use parking_lot::Mutex;
use tokio::time::timeout;
use tokio_postgres::config::{LoadBalanceHosts, SslMode, TargetSessionAttrs};
use tokio_postgres::error::{Severity, SqlState};
use tokio_postgres::types::ToSql;
use tokio_postgres::{AsyncMessage, Client, Config, Row};
use tokio_postgres_rustls::MakeRustlsConnect;
use tokio_rustls::rustls::ClientConfig;
use tokio_util::task::AbortOnDropHandle;

use crate::api::Basis;
use crate::api::clock::to_micros;
use crate::api::invalid;
use crate::cluster::catalog::{Mark, catalog_unavailable};
use crate::runtime::credentials;
use crate::{Error, Result};

pub type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

/// How long one statement may take, and the wait for a connection.
pub const TIMEOUT: Duration = Duration::from_secs(10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// A paused gateway must lose its locks. Every statement is meant to use indexes, also if it was
/// prepared while the tables were small.
const SETTINGS: &str = "
    set synchronous_commit = on; set default_transaction_isolation = 'read committed';
    set statement_timeout = '10s'; set idle_in_transaction_session_timeout = '5s';
    set tcp_user_timeout = '10s'; set tcp_keepalives_idle = 10;
    set client_min_messages = warning; set jit = off; set enable_seqscan = off;
    set enable_bitmapscan = off; set enable_hashjoin = off; set enable_mergejoin = off";

/// Puts the catalog in doubt if it has not reached the mark with the epoch $1 and the number $2.
const DOUBT: &str = "
    update cluster set doubt = case when epoch < $1
        then format('the nodes have seen epoch %s, and the catalog was at epoch %s', $1, epoch)
        else 'its tables were made anew, or on another server' end
    where doubt is null and (epoch < $1 or home <> catalog_home())
    returning doubt, skip_numbers($2)";

/// How to reach PostgreSQL. The URL may hold a password.
#[derive(Clone)]
pub struct Address {
    pub url: String,
    /// A PEM file.
    pub authorities: Option<PathBuf>,
    pub connections: usize,
}

/// One of several statements that are sent without waiting for each other's answers.
pub struct Statement<'a> {
    sql: &'static str,
    params: Params<'a>,
    is_wanted: bool,
}

impl<'a> Statement<'a> {
    pub const BEGIN: Self = Self::new("begin", &[]);

    pub const fn new(sql: &'static str, params: Params<'a>) -> Self {
        Self {
            sql,
            params,
            is_wanted: true,
        }
    }

    /// One that is not wanted is not sent, and gives no rows.
    pub fn only_if(self, is_wanted: bool) -> Self {
        Self { is_wanted, ..self }
    }
}

pub struct Connector {
    config: Config,
    tls: MakeRustlsConnect,
    /// The greatest that this process knows of, once it has looked.
    mark: Mutex<Option<Mark>>,
}

pub struct Connection {
    client: Client,
    _driver: AbortOnDropHandle<()>,
    statements: HashMap<&'static str, tokio_postgres::Statement>,
    /// PostgreSQL only warns when it has stopped waiting for a commit to be replicated.
    was_warned: Arc<AtomicBool>,
    /// When its server started. That tells one run of one server from all others.
    pub server: Basis,
    /// A statement has failed, or was dropped before its end.
    is_spoiled: bool,
    pub is_in_transaction: bool,
}

fn describe(error: tokio_postgres::Error) -> Error {
    let cause = match (error.as_db_error(), error.source()) {
        (Some(refusal), _) => refusal.message().into(),
        (None, Some(source)) => format!("{error}: {source}"),
        (None, None) => error.to_string(),
    };
    match error.code() {
        Some(&SqlState::UNDEFINED_TABLE) => {
            invalid("the database holds no catalog; run `chunkserver cluster init`")
        }
        _ => catalog_unavailable(cause),
    }
    .caused_by(error)
}

impl Connector {
    pub fn new(address: &Address) -> Result<Self> {
        // Certificates are always verified, and the parser knows only one word for TLS.
        let url = address
            .url
            .replace("=verify-full", "=require")
            .replace("=verify-ca", "=require");
        let mut config: Config = url.parse().map_err(|error: tokio_postgres::Error| {
            // After a mistyped scheme, the parser quotes the URL as the name of an option.
            let cause = error.source().map(ToString::to_string);
            let cause = cause.filter(|cause| !cause.contains([':', '@', '/']));
            let cause = cause.as_deref().unwrap_or("it cannot be parsed");
            invalid(format!(
                "the catalog's URL is malformed: {cause}; write postgresql://USER@HOST/DATABASE"
            ))
        })?;
        let has_tls = address.authorities.is_some() || config.get_ssl_mode() == SslMode::Require;
        config
            .ssl_mode(if has_tls {
                SslMode::Require
            } else {
                SslMode::Disable
            })
            .application_name("chunkserver")
            .connect_timeout(CONNECT_TIMEOUT)
            .target_session_attrs(TargetSessionAttrs::ReadWrite)
            // Otherwise a first host that hangs would hide the others.
            .load_balance_hosts(LoadBalanceHosts::Random);
        let tls = ClientConfig::builder_with_provider(credentials::provider())
            .with_safe_default_protocol_versions()
            .expect("the provider supports TLS 1.2 or 1.3")
            .with_root_certificates(credentials::trusted(address.authorities.as_deref())?);
        Ok(Self {
            config,
            mark: Mutex::new(None),
            tls: MakeRustlsConnect::new(tls.with_no_client_auth()),
        })
    }

    /// Returns the greatest mark so far, with which each new connection is compared.
    pub fn raise_mark(&self, mark: Mark) -> Mark {
        let mut known = self.mark.lock();
        let greater = mark.max(known.unwrap_or_default());
        *known.insert(greater)
    }

    async fn connect(&self) -> Result<Connection, tokio_postgres::Error> {
        let (client, mut socket) = self.config.connect(self.tls.clone()).await?;
        let was_warned = Arc::new(AtomicBool::new(false));
        let flag = was_warned.clone();
        // A warning is seen here before the reply that follows it is passed on.
        let driver = AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(Ok(message)) = poll_fn(|context| socket.poll_message(context)).await {
                if let AsyncMessage::Notice(notice) = message
                    && notice.parsed_severity() == Some(Severity::Warning)
                {
                    tracing::warn!(warning = notice.message(), "the catalog warns");
                    flag.store(true, Ordering::SeqCst);
                }
            }
        }));
        client.batch_execute(SETTINGS).await?;
        let started = client
            .query_one("select pg_postmaster_start_time()", &[])
            .await?
            .get(0);
        // One that greets every connection says nothing about a commit.
        was_warned.store(false, Ordering::SeqCst);
        Ok(Connection {
            client,
            _driver: driver,
            statements: HashMap::new(),
            was_warned,
            server: Basis(to_micros(started)),
            is_spoiled: false,
            is_in_transaction: false,
        })
    }
}

impl managed::Manager for Connector {
    type Type = Connection;
    type Error = Error;

    async fn create(&self) -> Result<Connection> {
        let connected = timeout(HANDSHAKE_TIMEOUT, self.connect()).await;
        let mut connection = connected
            .map_err(|_| catalog_unavailable("no host that takes writes answers"))?
            .map_err(describe)?;
        // A restored catalog must move its versions on before it takes a write.
        let mark = *self.mark.lock();
        if let Some(mark) = mark {
            connection.compare(mark).await?;
        }
        Ok(connection)
    }

    async fn recycle(&self, connection: &mut Connection, _: &Metrics) -> RecycleResult<Error> {
        match connection.is_reusable() {
            true => Ok(()),
            false => Err(RecycleError::message("it is closed")),
        }
    }
}

impl Connection {
    pub fn is_reusable(&self) -> bool {
        !self.is_spoiled && !self.is_in_transaction && !self.client.is_closed()
    }

    pub async fn query(&mut self, sql: &'static str, params: Params<'_>) -> Result<Vec<Row>> {
        Ok(self
            .pipeline(&[Statement::new(sql, params)])
            .await?
            .remove(0))
    }

    /// Runs statements in their order, in one round trip once they have been prepared.
    pub async fn pipeline(&mut self, statements: &[Statement<'_>]) -> Result<Vec<Vec<Row>>> {
        self.is_spoiled = true;
        self.is_in_transaction |= statements[0].sql == Statement::BEGIN.sql;
        let Self {
            client,
            statements: prepared,
            ..
        } = self;
        let work = async {
            for Statement { sql, is_wanted, .. } in statements {
                if *is_wanted && !prepared.contains_key(sql) {
                    prepared.insert(sql, client.prepare(sql).await?);
                }
            }
            // Each request is sent when its future is first polled, which is in this order.
            let queries = statements.iter().map(|statement| async {
                match statement.is_wanted {
                    true => {
                        client
                            .query(&prepared[statement.sql], statement.params)
                            .await
                    }
                    false => Ok(Vec::new()),
                }
            });
            try_join_all(Vec::from_iter(queries)).await
        };
        let outcome = timeout(TIMEOUT, work).await.ok();
        self.conclude(outcome)
    }

    /// Puts the catalog in doubt if it has not reached `mark`, or has moved.
    pub async fn compare(&mut self, mark: Mark) -> Result<()> {
        if let Some(row) = self
            .query(DOUBT, &[&mark.epoch, &mark.number])
            .await?
            .first()
        {
            let cause: &str = row.get(0);
            tracing::error!(
                cause,
                "the catalog seems to be restored from a backup, so nothing is deleted until \
                 `chunkserver cluster accept-catalog`"
            );
        }
        Ok(())
    }

    /// Runs statements without parameters, for as long as they take.
    pub async fn run_script(&mut self, sql: &str) -> Result<()> {
        self.is_spoiled = true;
        let outcome = self.client.batch_execute(sql).await;
        self.conclude(Some(outcome))
    }

    fn conclude<T>(&mut self, outcome: Option<Result<T, tokio_postgres::Error>>) -> Result<T> {
        let value = outcome
            .ok_or_else(|| catalog_unavailable(format!("no answer in {TIMEOUT:?}")))?
            .map_err(describe)?;
        if self.was_warned.load(Ordering::SeqCst) {
            return Err(catalog_unavailable(
                "it has warned that a commit may not be replicated",
            ));
        }
        self.is_spoiled = false;
        Ok(value)
    }
}
