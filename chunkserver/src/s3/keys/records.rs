//! The records of stored keys and of revocations. None is ever deleted, so a recovery has no old
//! one to bring back.

use serde::{Deserialize, Serialize};

use super::terms::KeyTerms;
use crate::api::Priority;
use crate::s3::model::names::Kind;
use crate::s3::model::record::{Micros, holding};
use crate::{Batch, Compose, Condition, Version};

/// A stored key. Its record is under its name, and keeps any later key from having that name.
#[derive(Clone, Serialize, Deserialize)]
pub(super) struct KeyRecord {
    pub access_key: String,
    pub terms: KeyTerms,
    pub expires: Option<Micros>,
    /// `None` once the key is revoked, or its secret is sealed.
    pub secret_key: Option<String>,
    /// The secret under the store key, in base64. `None` once the key is revoked.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub sealed_secret: Option<String>,
}

/// Its record is under the access key, which may be of a key in a file.
#[derive(Serialize, Deserialize)]
pub(super) struct Revocation {
    pub time: Micros,
}

/// Every change of the other records rewrites this one, so its version stands for them all.
#[derive(Serialize)]
struct Head {}

pub(super) fn head_key() -> String {
    Kind::Key.prefix()
}

/// A batch that fails unless the head still has this version.
///
/// A full pool takes it too. An admin may need a new key to make room, and a stolen key may be
/// what has filled the pool.
pub(super) fn change(head: Option<Version>) -> Batch {
    let unchanged = head.map_or(Condition::IfAbsent, Condition::IfVersion);
    let compose = holding(Compose::new().condition(unchanged), &Head {});
    let batch = Batch::new().priority(Priority::Freeing);
    batch.compose(head_key(), compose)
}

impl KeyRecord {
    pub fn save(&self, batch: Batch) -> Batch {
        let chunk_key = Kind::Key.prefix() + &self.terms.name;
        batch.compose(chunk_key, holding(Compose::new(), self))
    }
}

impl Revocation {
    pub fn save(&self, access_key: &str, batch: Batch) -> Batch {
        let chunk_key = Kind::Revocation.prefix() + access_key;
        batch.compose(chunk_key, holding(Compose::new(), self))
    }
}
