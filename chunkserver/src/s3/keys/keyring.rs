//! How a request finds its key.
//!
//! A server keeps the table of keys in memory, and only requests make it check that the table is
//! current. So an idle server without a master key reads nothing. A server that cannot check
//! refuses every key, because any of them may have been revoked.

use std::sync::Arc;
use std::time::Duration;

use futures::FutureExt;
use futures::future::{BoxFuture, Shared};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};
use tokio_util::task::AbortOnDropHandle;

use super::file::FileKeys;
use super::key::{Key, has_expired};
use super::records::change;
use super::table::Table;
use crate::api::clock::date;
use crate::private::PrivateChunks;
use crate::s3::encryption::Vault;
use crate::s3::error::{Refusal, Result};
use crate::s3::model::record::time_of;
use crate::s3::model::removal::duplicate;
use crate::s3::model::time::Now;

/// No request is let in by a table that was checked longer than this before it came. A revocation
/// therefore holds at every server after this long.
pub(super) const TABLE_AGE_MAX: Duration = Duration::from_secs(1);
/// An unknown access key makes the server check again, but no more often than this. A new key
/// therefore works at every server after this long.
pub(super) const CHECK_INTERVAL_MIN: Duration = Duration::from_millis(100);

/// How often a server with a master key looks for secrets that are not encrypted.
const SEALING_INTERVAL: Duration = Duration::from_secs(5);
const SEALED_AT_ONCE: usize = 64;

pub(in crate::s3) struct Keyring {
    backend: Arc<dyn PrivateChunks>,
    file: FileKeys,
    vault: Arc<Vault>,
    state: Arc<Mutex<State>>,
}

/// Resolves when a check has ended, with `false` if it has left no outcome.
type Check = Shared<BoxFuture<'static, bool>>;

#[derive(Default)]
struct State {
    /// The table, and when the last check that succeeded began.
    table: Option<(Arc<Table>, Instant)>,
    /// Why the last check failed, and when it ended.
    failure: Option<(Refusal, Instant)>,
    /// The check under way, which all requests share.
    check: Option<Check>,
}

impl Keyring {
    pub fn new(backend: Arc<dyn PrivateChunks>, file: FileKeys, vault: Arc<Vault>) -> Self {
        Self {
            backend,
            file,
            vault,
            state: Arc::default(),
        }
    }

    /// The key, if it may sign a request now.
    pub async fn get(&self, access_key: &str) -> Result<Arc<Key>> {
        let in_file = (self.file)().get(access_key);
        let mut table = self.table(TABLE_AGE_MAX).await;
        if in_file.is_none() && table.as_ref().is_ok_and(|table| !table.knows(access_key)) {
            table = self.table(CHECK_INTERVAL_MIN).await;
        }
        let table = table.map_err(|refusal| match self.name_of(access_key) {
            Some(_) => refusal,
            // The cause may name the hosts of the catalog, which a stranger should not learn.
            None => refusal!(ServiceUnavailable, "the server cannot read its keys now"),
        })?;
        self.check_not_ended(&table, access_key, in_file.as_deref())?;
        match (table.keys.get(access_key), in_file) {
            (Some(stored), _) => stored.key(&self.vault).await,
            (None, Some(key)) => {
                // Policies that were meant for the stored key would apply to this one.
                require!(
                    !table.names.contains(&key.name),
                    InvalidAccessKeyId,
                    "another key has or had this key's name; give it a new one in the keys file"
                );
                Ok(key)
            }
            (None, None) => Err(refusal!(InvalidAccessKeyId, "the access key is unknown")),
        }
    }

    /// Fails if the key is revoked, or has expired.
    fn check_not_ended(
        &self,
        table: &Table,
        access_key: &str,
        in_file: Option<&Key>,
    ) -> Result<()> {
        table.check_not_revoked(access_key)?;
        let expires = match table.keys.get(access_key) {
            Some(stored) => stored.record.expires,
            None => in_file.and_then(|key| key.expires),
        };
        if let Some(time) = expires {
            require!(
                !has_expired(expires, Now::of(&*self.backend)),
                InvalidAccessKeyId,
                "the access key expired at {}",
                date(time_of(time))
            );
        }
        Ok(())
    }

