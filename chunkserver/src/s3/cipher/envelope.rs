//! The wrapped data keys that the records of objects and parts hold.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use serde::{Deserialize, Serialize};

use super::secret::Secret;

const OF_VERSION: &str = "version";
const MD5_BYTES: usize = 16;

/// The key of the frames of one object or part, and the size of its plaintext.
pub struct DataKey {
    pub(super) secret: Secret,
    pub size: u64,
}

/// What the record of an encrypted version or upload holds.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Envelope {
    /// The store key that has sealed it. Absent if a client's key has.
    #[serde(rename = "s", default, skip_serializing_if = "Option::is_none")]
    pub store_key: Option<String>,
    /// The data key. If there are parts it is an empty message, which names their upload.
    #[serde(rename = "k")]
    sealed: String,
}

/// What the record of an encrypted part holds. That is enough to read a part whose object is lost.
#[derive(Clone, Serialize, Deserialize)]
pub struct PartEnvelope {
    #[serde(rename = "u")]
    pub upload: Envelope,
    #[serde(rename = "k")]
    sealed: String,
}

/// A key that wraps data keys: a store key, or the key that a client has sent.
#[derive(Clone)]
pub struct WrappingKey {
    /// The fingerprint of a store key.
    store_key: Option<String>,
    secret: Secret,
}

fn of_part(upload: &Envelope, number: u32) -> String {
    format!("part {number} of {}", upload.sealed)
}

impl DataKey {
    fn encode(&self) -> Vec<u8> {
        [self.secret.bytes(), &self.size.to_le_bytes()].concat()
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (secret, size) = bytes.split_last_chunk()?;
        Some(Self {
            secret: Secret::from_bytes(secret)?,
            size: u64::from_le_bytes(*size),
        })
    }
}

impl WrappingKey {
    pub fn of_store(secret: Secret) -> Self {
        let store_key = Some(secret.fingerprint());
        Self { store_key, secret }
    }

    pub fn of_client(secret: Secret) -> Self {
        let store_key = None;
        Self { store_key, secret }
    }

    pub fn is_of_store(&self) -> bool {
        self.store_key.is_some()
    }

    fn seal(&self, purpose: &str, plain: &[u8]) -> String {
        BASE64_STANDARD_NO_PAD.encode(self.secret.seal(purpose, plain))
    }

    fn open(&self, purpose: &str, sealed: &str) -> Option<Vec<u8>> {
        let sealed = BASE64_STANDARD_NO_PAD.decode(sealed).ok()?;
        self.secret.open(purpose, &sealed)
    }

    fn envelope(&self, plain: &[u8]) -> Envelope {
        Envelope {
            store_key: self.store_key.clone(),
            sealed: self.seal(OF_VERSION, plain),
        }
    }

    pub fn opens(&self, envelope: &Envelope) -> bool {
        self.open(OF_VERSION, &envelope.sealed).is_some()
    }

    pub fn wrap_object(&self, key: &DataKey) -> Envelope {
        self.envelope(&key.encode())
    }

    pub fn unwrap_object(&self, envelope: &Envelope) -> Option<DataKey> {
        DataKey::decode(&self.open(OF_VERSION, &envelope.sealed)?)
    }

    /// The envelope of a new upload, which is like no other.
    pub fn begin_upload(&self) -> Envelope {
        self.envelope(&[])
    }

    /// The result opens only as this part of this upload.
    pub fn wrap_part(&self, key: &DataKey, upload: &Envelope, number: u32) -> PartEnvelope {
        PartEnvelope {
            upload: upload.clone(),
            sealed: self.seal(&of_part(upload, number), &key.encode()),
        }
    }

    pub fn unwrap_part(
        &self,
        part: &PartEnvelope,
        upload: &Envelope,
        number: u32,
    ) -> Option<DataKey> {
        DataKey::decode(&self.open(&of_part(upload, number), &part.sealed)?)
    }

    /// The ETag of bytes with this MD5. Listings show it without a client's key, so under such a
    /// key it must not let anyone confirm a guess of the bytes.
    pub fn etag(&self, md5: String) -> String {
        match self.is_of_store() {
            true => md5,
            false => hex::encode(&self.secret.derive("etag", md5.as_bytes()).as_ref()[..MD5_BYTES]),
        }
    }
}
