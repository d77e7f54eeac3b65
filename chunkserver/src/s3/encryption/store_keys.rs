//! The records that hold the store key, each under one master key.
//!
//! A store has a second store key only if it has gone on after its first was lost. A record is named
//! for both of its keys, so no key ever takes the place of another.

use std::collections::{BTreeMap, BTreeSet};

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde::{Deserialize, Serialize};

use super::key_file::KeyFile;
use crate::private::PrivateChunks;
use crate::s3::cipher::Secret;
use crate::s3::error::Result;
use crate::s3::model::cursor::Cursor;
use crate::s3::model::names::Kind;
use crate::s3::model::record::{Record, decode, holding, put_options};
use crate::{Batch, ChunkInfo, Compose, Condition, ErrorKind, GetOptions};

const PURPOSE: &str = "store key";
const COPIES_MAX: usize = 16;
/// A cluster's salvage can find a chunk without the catalog and its log only if it has bytes.
const CONTENT: &[u8] = b"\n";

#[derive(Serialize, Deserialize)]
struct Wrapped {
    /// Absent once the master key is retired. The record stays, so that a gateway with an older
    /// file does not write it again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    key: Option<String>,
}

/// One record. Keys are named by their fingerprints.
struct Slot {
    store_key: String,
    master: String,
    chunk: ChunkInfo,
    is_retired: bool,
    /// The store key, if the file has the master key.
    secret: Option<Secret>,
}

/// The records as they were at one time, and what a file of master keys makes of them.
pub(in crate::s3) struct StoreKeys<'a> {
    file: &'a KeyFile,
    slots: Vec<Slot>,
}

impl Slot {
    fn of(chunk: ChunkInfo, file: &KeyFile) -> Option<Self> {
        let mut names = chunk.key.strip_prefix(&Kind::StoreKey.prefix())?.split('/');
        let store_key = names.next()?.to_owned();
        let master = names.next()?.to_owned();
        let record = Record::<Wrapped>::of(chunk.clone()).ok();
        let record = record.filter(|record| record.check_readable().is_ok());
        let wrapped = record.map(|record| record.value.key);
        let unwrap = |text: String| {
            let sealed = BASE64_STANDARD_NO_PAD.decode(text).ok()?;
            Secret::from_bytes(&file.masters.get(&master)?.open(PURPOSE, &sealed)?)
        };
        Some(Self {
            is_retired: wrapped == Some(None),
            secret: wrapped.flatten().and_then(unwrap),
            store_key,
            master,
            chunk,
        })
    }
}

impl<'a> StoreKeys<'a> {
    /// Passes over the chunks that are not such records.
    pub fn of(chunks: impl IntoIterator<Item = ChunkInfo>, file: &'a KeyFile) -> Self {
        let slots = chunks.into_iter().filter_map(|chunk| Slot::of(chunk, file));
        let slots = slots.collect();
        Self { file, slots }
    }

    pub async fn read(backend: &dyn PrivateChunks, file: &'a KeyFile) -> Result<Self> {
        let mut cursor = Cursor::all(backend, Kind::StoreKey.prefix());
        let mut chunks = Vec::new();
        while let Some(chunk) = cursor.next_chunk().await? {
            chunks.push(chunk);
        }
        Ok(Self::of(chunks, file))
    }

    pub fn has(&self, store_key: &str) -> bool {
        self.slots.iter().any(|slot| slot.store_key == store_key)
    }

    /// The store keys that the file opens.
    pub fn opened(&self) -> BTreeMap<String, Secret> {
        let opened = |slot: &Slot| Some((slot.store_key.clone(), slot.secret.clone()?));
        self.slots.iter().filter_map(opened).collect()
    }

    fn in_force(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(|slot| !slot.is_retired)
    }

    /// The master keys that open a store key, but for those that the file calls lost.
    pub fn masters(&self) -> BTreeSet<&str> {
        let masters = self.in_force().map(|slot| slot.master.as_str());
        (masters.filter(|master| !self.file.lost.contains(*master))).collect()
    }

    /// Says what is wrong, if there is a store key that the file neither opens nor does without.
    pub fn lockout(&self) -> Option<String> {
        let opened = self.opened();
        let is_needed = |slot: &&Slot| {
            !opened.contains_key(&slot.store_key) && !self.file.lost.contains(&slot.master)
        };
        let needed = self.in_force().filter(is_needed);
        let needed = BTreeSet::from_iter(needed.map(|slot| slot.master.as_str()));
        let own = self.file.masters.keys().map(String::as_str);
        let own = BTreeSet::from_iter(own);
        let cause = if needed.is_empty() {
            return None;
        } else if own.is_empty() {
            "no encryption key file is given".into()
        } else if own.is_disjoint(&needed) {
            format!("the encryption key file has only {}", listed(own))
        } else {
            "its record is damaged or of a newer release; if so, upgrade this server".into()
        };
        Some(format!(
            "the store is encrypted, and needs the master key with the fingerprint {}, but {cause}",
            Vec::from_iter(needed).join(" or ")
        ))
    }