    /// The name of a key that the server knows of, whether it works or not. This reads nothing.
    pub fn name_of(&self, access_key: &str) -> Option<String> {
        let table = self.state.lock().last_table();
        let stored = table.as_ref().and_then(|table| table.keys.get(access_key));
        match stored {
            Some(stored) => Some(stored.record.terms.name.clone()),
            None => Some((self.file)().get(access_key)?.name.clone()),
        }
    }

    /// Resolves once the key of a request that is under way is revoked or expires. `access_key`
    /// gives that key as soon as it is known.
    ///
    /// A failed check ends no request, so that long transfers outlast a failover of the catalog.
    pub async fn ended(&self, access_key: impl Fn() -> Option<String>) -> Refusal {
        loop {
            sleep(TABLE_AGE_MAX).await;
            if let Some(access_key) = access_key()
                && let Ok(table) = self.table(TABLE_AGE_MAX).await
            {
                let in_file = (self.file)().get(&access_key);
                if let Err(refusal) = self.check_not_ended(&table, &access_key, in_file.as_deref())
                {
                    return refusal;
                }
            }
        }
    }

    /// Encrypts the secrets that were stored without a master key, or that a recovery has brought
    /// back. Never returns.
    pub async fn keep_sealed(&self) {
        let worker = self.backend.workers().named("s3_secrets");
        loop {
            sleep(SEALING_INTERVAL).await;
            if self.vault.is_encrypting() && !self.backend.is_read_only() {
                // The worker reports a failure, and the next round tries again.
                let _ = worker.round(self.seal_secrets()).await;
            }
        }
    }

    async fn seal_secrets(&self) -> Result<()> {
        let table = self.table(CHECK_INTERVAL_MIN).await?;
        let stored = table.keys.values();
        let plain = stored.filter(|stored| stored.is_known && stored.record.secret_key.is_some());
        let plain = Vec::from_iter(plain);
        let mut head = table.head;
        for some in plain.chunks(SEALED_AT_ONCE) {
            let mut batch = change(head);
            for stored in some {
                batch = stored.record.clone().sealed(&self.vault).await?.save(batch);
            }
            match self.backend.batch(batch).await.map_err(Refusal::from) {
                // Another gateway is doing the same, or an admin has changed a key.
                Err(refusal) if refusal.is_race() => break,
                written => head = Some(written?[0].version),
            }
        }
        Ok(())
    }

    /// A table with every change that was made more than `age_max` before this call.
    async fn table(&self, age_max: Duration) -> Result<Arc<Table>> {
        let asked = Instant::now();
        loop {
            let check = {
                let mut state = self.state.lock();
                if let Some((table, began)) = &state.table
                    && asked < *began + age_max
                {
                    return Ok(table.clone());
                }
                if let Some((refusal, ended)) = &state.failure
                    && asked < *ended + CHECK_INTERVAL_MIN
                {
                    return Err(duplicate(refusal));
                }
                let earlier = state.last_table();
                let start = || self.start_check(earlier);
                state.check.get_or_insert_with(start).clone()
            };
            if !check.await {
                self.state.lock().check = None;
                return Err(refusal!(ServiceUnavailable, "reading the keys was cut off"));
            }
        }
    }

    /// The check is a task of its own, so that clients who leave cannot make it start again and again.
    fn start_check(&self, earlier: Option<Arc<Table>>) -> Check {
        let backend = self.backend.clone();
        let state = Arc::downgrade(&self.state);
        let task = tokio::spawn(async move {
            let began = Instant::now();
            let outcome = Table::read(&*backend, earlier).await;
            let Some(state) = state.upgrade() else { return };
            let mut state = state.lock();
            state.check = None;
            match outcome {
                Ok(table) => state.table = Some((table, began)),
                Err(refusal) => state.failure = Some((refusal, Instant::now())),
            }
        });
        let ended = AbortOnDropHandle::new(task).map(|outcome| outcome.is_ok());
        ended.boxed().shared()
    }
}

impl State {
    fn last_table(&self) -> Option<Arc<Table>> {
        self.table.as_ref().map(|(table, _)| table.clone())
    }
}
