//! A server's view of the store key: what it encrypts with, and what it can decrypt.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::sleep;

use super::key_file::KeyFile;
use super::store_keys::{StoreKeys, listed};
use crate::private::PrivateChunks;
use crate::s3::cipher::{Secret, WrappingKey};
use crate::s3::error::{Refusal, Result};

/// A reloaded file, and another gateway's change, take effect within this time.
const INTERVAL: Duration = Duration::from_secs(5);
/// Without the store key every object is lost. So its record is copied after each so many bytes,
/// which puts the copies on different drives.
const BYTES_PER_COPY: u64 = 8 << 30;
/// A sealed secret starts with the fingerprint of its store key.
const FINGERPRINT_DIGITS: usize = 16;

/// Gives the file of master keys as it is now.
pub(crate) type KeySource = Arc<dyn Fn() -> Arc<KeyFile> + Send + Sync>;

/// What becomes of new objects and secrets.
#[derive(Clone, Default)]
enum Mode {
    /// The records must be read first, or a store key must be made.
    #[default]
    Unknown,
    Plain,
    Encrypted(Secret),
    /// They are refused, for this reason.
    LockedOut(String),
}

#[derive(Default)]
struct State {
    mode: Mode,
    /// Every store key that this process has opened. So a bad reload stops no read.
    opened: BTreeMap<String, Secret>,
    /// The master keys of the store and of the file, as the log last gave them.
    logged: (String, String),
}

pub(crate) struct Vault {
    backend: Arc<dyn PrivateChunks>,
    file: KeySource,
    state: Mutex<State>,
    /// Held by the one request that makes a store key.
    creating: tokio::sync::Mutex<()>,
    bytes_since_copy: AtomicU64,
}

fn takes_no_puts(reason: &str) -> Refusal {
    refusal!(
        ServiceUnavailable,
        "this server takes no puts or new keys: {reason}; set encryption_key_file to a file with that key"
    )
}

fn of_secret(purpose: &str) -> String {
    format!("secret {purpose}")
}

impl Vault {
    pub fn new(backend: Arc<dyn PrivateChunks>, file: KeySource) -> Self {
        Self {
            backend,
            file,
            state: Mutex::default(),
            creating: Default::default(),
            bytes_since_copy: AtomicU64::new(0),
        }
    }

    pub fn is_encrypting(&self) -> bool {
        matches!(self.state.lock().mode, Mode::Encrypted(_))
    }

    pub fn is_locked_out(&self) -> bool {
        matches!(self.state.lock().mode, Mode::LockedOut(_))
    }

    /// Encrypts a secret that is to be stored. `None` if neither the server nor the store has a key.
    pub(in crate::s3) async fn seal(&self, purpose: &str, plain: &[u8]) -> Result<Option<Vec<u8>>> {
        let Some(key) = self.current().await? else {
            return Ok(None);
        };
        let sealed = key.seal(&of_secret(purpose), plain);
        Ok(Some([key.fingerprint().as_bytes(), &sealed].concat()))
    }

    /// Decrypts what was [sealed](Self::seal) for the same purpose.
    pub(in crate::s3) async fn open(&self, purpose: &str, sealed: &[u8]) -> Result<Vec<u8>> {
        let damaged = || refusal!(InternalError, "the stored secret of {purpose} is damaged");
        let parts = sealed.split_at_checked(FINGERPRINT_DIGITS);
        let (name, sealed) = parts.ok_or_else(damaged)?;
        let key = self.named(&String::from_utf8_lossy(name)).await?;
        key.open(&of_secret(purpose), sealed).ok_or_else(damaged)
    }

    /// The store key for a new object, if there is one. Fails if this server may take no puts.
    pub(in crate::s3) async fn key_to_write(&self) -> Result<Option<WrappingKey>> {
        Ok(self.current().await?.map(WrappingKey::of_store))
    }

    pub(in crate::s3) async fn key_to_read(&self, fingerprint: &str) -> Result<WrappingKey> {
        self.named(fingerprint).await.map(WrappingKey::of_store)
    }

    /// Notes that bytes have been encrypted under the store key.
    pub(in crate::s3) fn count(&self, bytes: u64) {
        self.bytes_since_copy.fetch_add(bytes, Ordering::Relaxed);
    }

    async fn current(&self) -> Result<Option<Secret>> {
        retrying!(async {
            let mut mode = self.state.lock().mode.clone();
            if matches!(mode, Mode::Unknown) {
                mode = self.find_mode().await?;
            }
            match mode {
                Mode::Unknown => Err(Refusal::race()),
                Mode::Plain => Ok(None),
                Mode::Encrypted(key) => Ok(Some(key)),
                Mode::LockedOut(reason) => Err(takes_no_puts(&reason)),
            }
        })
    }

