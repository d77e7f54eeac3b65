//! The parts of an object, and their list.

use serde::{Deserialize, Serialize};

use super::Backend;
use super::record::Record;
use super::version::Stored;
use crate::GetOptions;
use crate::s3::checksum::{Algorithm, Checksum};
use crate::s3::error::Result;

pub type Part = Record<PartDigests>;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct PartDigests {
    #[serde(rename = "e")]
    pub etag: String,
    #[serde(rename = "c", default, skip_serializing_if = "Vec::is_empty")]
    pub checksums: Vec<Checksum>,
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

    /// It is a race if the version's chunk has changed.
    pub async fn read(backend: &Backend, stored: &Stored) -> Result<Self> {
        let options = GetOptions::new().if_version(stored.chunk.version);
        Self::decode(&backend.get(&stored.chunk.key, options).await?)
    }
}
