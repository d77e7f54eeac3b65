//! The way of new bytes into a chunk: they are hashed, encrypted if there is a key, and written.

use bytes::Bytes;
use http::HeaderMap;

use super::Call;
use crate::private::PrivateUpload;
use crate::s3::checksum::{Digested, Digests};
use crate::s3::cipher::{DataKey, Envelope, WrappingKey};
use crate::s3::error::Result;
use crate::s3::model::data_keys::Unlocked;
use crate::s3::model::parts::PartDigests;
use crate::s3::model::version::Version;
use crate::s3::model::writing::Writing;

pub(super) struct Intake<'a> {
    call: &'a Call,
    writing: Writing,
    digests: Digests,
    key: Option<&'a WrappingKey>,
}

/// Bytes that are verified and written, but not committed.
pub(super) struct Written {
    pub upload: Box<dyn PrivateUpload>,
    pub digested: Digested,
    keys: Option<(WrappingKey, DataKey)>,
}

impl<'a> Intake<'a> {
    /// Starts to take about `size` bytes.
    pub async fn start(
        call: &'a Call,
        chunk_key: &str,
        size: u64,
        digests: Digests,
        key: Option<&'a WrappingKey>,
    ) -> Result<Self> {
        Ok(Self {
            call,
            writing: Writing::start(call.backend(), chunk_key, size, key.is_some()).await?,
            digests,
            key,
        })
    }

    pub async fn add(&mut self, piece: Bytes) -> Result<()> {
        self.digests.add(&piece).await?;
        Ok(self.writing.write(piece).await?)
    }

    pub async fn finish(self, trailers: &HeaderMap) -> Result<Written> {
        let (upload, data_key) = self.writing.finish().await?;
        let mut digested = self.digests.verify(trailers).await?;
        if let Some(key) = self.key {
            digested.etag = key.etag(digested.etag);
            if key.is_of_store() {
                self.call.context.vault.count(digested.size);
            }
        }
        Ok(Written {
            upload,
            digested,
            keys: self.key.cloned().zip(data_key),
        })
    }
}

impl Written {
    fn envelope(&self) -> Option<Envelope> {
        let (key, data_key) = self.keys.as_ref()?;
        Some(key.wrap_object(data_key))
    }

    /// The record of these bytes as a whole object, which is otherwise as `described`.
    pub fn version(&self, described: Version) -> Version {
        Version {
            checksum: self.digested.checksums.first().cloned(),
            encryption: self.envelope(),
            parts: None,
            ..described.with_etag(self.digested.etag.clone())
        }
    }

    /// The record of these bytes as a part of an upload.
    pub fn part(&self, upload: Option<&Unlocked>, number: u32) -> PartDigests {
        let keys = upload.zip(self.keys.as_ref());
        PartDigests {
            etag: self.digested.etag.clone(),
            checksums: self.digested.checksums.clone(),
            encryption: keys.map(|(upload, (_, data_key))| upload.wrap_part(data_key, number)),
        }
    }
}
