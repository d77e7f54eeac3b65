//! The catalog in PostgreSQL: its connections, and which of its answers may be trusted.
//!
//! A commit counts only once it has returned without an error or a warning. One that was cut off
//! may be visible and not yet replicated, so that a failover would undo it. A read therefore
//! counts only after a later commit on the same server, which replicates all before it.

pub mod blobs;
pub mod chunks;
mod connection;
mod doubt;
pub mod schema;

use std::sync::OnceLock;
use std::time::SystemTime;

use connection::{Connector, Params, TIMEOUT, unavailable};
use deadpool::managed::{Object, Pool, PoolError};
pub use doubt::Mark;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout};
use tokio_postgres::Row;

use super::options::ClusterOptions;
use crate::{Error, Result};

pub struct Catalog {
    pool: Pool<Connector>,
    /// When the last commit that confirms reads began, and its server. Reads share such commits.
    confirmed: Mutex<Option<(Instant, SystemTime)>>,
    /// Why this process must not use the catalog any more.
    pub bar: OnceLock<Error>,
}

/// A connection, which is closed unless it is given back in good order. That ends its transaction.
pub struct Session<'a> {
    catalog: &'a Catalog,
    connection: Option<Object<Connector>>,
}

impl Catalog {
    pub fn new(options: &ClusterOptions) -> Result<Self> {
        let pool = Pool::builder(Connector::new(options)?)
            .max_size(options.catalog_connections)
            .build();
        Ok(Self {
            pool: pool.expect("no time-out is set"),
            confirmed: Mutex::new(None),
            bar: OnceLock::new(),
        })
    }

    async fn session(&self) -> Result<Session<'_>> {
        self.bar.get().cloned().map_or(Ok(()), Err)?;
        match timeout(TIMEOUT, self.pool.get()).await {
            Ok(Ok(connection)) => Ok(Session {
                catalog: self,
                connection: Some(connection),
            }),
            Ok(Err(PoolError::Backend(error))) => Err(error),
            _ => Err(unavailable(format!(
                "no connection was free for {TIMEOUT:?}"
            ))),
        }
    }

    /// Runs one statement as a transaction. What it changes is durable. What it only reads is a hint.
    pub async fn run(&self, sql: &'static str, params: Params<'_>) -> Result<Vec<Row>> {
        self.session().await?.query(sql, params).await
    }

    /// Runs one statement, and returns rows that no failover can undo.
    pub async fn read(&self, sql: &'static str, params: Params<'_>) -> Result<Vec<Row>> {
        let mut session = self.session().await?;
        let rows = session.query(sql, params).await?;
        session.confirm().await.map(|()| rows)
    }

    /// Puts the catalog in doubt if it is behind `mark`, or one that was given earlier. Returns
    /// the greater of those.
    pub async fn compare(&self, mark: Mark) -> Result<Mark> {
        let mark = {
            let mut known = self.pool.manager().mark.lock();
            let greater = mark.max(known.unwrap_or_default());
            *known.insert(greater)
        };
        self.session()
            .await?
            .connection()
            .compare(mark)
            .await
            .map(|()| mark)
    }

    pub async fn begin(&self) -> Result<Session<'_>> {
        let mut session = self.session().await?;
        session.connection().is_in_transaction = true;
        session.query("begin", &[]).await.map(|_| session)
    }

    async fn confirm(&self, server: SystemTime) -> Result<()> {
        let asked = Instant::now();
        let mut confirmed = timeout(TIMEOUT, self.confirmed.lock())
            .await
            .map_err(|_| unavailable("it confirms no commit"))?;
        if confirmed.is_none_or(|(began, _)| began <= asked) {
            let (mut session, began) = (self.session().await?, Instant::now());
            // The least that a transaction can write.
            session
                .query(
                    "select pg_logical_emit_message(true, 'chunkserver', '')::text",
                    &[],
                )
                .await?;
            *confirmed = Some((began, session.connection().server));
        }
        match *confirmed {
            Some((_, other)) if other == server => Ok(()),
            _ => Err(unavailable("it has restarted, or failed over")),
        }
    }
}

impl Session<'_> {
    fn connection(&mut self) -> &mut Object<Connector> {
        self.connection
            .as_mut()
            .expect("it is taken only when dropped")
    }

    pub async fn query(&mut self, sql: &'static str, params: Params<'_>) -> Result<Vec<Row>> {
        self.connection().query(sql, params).await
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
        let (catalog, server) = (self.catalog, self.connection().server);
        drop(self);
        catalog.confirm(server).await
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        drop(
            self.connection
                .take_if(|connection| !connection.is_reusable())
                .map(Object::take),
        );
    }
}
