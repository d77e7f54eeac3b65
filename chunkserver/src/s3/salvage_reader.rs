//! Reading what a salvage has found, and decrypting it.

use std::collections::BTreeMap;
use std::path::Path;

use bytes::Bytes;
use futures::stream::{self, BoxStream};
use futures::{StreamExt, TryStreamExt};

use super::cipher::frames::Opener;
use super::cipher::{Envelope, Secret, WrappingKey};
use super::encryption::{KeyFile, StoreKeys};
use super::model::data_keys::Unlocked;
use super::model::names::{Kind, ObjectName};
use super::model::records::Records;
use super::salvage::{Found, Salvaged};
use crate::{ChunkInfo, Error, ErrorKind, Result, Salvageable};

/// Gives the bytes of each [`Salvaged`] chunk or object as they were put.
#[derive(Default)]
pub struct SalvageReader {
    file: KeyFile,
    store_keys: BTreeMap<String, Secret>,
    lockout: Option<String>,
}

impl SalvageReader {
    /// A reader with the keys in a server's `encryption_key_file`. The file may also hold keys that
    /// clients have encrypted objects with. The default reader has no key.
    pub fn with_key_file(path: &Path) -> Result<Self> {
        Ok(Self {
            file: KeyFile::read(path)?,
            ..Self::default()
        })
    }

    /// Finds the store key among the salvaged records. Call this before [`read`](Self::read).
    pub async fn unlock(&mut self, salvage: &dyn Salvageable) -> Result<()> {
        let found = Found(salvage);
        let mut records = Records::of_kind(&found, Kind::StoreKey);
        let mut chunks = Vec::new();
        while let Some(record) = records.next().await? {
            chunks.push(record.chunk);
        }
        self.learn(chunks);
        Ok(())
    }

    /// Finds the store key in a back end that still serves.
    #[cfg(feature = "cluster")]
    pub(crate) async fn unlock_by(
        &mut self,
        backend: &dyn crate::private::PrivateChunks,
    ) -> Result<()> {
        let options = crate::ListOptions::new().prefix(Kind::StoreKey.prefix());
        let mut after = Some(String::new());
        let mut chunks = Vec::new();
        while let Some(key) = after {
            let page = backend.list(options.clone().start_after(key)).await?;
            after = page.next().map(String::from);
            chunks.extend(page.chunks);
        }
        self.learn(chunks);
        Ok(())
    }

    fn learn(&mut self, chunks: Vec<ChunkInfo>) {
        let records = StoreKeys::of(chunks, &self.file);
        self.store_keys.extend(records.opened());
        self.lockout = self.lockout.take().or(records.lockout());
    }

    /// Why objects that the server's key has encrypted cannot be read, if so.
    pub fn lockout(&self) -> Option<&str> {
        self.lockout.as_deref()
    }

    /// An object whose key is lacking gives an error, and never its encrypted bytes.
    pub fn read<'a>(
        &self,
        salvage: &'a dyn Salvageable,
        found: &'a Salvaged,
    ) -> BoxStream<'a, Result<Bytes>> {
        let unlocked = found.encryption.as_ref().map(|sealed| self.key_of(sealed));
        let unlocked = match unlocked.transpose() {
            Ok(unlocked) => unlocked,
            Err(error) => return stream::iter([Err(error)]).boxed(),
        };
        let read = move |piece: &Option<ChunkInfo>| {
            let missing = || Error::new(ErrorKind::DataLoss, "a part of the object was not found");
            let piece = piece.as_ref().ok_or_else(missing)?;
            match &unlocked {
                Some(unlocked) => decrypt(salvage, piece, unlocked),
                None => Ok(salvage.read(piece)),
            }
        };
        stream::iter(found.pieces.iter().map(read))
            .try_flatten()
            .boxed()
    }

    fn key_of(&self, envelope: &Envelope) -> Result<Unlocked> {
        let key = match &envelope.store_key {
            Some(name) => {
                let key = self.store_keys.get(name).cloned();
                key.map(WrappingKey::of_store).ok_or_else(|| {
                    let unopened = format!("no record of its store key {name} could be opened");
                    self.lockout.clone().unwrap_or(unopened)
                })
            }
            None => {
                let keys = self.file.masters.values().cloned();
                let mut keys = keys.map(WrappingKey::of_client);
                let lacking = "it has a client's key, which is not in the encryption key file";
                keys.find(|key| key.opens(envelope)).ok_or(lacking.into())
            }
        };
        let key = key.map_err(|cause: String| {
            let message = format!("it cannot be decrypted: {cause}");
            Error::new(ErrorKind::PermissionDenied, message)
        })?;
        let envelope = envelope.clone();
        Ok(Unlocked { envelope, key })
    }
}

fn decrypt<'a>(
    salvage: &'a dyn Salvageable,
    piece: &ChunkInfo,
    unlocked: &Unlocked,
) -> Result<BoxStream<'a, Result<Bytes>>> {
    let key = match ObjectName::parse(&piece.key) {
        Some((Kind::Part, ..)) => unlocked.part_key(piece)?,
        _ => unlocked.object_key(piece)?,
    };
    let state = (salvage.read(piece), Opener::new(&key, 0..key.size));
    let plain = stream::try_unfold(state, |(mut stored, mut opener)| async move {
        match stored.try_next().await? {
            Some(bytes) => Ok(Some((opener.open(&bytes)?, (stored, opener)))),
            None => opener.finish().map(|()| None),
        }
    });
    Ok(plain.boxed())
}
