//! The parts of an object, and their list.

use base64::prelude::{BASE64_STANDARD_NO_PAD, Engine};
use s3s::crypto::{Checksum as _, Sha256};
use serde::{Deserialize, Serialize};

use super::Backend;
use super::record::Record;
use super::version::Stored;
use crate::GetOptions;
use crate::s3::checksum::{Algorithm, Checksum};
use crate::s3::cipher::PartEnvelope;
use crate::s3::error::Result;

const DIGEST_BYTES: usize = 16;

pub type Part = Record<PartDigests>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PartDigests {
    #[serde(rename = "e")]
    pub etag: String,
    #[serde(rename = "c", default, skip_serializing_if = "Vec::is_empty")]
    pub checksums: Vec<Checksum>,
    #[serde(rename = "x", default, skip_serializing_if = "Option::is_none")]
    pub encryption: Option<PartEnvelope>,
}

impl PartDigests {
    pub fn checksum(&self, algorithm: Algorithm) -> Option<&Checksum> {
        self.checksums.iter().find(|known| known.0 == algorithm)
    }
}

/// Runs of parts with consecutive numbers and one size: the first number, the count and the size.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PartList(Vec<(u32, u32, u64)>);

impl PartList {
    pub fn push(&mut self, number: u32, size: u64) {
        match self.0.last_mut() {
            Some((first, count, same)) if (*first + *count, *same) == (number, size) => *count += 1,
            _ => self.0.push((number, 1, size)),
        }
    }

    /// The number and the size of each part.
    pub fn into_parts(self) -> impl Iterator<Item = (u32, u64)> + Clone + Send {
        (self.0.into_iter()).flat_map(|(first, count, size)| {
            (first..first + count).map(move |number| (number, size))
        })
    }

    pub fn encode(&self) -> Vec<u8> {
        serde_json::to_vec(self).expect("numbers can be encoded")
    }

    pub fn decode(bytes: &[u8]) -> Result<Self> {
        serde_json::from_slice(bytes)
            .map_err(|error| refusal!(InternalError, "a list of parts cannot be read: {error}"))
    }

    /// What the record of an encrypted version holds of its list.
    pub fn digest(&self) -> String {
        BASE64_STANDARD_NO_PAD.encode(&Sha256::checksum(&self.encode())[..DIGEST_BYTES])
    }

    /// The list of a version, from the bytes of its chunk.
    pub fn of(stored: &Stored, bytes: &[u8]) -> Result<Self> {
        let list = Self::decode(bytes)?;
        let digest = (stored.value.parts.as_ref()).and_then(|parts| parts.digest.as_ref());
        require!(
            digest.is_none_or(|digest| *digest == list.digest()),
            InternalError,
            "the list of an encrypted object's parts is not the one that was stored"
        );
        Ok(list)
    }

    /// It is a race if the version's chunk has changed.
    pub async fn read(backend: &Backend, stored: &Stored) -> Result<Self> {
        let options = GetOptions::new().if_version(stored.chunk.version);
        Self::of(stored, &backend.get(&stored.chunk.key, options).await?)
    }
}
