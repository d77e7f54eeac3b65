//! The connections to PostgreSQL, and which of its answers may be trusted.
//!
//! A commit counts only once it has returned without an error or a warning. One that was cut off
//! may be visible and not yet replicated, so that a failover would undo it. A read therefore
//! counts only after a later commit on the same server, which replicates all before it.

use std::sync::{Arc, OnceLock};

use deadpool::managed::{Object, Pool, PoolError};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tokio_postgres::Row;

use super::address::Address;
use super::backlog::Backlog;
use super::connection::{Connector, Params, Statement, TIMEOUT, server};
use super::rows::basis;
use crate::api::Basis;
use crate::cluster::catalog::{Gate, Terms, catalog_unavailable, has_restarted};
use crate::{Error, Result};

/// The least that a transaction can write.
const EMPTY_COMMIT: &str = concat!(
    "select pg_logical_emit_message(true, 'chunkserver', '')::text, ",
    server!(),
    " as server"
);

pub struct Postgres {
    pub(super) terms: Terms,
    /// The servers that its URL lists.
    pub(super) addresses: Vec<String>,
    gate: Arc<Gate>,
    connections: Pool<Connector>,
    /// When the last commit that confirms reads began, and its server. Reads share such commits.
    confirmed: Mutex<Option<(Instant, Basis)>>,
    pub(super) backlog: parking_lot::Mutex<Backlog>,
    /// The first that this process has read.
    pub(super) cluster_id: OnceLock<i64>,
    /// Why this process must not use the catalog any more.
    pub(super) bar: OnceLock<Error>,
}

/// A connection, which is closed unless it is given back in good order. That ends its transaction.
pub struct Session<'a> {
    pub catalog: &'a Postgres,
    connection: Option<Object<Connector>>,
}

impl Postgres {
    /// It connects with its first operation.
    pub fn new(address: &Address, terms: Terms, gate: Arc<Gate>) -> Result<Self> {
        let connector = Connector::new(address)?;
        let addresses = connector.places();
        let connections = Pool::builder(connector).max_size(address.connections);
        Ok(Self {
            terms,
            addresses,
            gate,
            connections: connections.build().expect("no time-out is set"),
            confirmed: Mutex::new(None),
            backlog: parking_lot::Mutex::default(),
            cluster_id: OnceLock::new(),
            bar: OnceLock::new(),
        })
    }

    pub(super) fn lease_seconds(&self) -> f64 {
        self.terms.lease.as_secs_f64()
    }

    pub(super) fn grace_seconds(&self) -> f64 {
        self.terms.garbage_grace.as_secs_f64()
    }

    pub(super) fn rest_seconds(&self) -> f64 {
        self.terms.rest().as_secs_f64()
    }

    /// Closes the idle connections to other servers. It closes all if this server is refused, since
    /// the URL may list a better one.
    pub(super) fn keep_connections_to(&self, server: Basis) {
        let is_refused = self.gate.admits(server).is_err();
        self.connections
            .retain(|connection, _| connection.server == server && !is_refused);
    }

    /// A session on a server that has been admitted.
    pub(super) async fn session(&self) -> Result<Session<'_>> {
        let deadline = Instant::now() + TIMEOUT;
        loop {
            let mut session = self.ungated_session().await?;
            if self.gate.admits(session.basis())? {
                return Ok(session);
            }
            drop(session);
            self.gate.next_verdict(deadline).await?;
        }
    }

    pub(super) async fn ungated_session(&self) -> Result<Session<'_>> {
        self.bar.get().cloned().map_or(Ok(()), Err)?;
        match timeout(TIMEOUT, self.connections.get()).await {
            Ok(Ok(connection)) => Ok(Session {
                catalog: self,
                connection: Some(connection),
            }),
            Ok(Err(PoolError::Backend(error))) => Err(error),
            _ => Err(catalog_unavailable(format!(
                "no connection was free for {TIMEOUT:?}"
            ))),
        }
    }

    pub(super) async fn transaction(&self) -> Result<Session<'_>> {
        let mut session = self.session().await?;
        session.pipeline([Statement::BEGIN]).await?;
        Ok(session)
    }

    /// Runs one statement as a transaction. What it changes is durable. What it only reads is a hint.
    pub(super) async fn run(&self, sql: &'static str, params: Params<'_>) -> Result<Vec<Row>> {
        self.session().await?.query(sql, params).await
    }

    /// Like [`run`](Self::run), on any server.
    pub(super) async fn run_ungated(
        &self,
        sql: &'static str,
        params: Params<'_>,
    ) -> Result<Vec<Row>> {
        self.ungated_session().await?.query(sql, params).await
    }

    /// Like [`run`](Self::run), without the rows.
    pub(super) async fn change(&self, sql: &'static str, params: Params<'_>) -> Result<()> {
        self.run(sql, params).await.map(drop)
    }

    /// Runs one statement, and returns rows that no failover can undo.
    pub(super) async fn read(&self, sql: &'static str, params: Params<'_>) -> Result<Vec<Row>> {
        let mut session = self.session().await?;
        let rows = session.query(sql, params).await?;
        session.confirm().await.map(|()| rows)
    }

    async fn confirm_on(&self, server: Basis) -> Result<()> {
        if self.gate.is_read_only {
            return Ok(());
        }
        let asked = Instant::now();
        let confirmed = timeout(TIMEOUT, self.confirmed.lock()).await;
        let mut confirmed = confirmed.map_err(|_| catalog_unavailable("it confirms no commit"))?;
        if confirmed.is_none_or(|(began, _)| began <= asked) {
            let mut session = self.session().await?;
            let began = Instant::now();
            let rows = session.query(EMPTY_COMMIT, &[]).await?;
            *confirmed = Some((began, basis(&rows[0])));
        }
        match *confirmed {
            Some((_, other)) if other == server => Ok(()),
            _ => Err(has_restarted()),
        }
    }
}

impl Session<'_> {
    pub fn connection(&mut self) -> &mut Object<Connector> {
        self.connection
            .as_mut()
            .expect("it is taken only when dropped")
    }

    pub fn basis(&mut self) -> Basis {
        self.connection().server
    }

    /// With more time for its statements, if the log lags.
    pub async fn for_outbox(mut self) -> Result<Self> {
        let extra = self.catalog.backlog.lock().extra_time();
        if let Some(extra) = extra {
            self.connection().allow(extra).await?;
        }
        Ok(self)
    }

    pub async fn query(&mut self, sql: &'static str, params: Params<'_>) -> Result<Vec<Row>> {
        self.connection().query(sql, params).await
    }

    pub async fn pipeline<const N: usize>(
        &mut self,
        statements: [Statement<'_>; N],
    ) -> Result<[Vec<Row>; N]> {
        let answers = self.connection().pipeline(&statements).await?;
        Ok(answers.try_into().expect("each statement has an answer"))
    }

    /// After an error, the transaction may or may not have happened.
    pub async fn commit(mut self) -> Result<()> {
        self.end("commit").await
    }

    pub async fn roll_back(&mut self) -> Result<()> {
        self.end("rollback").await
    }

    async fn end(&mut self, sql: &'static str) -> Result<()> {
        self.query(sql, &[]).await?;
        self.connection().is_in_transaction = false;
        Ok(())
    }

    /// Waits until no failover can undo what this session has read.
    pub async fn confirm(mut self) -> Result<()> {
        let catalog = self.catalog;
        let server = self.basis();
        drop(self);
        catalog.confirm_on(server).await
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        let spoiled = self
            .connection
            .take_if(|connection| !connection.is_reusable());
        drop(spoiled.map(Object::take));
    }
}
