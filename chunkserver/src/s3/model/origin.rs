//! What is known about a version that has come from another server.

use s3s::crypto::{Checksum, Sha256};
use serde::{Deserialize, Serialize};

use super::names::{Kind, ObjectName};
use super::record::Micros;

const FOREIGN_ID_BYTES_MAX: usize = 256;
/// As many as an id has.
const DIGEST_BYTES: usize = 12;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Origin {
    /// The id that clients know, if that is not the one which gives the version its place.
    #[serde(rename = "i", skip_serializing_if = "Option::is_none")]
    pub foreign_id: Option<String>,
    /// Names the bucket that an import has read it from.
    #[serde(rename = "s", skip_serializing_if = "Option::is_none")]
    pub source: Option<String>,
    /// Only a replica has this. It is when it came, or when its tags were last replicated.
    #[serde(rename = "a", skip_serializing_if = "Option::is_none")]
    pub arrived: Option<Micros>,
}

/// Leads from a foreign id to an older version. The current version needs none.
#[derive(Serialize, Deserialize, PartialEq, Eq)]
pub struct Alias {
    pub id: String,
}

/// Whether a version could have this id, or this ETag.
pub fn is_plain_word(text: &str) -> bool {
    (1..=FOREIGN_ID_BYTES_MAX).contains(&text.len())
        && (text.bytes()).all(|byte| byte.is_ascii_graphic() && byte != b'"')
}

pub fn alias_key(name: &ObjectName, foreign_id: &str) -> String {
    let digest = Sha256::checksum(foreign_id.as_bytes());
    name.with_id(Kind::Alias, &hex::encode(&digest[..DIGEST_BYTES]))
}
