//! Creating, listing and revoking keys.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use rand::distr::{Alphanumeric, SampleString};
use tokio::time::sleep;

use super::file::{FileKeys, Keys};
use super::key::{Key, has_expired};
use super::keyring::{CHECK_INTERVAL_MIN, TABLE_AGE_MAX};
use super::records::{KeyRecord, Revocation, change};
use super::table::Table;
use super::terms::{KeyInfo, KeyState, KeyTerms, NewKey, check_key_lifetime, check_word};
use crate::api::invalid;
use crate::private::PrivateChunks;
use crate::s3::encryption::{KeySource, Vault};
use crate::s3::error::Result;
use crate::s3::model::record::{Micros, time_of};
use crate::s3::model::time::Now;

/// Every server holds all stored keys in memory, and reads them again after each change.
const STORED_KEYS_MAX: usize = 100_000;

pub(crate) struct KeyAdmin {
    pub backend: Arc<dyn PrivateChunks>,
    pub file: FileKeys,
    pub master_keys: KeySource,
    /// Whether this server serves S3.
    pub is_served: bool,
}

/// The stored keys, the keys of the file, and the time.
struct View {
    table: Arc<Table>,
    file: Arc<Keys>,
    now: Now,
}

#[allow(
    clippy::disallowed_methods,
    reason = "a seed must not give a secret away"
)]
fn random_text(length: usize) -> String {
    Alphanumeric.sample_string(&mut rand::rng(), length)
}

impl KeyAdmin {
    /// Returns once every server knows the key. Without a `lifetime` it never expires.
    pub async fn create(
        &self,
        terms: KeyTerms,
        lifetime: Option<Duration>,
    ) -> crate::Result<NewKey> {
        lifetime.map(check_key_lifetime).transpose()?;
        let now = Now::of(&*self.backend);
        let expires = lifetime.map(|lifetime| now.later + lifetime.as_micros() as Micros);
        let access_key = random_text(20).to_uppercase();
        let secret_key = random_text(40);
        let key = Key::new(&access_key, &secret_key, terms, expires).map_err(invalid)?;
        let record = KeyRecord {
            secret_key: Some(secret_key.clone()),
            ..without_secret(&key)
        };
        let record = record.sealed(&self.vault()).await?;
        let info = retrying!(self.try_create(&record).await)?;
        sleep(CHECK_INTERVAL_MIN).await;
        Ok(NewKey {
            info,
            secret_key,
            is_served: self.is_served,
        })
    }

    async fn try_create(&self, record: &KeyRecord) -> Result<KeyInfo> {
        let View { table, file, .. } = self.view().await?;
        let name = &record.terms.name;
        require!(
            !table.names.contains(name) && file.iter().all(|key| key.name != *name),
            InvalidArgument,
            "a key has or had the name {name:?}, and policies may still name it; choose another"
        );
        require!(
            table.names.len() < STORED_KEYS_MAX,
            InvalidArgument,
            "{STORED_KEYS_MAX} keys have been stored, which is the limit; use the keys file"
        );
        self.backend.batch(record.save(change(table.head))).await?;
        Ok(KeyInfo {
            access_key: record.access_key.clone(),
            terms: Some(record.terms.clone()),
            state: KeyState::Active,
            expires: record.expires.map(time_of),
            revoked: None,
            is_in_file: false,
        })
    }

    /// The stored keys, the revoked ones and those of this server's file, by name.
    pub async fn list(&self) -> crate::Result<Vec<KeyInfo>> {
        let view = self.view().await?;
        let stored = view.table.keys.keys().chain(view.table.revocations.keys());
        let in_file = view.file.iter().map(|key| &key.access_key);
        let access_keys = BTreeSet::from_iter(stored.chain(in_file));
        let mut keys = Vec::from_iter(access_keys.into_iter().map(|key| view.describe(key)));
        keys.sort_by_cached_key(|key| key.terms.as_ref().map(|terms| terms.name.clone()));
        Ok(keys)
    }

    /// Returns once every server refuses the key. An access key that this server does not know is
    /// more likely mistyped than in another server's file, so it needs `may_be_unknown`.
    pub async fn revoke(&self, access_key: &str, may_be_unknown: bool) -> crate::Result<KeyInfo> {
        check_word("an access key", access_key).map_err(invalid)?;
        let info = retrying!(self.try_revoke(access_key, may_be_unknown).await)?;
        sleep(TABLE_AGE_MAX).await;
        Ok(info)
    }

