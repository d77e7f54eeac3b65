//! The database as a server: its standby, its locks, and a gateway's connection to it.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio::time::{Instant, timeout, timeout_at};

use super::tables::{Step, Tables};
use crate::Result;
use crate::api::Basis;
use crate::cluster::catalog::{Gate, Terms, catalog_unavailable, has_restarted};
use crate::meta::{Access, Scope};
use crate::runtime::clock::HostClock;

/// The same as the connections to PostgreSQL set.
const STATEMENT_TIMEOUT: Duration = Duration::from_secs(10);
const IDLE_TIMEOUT: Duration = Duration::from_secs(5);

/// What lies between a gateway and the catalog.
#[async_trait]
pub trait Wire: Send + Sync {
    /// Carries one request or one reply. After an error, it has not arrived.
    async fn cross(&self) -> Result<()>;
}

/// A database for simulated clusters. Clones are the same database.
#[derive(Clone)]
pub struct MemoryCatalog(Arc<Server>);

/// The tables at one instant.
#[derive(Clone)]
pub struct Backup(Tables);

struct Server {
    address: String,
    state: Mutex<State>,
    /// Raised when a lock is released, or the replication or the server changes.
    changed: Notify,
    clock: HostClock,
}

#[derive(Default)]
struct State {
    tables: Tables,
    /// What the standby has, while it is behind.
    standby: Option<Tables>,
    server: Basis,
    /// By transaction.
    locks: BTreeMap<u64, Lock>,
    last_transaction: u64,
}

struct Lock {
    keys: BTreeMap<String, Access>,
    /// It reads a range, and so shares every key.
    has_range: bool,
    expires: Instant,
}

impl Lock {
    fn blocks(&self, other: &Self) -> bool {
        let mut changed = self
            .keys
            .iter()
            .filter(|(_, access)| **access == Access::Change);
        changed.any(|(key, _)| other.has_range || other.keys.contains_key(key))
    }
}

impl MemoryCatalog {
    /// An empty database. Servers with different numbers have different addresses.
    pub fn at(number: u32) -> Self {
        let state = State {
            server: Basis(u64::from(number) << 32),
            ..State::default()
        };
        Self(Arc::new(Server {
            address: format!("catalog-{number}:5432"),
            state: Mutex::new(state),
            changed: Notify::new(),
            clock: HostClock::new(true),
        }))
    }

    pub(crate) fn connect(&self, wire: Arc<dyn Wire>, terms: Terms, gate: Arc<Gate>) -> Connection {
        Connection {
            server: self.0.clone(),
            wire,
            terms,
            gate,
        }
    }

    fn change(&self, change: impl FnOnce(&mut State)) {
        change(&mut self.0.state.lock());
        self.0.changed.notify_waiters();
    }

    /// From now on commits are visible, but do not reach the standby and do not return.
    pub fn stall_replication(&self) {
        self.change(|state| {
            state.standby.get_or_insert_with(|| state.tables.clone());
        });
    }

    /// Lets the standby catch up.
    pub fn resume_replication(&self) {
        self.change(|state| state.standby = None);
    }

    /// Copies the tables.
    pub fn back_up(&self) -> Backup {
        Backup(self.0.state.lock().tables.clone())
    }

    /// Starts the server on the tables of a backup. Those of a dump are made anew.
    pub fn restore(&self, Backup(mut tables): Backup, is_dump: bool) {
        tables.log.has_other_tables |= is_dump;
        self.change(|state| state.standby = Some(tables));
        self.fail_over();
    }

    /// Starts the server on an empty database.
    pub fn drop_database(&self) {
        self.restore(Backup(Tables::default()), false);
    }

    /// The last record that was sealed, and the last that is on the nodes.
    pub fn log_numbers(&self) -> (u64, u64) {
        let state = &self.0.state.lock().tables.log.state;
        (state.head.position.number, state.published)
    }

    /// Whether the catalog has seen every change reach the nodes.
    pub fn is_logged(&self) -> bool {
        let (sealed, published) = self.log_numbers();
        sealed == published && self.0.state.lock().tables.log.outbox.is_empty()
    }

    /// Removes a chunk's row and nothing else, as a slip in `psql` would.
    pub fn remove_row(&self, key: &str) {
        self.change(|state| drop(state.tables.chunks.remove(key)));
    }

    /// Ends all transactions, and keeps all commits.
    pub fn restart(&self) {
        self.change(|state| {
            state.server.0 += 1;
            state.locks.clear();
        });
    }

    /// Promotes the standby, which undoes the commits that it lacks.
    pub fn fail_over(&self) {
        self.change(|state| {
            if let Some(standby) = state.standby.take() {
                state.tables = standby;
            }
        });
        self.restart();
    }

    /// Counts the uses of blobs and the totals again, and says which differs from its row.
    pub fn audit(&self) -> Result<(), String> {
        self.0.state.lock().tables.audit()
    }

    /// Names the chunks, blobs, intents, repairs and shards to delete that there are.
    pub fn rows(&self) -> Vec<String> {
        let tables = &self.0.state.lock().tables;
        let chunks = tables.chunks.keys().map(|key| format!("chunk {key:?}"));
        let blobs = tables.blobs.keys().map(|id| format!("blob {id}"));
        let intents = tables.intents.keys().map(|id| format!("intent {id}"));
        let repairs = tables.repairs.keys().map(|id| format!("repair {id}"));
        let garbage = tables.garbage.keys().map(|key| format!("garbage {key:?}"));
        (chunks
            .chain(blobs)
            .chain(intents)
            .chain(repairs)
            .chain(garbage))
        .collect()
    }
}

