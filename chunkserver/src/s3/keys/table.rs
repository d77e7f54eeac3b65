//! All stored keys and revocations, in memory.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use super::key::Key;
use super::records::{KeyRecord, Revocation, head_key};
use crate::private::Purpose;
use crate::s3::encryption::Vault;
use crate::s3::error::Result;
use crate::s3::model::Backend;
use crate::s3::model::cursor::Cursor;
use crate::s3::model::names::Kind;
use crate::s3::model::record::{Micros, Record};
use crate::{ChunkInfo, Version};
use s3s::S3ErrorCode;

#[derive(Default)]
pub(super) struct Table {
    /// The version that the head had before the other records were read.
    pub head: Option<Version>,
    /// By access key.
    pub keys: BTreeMap<String, StoredKey>,
    /// The names of all stored keys, also of those whose records cannot be read.
    pub names: BTreeSet<String>,
    /// The access keys that have a record of revocation, and its time if that can be read.
    pub revocations: BTreeMap<String, Option<Micros>>,
}

pub(super) struct StoredKey {
    pub record: KeyRecord,
    /// False if a newer release has added to the record, so that this one may not change it.
    pub is_known: bool,
    /// Made at the key's first request.
    key: OnceLock<Arc<Key>>,
}

impl StoredKey {
    pub async fn key(&self, vault: &Vault) -> Result<Arc<Key>> {
        if let Some(key) = self.key.get() {
            return Ok(key.clone());
        }
        let record = &self.record;
        let secret_key = record
            .secret(vault)
            .await
            .map_err(|refusal| match refusal.0.code() {
                S3ErrorCode::InternalError => refusal!(
                    InvalidAccessKeyId,
                    "the secret of this access key cannot be read, so create a new key: {}",
                    refusal.0.message().unwrap_or_default()
                ),
                _ => refusal,
            })?;
        let terms = record.terms.clone();
        let key = Key::new(&record.access_key, &secret_key, terms, record.expires);
        let key = key.map_err(|cause| refusal!(InternalError, "the key is unusable: {cause}"))?;
        Ok(self.key.get_or_init(|| Arc::new(key)).clone())
    }
}

impl Table {
    /// The table as it is now. If nothing has changed since `earlier`, this takes one lookup.
    pub async fn read(backend: &Backend, earlier: Option<Arc<Self>>) -> Result<Arc<Self>> {
        let mut lookup = backend.look_up(&[&head_key()], Purpose::Describe).await?;
        let head = lookup.chunks.remove(0).map(|found| found.info.version);
        if let Some(earlier) = earlier.filter(|earlier| earlier.head == head) {
            return Ok(earlier);
        }
        let mut table = Self {
            head,
            ..Self::default()
        };
        let mut keys = Cursor::all(backend, Kind::Key.prefix());
        while let Some(entry) = keys.next().await? {
            if let Some(chunk) = entry.chunk.filter(|chunk| chunk.key != head_key()) {
                table.add_key(entry.name, chunk);
            }
        }
        let mut revocations = Cursor::all(backend, Kind::Revocation.prefix());
        while let Some(entry) = revocations.next().await? {
            let record = entry.chunk.and_then(|c| Record::<Revocation>::of(c).ok());
            let time = record.map(|record| record.value.time);
            table.revocations.insert(entry.name, time);
        }
        Ok(Arc::new(table))
    }

    /// A record that cannot be read costs only its own key.
    fn add_key(&mut self, name: String, chunk: ChunkInfo) {
        let record = Record::<KeyRecord>::of(chunk).ok();
        if let Some(record) = record.filter(|record| record.check_readable().is_ok()) {
            let stored = StoredKey {
                is_known: record.check_known().is_ok(),
                record: record.value,
                key: OnceLock::new(),
            };
            self.keys.insert(stored.record.access_key.clone(), stored);
        } else {
            // The cause is left out, because it may quote the secret.
            tracing::warn!(
                name,
                "an S3 key is refused, because its record cannot be read; if a newer release has \
                 written it, upgrade this server"
            );
        }
        self.names.insert(name);
    }

    /// A revocation changes two records. Either one is enough, in case a recovery loses the other.
    pub fn is_revoked(&self, access_key: &str) -> bool {
        let stored = self.keys.get(access_key);
        self.revocations.contains_key(access_key)
            || stored.is_some_and(|stored| !stored.record.has_secret())
    }

    pub fn check_not_revoked(&self, access_key: &str) -> Result<()> {
        require!(
            !self.is_revoked(access_key),
            InvalidAccessKeyId,
            "the access key has been revoked"
        );
        Ok(())
    }

    pub fn knows(&self, access_key: &str) -> bool {
        self.keys.contains_key(access_key) || self.revocations.contains_key(access_key)
    }
}