    async fn try_revoke(&self, access_key: &str, may_be_unknown: bool) -> Result<KeyInfo> {
        let view = self.view().await?;
        let table = &view.table;
        let in_file = view.file.get(access_key);
        if in_file.is_none() && !table.knows(access_key) {
            self.check_unknown(&view, access_key, may_be_unknown)
                .await?;
        }
        let mut batch = change(table.head);
        let mut info = view.describe(access_key);
        if !table.revocations.contains_key(access_key) {
            let time = view.now.host;
            batch = Revocation { time }.save(access_key, batch);
            info.revoked = Some(time_of(time));
        }
        let record = match table.keys.get(access_key) {
            Some(stored) => stored.is_known.then(|| KeyRecord {
                secret_key: None,
                sealed_secret: None,
                ..stored.record.clone()
            }),
            // This record keeps later keys from having the name of the file's key.
            None => in_file
                .filter(|key| !table.names.contains(&key.name))
                .map(|key| without_secret(&key)),
        };
        if let Some(record) = record {
            batch = record.save(batch);
        }
        self.backend.batch(batch).await?;
        info.state = KeyState::Revoked;
        Ok(info)
    }

    /// Fails if revoking `text`, which is no known access key, would most likely leave the key
    /// that is meant working.
    async fn check_unknown(&self, view: &View, text: &str, may_be_unknown: bool) -> Result<()> {
        if let Some(access_key) = view.find_meant(text, &self.vault()).await {
            return Err(refusal!(
                NoSuchKey,
                "this is a key's name or its secret, or has the wrong case, so nothing was revoked; \
                 give its access key, {access_key}"
            ));
        }
        require!(
            self.is_served,
            NoSuchKey,
            "this server does not serve S3 and does not know the access key, so nothing was \
             revoked; in a cluster, give a gateway as --server"
        );
        require!(
            may_be_unknown,
            NoSuchKey,
            "no key has this access key, so nothing was revoked; `chunkserver key ls` shows the \
             access key of each name. If the key is only in another server's keys file, add --unknown"
        );
        Ok(())
    }

    fn vault(&self) -> Vault {
        Vault::new(self.backend.clone(), self.master_keys.clone())
    }

    async fn view(&self) -> Result<View> {
        Ok(View {
            table: Table::read(&*self.backend, None).await?,
            file: (self.file)(),
            now: Now::of(&*self.backend),
        })
    }
}

impl View {
    /// The access key of the key whose name or secret is `text`, or that differs from it only in case.
    async fn find_meant(&self, text: &str, vault: &Vault) -> Option<String> {
        for key in self.file.iter() {
            if key.name == text
                || key.secret_key.expose() == text
                || key.access_key.eq_ignore_ascii_case(text)
            {
                return Some(key.access_key.clone());
            }
        }
        for stored in self.table.keys.values() {
            let record = &stored.record;
            // A server without the master key must still revoke.
            let secret = record.secret(vault).await.unwrap_or_default();
            if record.terms.name == text
                || secret == text
                || record.access_key.eq_ignore_ascii_case(text)
            {
                return Some(record.access_key.clone());
            }
        }
        None
    }

    fn describe(&self, access_key: &str) -> KeyInfo {
        let in_file = self.file.get(access_key);
        let stored = self.table.keys.get(access_key);
        let record = stored.map(|stored| stored.record.clone());
        let record = record.or_else(|| in_file.as_deref().map(without_secret));
        let expires = record.as_ref().and_then(|record| record.expires);
        let has_taken_name = |key: &Key| self.table.names.contains(&key.name);
        let state = if self.table.is_revoked(access_key) {
            KeyState::Revoked
        } else if stored.is_none() && in_file.as_deref().is_some_and(has_taken_name) {
            KeyState::NameTaken
        } else if has_expired(expires, self.now) {
            KeyState::Expired
        } else {
            KeyState::Active
        };
        let revoked = self.table.revocations.get(access_key).copied().flatten();
        KeyInfo {
            access_key: access_key.into(),
            terms: record.map(|record| record.terms),
            state,
            expires: expires.map(time_of),
            revoked: revoked.map(time_of),
            is_in_file: in_file.is_some(),
        }
    }
}

fn without_secret(key: &Key) -> KeyRecord {
    KeyRecord {
        access_key: key.access_key.clone(),
        terms: key.terms.clone(),
        expires: key.expires,
        secret_key: None,
        sealed_secret: None,
    }
}
