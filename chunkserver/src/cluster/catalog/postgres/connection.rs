//! One connection to PostgreSQL, and how it is made.

use std::collections::HashMap;
use std::time::Duration;

use deadpool::managed::{self, Metrics, RecycleError, RecycleResult};
use futures::future::try_join_all;
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row};

use super::address::Address;
use super::dialer::{Dialer, cause};
use super::driver::Driver;
use super::libpq::process_environment;
use crate::api::Basis;
use crate::cluster::catalog::{catalog_unavailable, no_catalog};
use crate::{Error, Result};

pub type Params<'a> = &'a [&'a (dyn ToSql + Sync)];

/// How long one statement may take, and the wait for a connection.
pub const TIMEOUT: Duration = Duration::from_secs(10);
/// For a statement of an operator's command that goes through a whole table.
pub const PATIENCE_MAX: Duration = Duration::from_secs(7 * 86_400);
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// A paused gateway must lose its locks. Every statement is meant to use indexes, also if it was
/// prepared while the tables were small.
const SETTINGS: &str = "
    set synchronous_commit = on; set default_transaction_isolation = 'read committed';
    set statement_timeout = '10s'; set idle_in_transaction_session_timeout = '5s';
    set tcp_user_timeout = '10s'; set tcp_keepalives_idle = 10;
    set client_min_messages = warning; set jit = off; set enable_seqscan = off;
    set enable_bitmapscan = off; set enable_hashjoin = off; set enable_mergejoin = off";

/// A backend that waits for a standby does not notice that its client has gone. So each new
/// connection ends the waits that have outlasted [`TIMEOUT`], or they would fill `max_connections`.
const END_ABANDONED_WAITS: &str = "
    select pg_cancel_backend(pid) from pg_stat_activity
    where wait_event = 'SyncRep' and now() - query_start > '10s'
        and (usename, datname, application_name) = (user, current_database(), current_setting('application_name'))";

/// Tells one run of one server, with one set of tables, from all others.
macro_rules! server {
    () => {
        "hashtextextended(concat_ws('/', extract(epoch from pg_postmaster_start_time()), current_database(),
            to_regclass('numbers')::oid), 0)"
    };
}
pub(super) use server;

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
    dialer: Dialer,
}

pub struct Connection {
    client: Client,
    driver: Driver,
    statements: HashMap<&'static str, tokio_postgres::Statement>,
    /// As it was when the connection was made.
    pub server: Basis,
    /// A statement has failed, or was dropped before its end.
    is_spoiled: bool,
    /// How long a statement may take.
    patience: Duration,
    pub is_in_transaction: bool,
}

fn describe(error: tokio_postgres::Error) -> Error {
    match error.code() {
        Some(&SqlState::UNDEFINED_TABLE) => no_catalog(),
        _ => catalog_unavailable(cause(&error)),
    }
    .caused_by(error)
}

impl Connector {
    pub fn new(address: &Address) -> Result<Self> {
        Ok(Self {
            dialer: Dialer::new(address, &process_environment)?,
        })
    }

    /// A canonical name for each server that the URL and the environment list, sorted.
    pub fn places(&self) -> Vec<String> {
        self.dialer.places()
    }

    async fn set_up(
        &self,
        client: Client,
        driver: Driver,
    ) -> Result<Connection, tokio_postgres::Error> {
        let script = format!("{SETTINGS}; {END_ABANDONED_WAITS}");
        client.batch_execute(&script).await?;
        let server: i64 = client
            .query_one(concat!("select ", server!()), &[])
            .await?
            .get(0);
        // One that greets every connection says nothing about a commit.
        driver.take_warning();
        Ok(Connection {
            client,
            driver,
            statements: HashMap::new(),
            server: Basis(server as u64),
            is_spoiled: false,
            patience: TIMEOUT,
            is_in_transaction: false,
        })
    }
}

impl managed::Manager for Connector {
    type Type = Connection;
    type Error = Error;

    async fn create(&self) -> Result<Connection> {
        let (client, driver) = self.dialer.dial().await?;
        let connected = timeout(HANDSHAKE_TIMEOUT, self.set_up(client, driver)).await;
        connected
            .map_err(|_| catalog_unavailable("it stopped answering after the login"))?
            .map_err(describe)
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
        let is_as_new = !self.is_spoiled && !self.is_in_transaction && self.patience == TIMEOUT;
        is_as_new && !self.client.is_closed()
    }

    /// Lets each statement take `extra` longer. The connection is then not used again.
    pub async fn allow(&mut self, extra: Duration) -> Result<()> {
        let patience = TIMEOUT + extra.min(PATIENCE_MAX);
        let sql = "select set_config('statement_timeout', $1, false)";
        self.query(sql, &[&patience.as_millis().to_string()])
            .await?;
        self.patience = patience;
        Ok(())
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
        let outcome = timeout(self.patience, work).await.ok();
        if outcome.is_none() {
            self.driver.cancel().await;
        }
        self.conclude(outcome)
    }

    /// Runs statements without parameters, for as long as they take.
    pub async fn run_script(&mut self, sql: &str) -> Result<()> {
        self.is_spoiled = true;
        let outcome = self.client.batch_execute(sql).await;
        self.conclude(Some(outcome))
    }

    fn conclude<T>(&mut self, outcome: Option<Result<T, tokio_postgres::Error>>) -> Result<T> {
        let value = outcome
            .ok_or_else(|| catalog_unavailable(format!("no answer in {:.0?}", self.patience)))?
            .map_err(describe)?;
        if self.driver.take_warning() {
            return Err(catalog_unavailable(
                "it has warned that a commit may not be replicated",
            ));
        }
        self.is_spoiled = false;
        Ok(value)
    }
}