    async fn named(&self, fingerprint: &str) -> Result<Secret> {
        let known = || self.state.lock().opened.get(fingerprint).cloned();
        if let Some(key) = known() {
            return Ok(key);
        }
        // Another gateway may just have made it.
        let file = (self.file)();
        let (records, _) = self.survey(&file).await?;
        known().ok_or_else(|| match (records.lockout(), records.has(fingerprint)) {
            (Some(reason), true) => refusal!(ServiceUnavailable, "{reason}"),
            (None, true) => refusal!(
                InternalError,
                "this was encrypted under a master key that encryption_key_file calls lost"
            ),
            (_, false) => refusal!(
                InternalError,
                "this was encrypted with the store key {fingerprint}, whose record is lost"
            ),
        })
    }

    /// Reads the records, and goes by them from now on.
    async fn survey<'a>(&self, file: &'a KeyFile) -> Result<(StoreKeys<'a>, Mode)> {
        let records = StoreKeys::read(&*self.backend, file).await;
        // After an outage the catalog may be an earlier one, which lacks the store key.
        let records = records.inspect_err(|_| self.state.lock().mode = Mode::Unknown)?;
        let opened = records.opened();
        let mode = match (records.lockout(), opened.values().next()) {
            (Some(reason), _) => Mode::LockedOut(reason),
            (None, Some(key)) => Mode::Encrypted(key.clone()),
            (None, None) if file.masters.is_empty() => Mode::Plain,
            (None, None) => Mode::Unknown,
        };
        let mut state = self.state.lock();
        state.opened.extend(opened);
        state.mode = mode.clone();
        Ok((records, mode))
    }

    /// Also makes the store key, if this server has a master key and the store needs one.
    async fn find_mode(&self) -> Result<Mode> {
        let file = (self.file)();
        let (_, mode) = self.survey(&file).await?;
        if !matches!(mode, Mode::Unknown) {
            return Ok(mode);
        }
        let _alone = self.creating.lock().await;
        if let (records, Mode::Unknown) = self.survey(&file).await? {
            let remembered = self.unrecorded(&records).into_values().next();
            let key = remembered.unwrap_or_else(Secret::random);
            records.create(&*self.backend, &key).await?;
        }
        Ok(self.survey(&file).await?.1)
    }

    /// The store keys that this process has opened, and whose records have since been lost.
    fn unrecorded(&self, records: &StoreKeys) -> BTreeMap<String, Secret> {
        let mut keys = self.state.lock().opened.clone();
        keys.retain(|name, _| !records.has(name));
        keys
    }

    /// Keeps the records and the file in step. Never returns.
    pub async fn keep_up(&self) {
        let worker = self.backend.workers().named("s3_encryption");
        let mut is_first = true;
        loop {
            // The worker reports a failure, and the next round tries again.
            let round = worker.round(async { retrying!(self.tend(is_first).await) });
            is_first &= round.await.is_err();
            sleep(INTERVAL).await;
        }
    }

    /// One round of upkeep. A server that is locked out changes nothing.
    pub(in crate::s3) async fn tend(&self, renews_lost: bool) -> Result<()> {
        let backend = &*self.backend;
        let file = (self.file)();
        let records = match self.survey(&file).await? {
            (_, Mode::LockedOut(reason)) => return Err(takes_no_puts(&reason)),
            (_, Mode::Plain) => return Ok(()),
            _ if backend.is_read_only() => return Ok(()),
            (records, Mode::Encrypted(_)) => records,
            (_, Mode::Unknown) => {
                self.find_mode().await?;
                return Err(Refusal::race());
            }
        };
        // This process may be the last to have a store key whose record or master key is lost.
        let keys = self.state.lock().opened.clone();
        let adds_copy = self.bytes_since_copy.load(Ordering::Relaxed) >= BYTES_PER_COPY;
        let has_retired = records.retire(backend).await?;
        let has_wrapped = records.wrap(backend, &keys, adds_copy).await?;
        if adds_copy {
            self.bytes_since_copy.store(0, Ordering::Relaxed);
        }
        // After a change the round starts again, so that the log tells what the records say.
        if has_retired || has_wrapped {
            return Err(Refusal::race());
        }
        if renews_lost {
            records.renew_lost(backend).await?;
        }
        self.log_changes(&records, &file);
        Ok(())
    }

    fn log_changes(&self, records: &StoreKeys, file: &KeyFile) {
        let in_store = listed(records.masters());
        let in_file = listed(file.masters.keys().map(String::as_str));
        let both = (in_store.clone(), in_file.clone());
        if std::mem::replace(&mut self.state.lock().logged, both.clone()) == both {
            return;
        }
        if in_store == in_file {
            tracing::info!(in_store, in_file, "these master keys open the store key");
        } else {
            tracing::warn!(
                in_store,
                in_file,
                "the master keys that open the store key are not those of encryption_key_file; \
                 a key that is taken out of the file opens it until it is retired"
            );
        }
    }
}