    /// Stores a key that has no record. It is a race if the store has got its first one meanwhile.
    pub async fn create(&self, backend: &dyn PrivateChunks, store_key: &Secret) -> Result<()> {
        let mut batch = Batch::new();
        if self.slots.is_empty() {
            batch = batch.check_empty(Kind::StoreKey.prefix());
        }
        let master = self.file.masters.values().next();
        let master = master.expect("only a server with a master key makes a store key");
        let chunk_key = chunk_key(store_key, master, 0);
        let condition = Condition::IfAbsent;
        write(backend, &chunk_key, store_key, master, condition, batch).await
    }

    /// Has each master key of the file open these store keys. With `adds_copy`, it also writes a
    /// further copy of each record. Returns whether it has written any.
    pub async fn wrap(
        &self,
        backend: &dyn PrivateChunks,
        store_keys: &BTreeMap<String, Secret>,
        adds_copy: bool,
    ) -> Result<bool> {
        let mut has_written = false;
        for (store_name, store_key) in store_keys {
            for (master_name, master) in &self.file.masters {
                let is_copy =
                    |slot: &&Slot| slot.store_key == *store_name && slot.master == *master_name;
                let copies = Vec::from_iter(self.slots.iter().filter(is_copy));
                let is_retired = copies.iter().any(|copy| copy.is_retired);
                let mut keys = (0..COPIES_MAX).map(|copy| chunk_key(store_key, master, copy));
                let free = keys.find(|key| copies.iter().all(|copy| copy.chunk.key != *key));
                let is_due = !is_retired && (adds_copy || copies.is_empty());
                if let Some(key) = free.filter(|_| is_due) {
                    let condition = Condition::IfAbsent;
                    write(backend, &key, store_key, master, condition, Batch::new()).await?;
                    has_written = true;
                }
            }
        }
        Ok(has_written)
    }

    /// Empties the records of the master keys that the file retires, wherever one of its own keys
    /// opens the same store key. Returns whether there were any.
    pub async fn retire(&self, backend: &dyn PrivateChunks) -> Result<bool> {
        let mut has_retired = false;
        let is_due = |slot: &&Slot| self.file.retired.contains(&slot.master);
        for slot in self.in_force().filter(is_due) {
            let opens = |own: &&Slot| own.store_key == slot.store_key && own.secret.is_some();
            let Some(own) = self.slots.iter().find(opens) else {
                continue;
            };
            decode::<Wrapped>(&slot.chunk)?;
            let emptied = Compose::new().condition(Condition::IfVersion(slot.chunk.version));
            let emptied = holding(emptied, &Wrapped { key: None });
            // Another gateway may be retiring the key that this one counts on.
            let batch = Batch::new().check(&own.chunk.key, Condition::IfVersion(own.chunk.version));
            backend
                .batch(batch.compose(&slot.chunk.key, emptied))
                .await?;
            has_retired = true;
        }
        Ok(has_retired)
    }

    /// Writes the records again whose bytes are lost. No call could take them off the list of lost
    /// chunks.
    pub async fn renew_lost(&self, backend: &dyn PrivateChunks) -> Result<()> {
        for slot in &self.slots {
            let master = self.file.masters.get(&slot.master);
            let Some((store_key, master)) = slot.secret.as_ref().zip(master) else {
                continue;
            };
            let key = &slot.chunk.key;
            let read = backend.get(key, GetOptions::new()).await;
            if read.is_err_and(|error| error.kind() == ErrorKind::DataLoss) {
                decode::<Wrapped>(&slot.chunk)?;
                let condition = Condition::IfVersion(slot.chunk.version);
                write(backend, key, store_key, master, condition, Batch::new()).await?;
            }
        }
        Ok(())
    }
}

pub(super) fn listed<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    Vec::from_iter(names).join(", ")
}

fn chunk_key(store_key: &Secret, master: &Secret, copy: usize) -> String {
    let prefix = Kind::StoreKey.prefix_in(&store_key.fingerprint());
    format!("{prefix}{}/{copy}", master.fingerprint())
}

async fn write(
    backend: &dyn PrivateChunks,
    chunk_key: &str,
    store_key: &Secret,
    master: &Secret,
    condition: Condition,
    batch: Batch,
) -> Result<()> {
    let sealed = master.seal(PURPOSE, store_key.bytes());
    let key = Some(BASE64_STANDARD_NO_PAD.encode(sealed));
    let options = put_options(&Wrapped { key }).condition(condition);
    let mut upload = backend.start_put(chunk_key, CONTENT.len() as u64).await?;
    upload.write(CONTENT.into()).await?;
    upload.try_finish(options.batch(batch)).await?;
    Ok(())
}