pub struct Connection {
    server: Arc<Server>,
    pub(super) wire: Arc<dyn Wire>,
    terms: Terms,
    gate: Arc<Gate>,
}

/// The locks of one transaction, until it is dropped.
pub struct Locked<'a> {
    pub connection: &'a Connection,
    id: u64,
}

impl Connection {
    /// Takes one step, and says on which server, and whether it was a commit.
    pub(super) fn step<T>(&self, work: impl FnOnce(&mut Step<'_>) -> T) -> (T, Basis, bool) {
        let state = &mut *self.server.state.lock();
        let mut step = Step {
            tables: &mut state.tables,
            terms: self.terms,
            now: Instant::now(),
            server: state.server,
            address: &self.server.address,
            has_changed: false,
        };
        let outcome = work(&mut step);
        assert!(
            !(step.has_changed && self.gate.is_read_only),
            "a read-only gateway has written"
        );
        (outcome, step.server, step.has_changed)
    }

    pub(super) fn time_of_day(&self) -> std::time::SystemTime {
        self.server.clock.now()
    }

    /// One round trip. It waits for the standby if it changes anything, or if `is_confirmed`.
    pub(super) async fn call<T>(
        &self,
        is_confirmed: bool,
        work: impl FnOnce(&mut Step<'_>) -> Result<T>,
    ) -> Result<T> {
        self.wire.cross().await?;
        self.pass_gate().await?;
        self.answer(is_confirmed, work).await
    }

    pub(super) async fn call_ungated<T>(
        &self,
        work: impl FnOnce(&mut Step<'_>) -> Result<T>,
    ) -> Result<T> {
        self.wire.cross().await?;
        self.answer(false, work).await
    }

    /// Returns the server, which has been admitted.
    async fn pass_gate(&self) -> Result<Basis> {
        let deadline = Instant::now() + STATEMENT_TIMEOUT;
        loop {
            let (identity, server, _) = self.step(|step| step.identity());
            identity?;
            if self.gate.admits(server)? {
                return Ok(server);
            }
            self.gate.next_verdict(deadline).await?;
        }
    }

    async fn answer<T>(
        &self,
        is_confirmed: bool,
        work: impl FnOnce(&mut Step<'_>) -> Result<T>,
    ) -> Result<T> {
        let (outcome, server, has_changed) = self.step(work);
        if has_changed || is_confirmed {
            self.replicated(server).await?;
        }
        self.wire.cross().await?;
        outcome
    }

    pub(super) async fn run<T>(&self, work: impl FnOnce(&mut Step<'_>) -> T) -> Result<T> {
        self.call(false, |step| Ok(work(step))).await
    }

    pub(super) async fn read<T>(&self, work: impl FnOnce(&mut Step<'_>) -> T) -> Result<T> {
        self.call(true, |step| Ok(work(step))).await
    }

    /// Waits until the standby has all that `server` has now.
    pub(super) async fn replicated(&self, server: Basis) -> Result<()> {
        let wait = async {
            loop {
                let changed = self.server.changed.notified();
                match &*self.server.state.lock() {
                    state if state.server != server => {
                        return Err(has_restarted());
                    }
                    State { standby: None, .. } => return Ok(()),
                    _ => {}
                }
                changed.await;
            }
        };
        let outcome = timeout(STATEMENT_TIMEOUT, wait).await;
        outcome.unwrap_or_else(|_| Err(catalog_unavailable("it confirms no commit")))
    }

    pub(super) async fn lock(&self, scope: &Scope<'_>) -> Result<Locked<'_>> {
        let server = self.pass_gate().await?;
        let deadline = Instant::now() + STATEMENT_TIMEOUT;
        while Instant::now() < deadline {
            let changed = self.server.changed.notified();
            if self.server.state.lock().server != server {
                return Err(has_restarted());
            }
            match self.try_lock(scope) {
                Ok(id) => {
                    return Ok(Locked {
                        connection: self,
                        id,
                    });
                }
                Err(expires) => drop(timeout_at(expires.min(deadline), changed).await),
            }
        }
        Err(catalog_unavailable("a lock is not released"))
    }

    /// Returns the transaction, or else when a lock in its way expires.
    fn try_lock(&self, scope: &Scope<'_>) -> Result<u64, Instant> {
        let now = Instant::now();
        let wanted = Lock {
            keys: (scope.keys.iter())
                .map(|(&key, &access)| (key.into(), access))
                .collect(),
            has_range: !scope.empty_ranges.is_empty(),
            expires: now + IDLE_TIMEOUT,
        };
        let state = &mut *self.server.state.lock();
        state.locks.retain(|_, lock| lock.expires > now);
        if let Some(held) =
            (state.locks.values()).find(|held| held.blocks(&wanted) || wanted.blocks(held))
        {
            return Err(held.expires);
        }
        state.last_transaction += 1;
        state.locks.insert(state.last_transaction, wanted);
        Ok(state.last_transaction)
    }
}

impl Locked<'_> {
    /// Notes that a request of the transaction has arrived. Fails if the server has ended it.
    pub fn touch(&self) -> Result<()> {
        let now = Instant::now();
        let mut state = self.connection.server.state.lock();
        let lock = state
            .locks
            .get_mut(&self.id)
            .filter(|lock| lock.expires > now);
        let lock = lock.ok_or_else(|| catalog_unavailable("it has ended the transaction"))?;
        lock.expires = now + IDLE_TIMEOUT;
        Ok(())
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let server = &self.connection.server;
        server.state.lock().locks.remove(&self.id);
        server.changed.notify_waiters();
    }
}
