//! A server that buckets are replicated to, and the key for it.

use serde::{Deserialize, Serialize};

use super::Backend;
use super::names::Kind;
use super::record::Record;
use crate::s3::error::Result;

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remote {
    pub url: String,
    pub region: Option<String>,
    /// The certificates to trust, as PEM. `None` trusts those of the system.
    pub authorities: Option<String>,
    pub access_key: String,
    /// In base64 and under the store key, if it `is_sealed`.
    pub secret_key: String,
    pub is_sealed: bool,
}

impl Remote {
    pub fn chunk_key(name: &str) -> String {
        Kind::Remote.prefix() + name
    }

    pub async fn read(backend: &Backend, name: &str) -> Result<Option<Record<Self>>> {
        Record::read(backend, &Self::chunk_key(name)).await
    }
}
