//! The connections to PostgreSQL, and which of its answers may be trusted.
//!
//! A commit counts only once it has returned without an error or a warning. One that was cut off
//! may be visible and not yet replicated, so that a failover would undo it. A read therefore
//! counts only after a later commit on the same server, which replicates all before it.

use std::sync::OnceLock;

use deadpool::managed::{Object, Pool, PoolError};
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tokio_postgres::Row;

use super::connection::{Address, Connector, Params, Statement, TIMEOUT};
use crate::api::Basis;
use crate::cluster::catalog::{Terms, catalog_unavailable};
use crate::{Error, Result};

/// The least that a transaction can write.
const EMPTY_COMMIT: &str = "select pg_logical_emit_message(true, 'chunkserver', '')::text";

pub struct Postgres {
    pub(super) terms: Terms,
    connections: Pool<Connector>,
    /// When the last commit that confirms reads began, and its server. Reads share such commits.
    confirmed: Mutex<Option<(Instant, Basis)>>,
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
    pub fn new(address: &Address, terms: Terms) -> Result<Self> {
        let connections = Pool::builder(Connector::new(address)?).max_size(address.connections);
        Ok(Self {
            terms,
            connections: connections.build().expect("no time-out is set"),
            confirmed: Mutex::new(None),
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

    pub(super) fn connector(&self) -> &Connector {
        self.connections.manager()
    }

    pub(super) async fn session(&self) -> Result<Session<'_>> {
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

    async fn confirm(&self, server: Basis) -> Result<()> {
        let asked = Instant::now();
        let confirmed = timeout(TIMEOUT, self.confirmed.lock()).await;
        let mut confirmed = confirmed.map_err(|_| catalog_unavailable("it confirms no commit"))?;
        if confirmed.is_none_or(|(began, _)| began <= asked) {
            let mut session = self.session().await?;
            let began = Instant::now();
            session.query(EMPTY_COMMIT, &[]).await?;
            *confirmed = Some((began, session.basis()));
        }
        match *confirmed {
            Some((_, other)) if other == server => Ok(()),
            _ => Err(catalog_unavailable("it has restarted, or failed over")),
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
        catalog.confirm(server).await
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
