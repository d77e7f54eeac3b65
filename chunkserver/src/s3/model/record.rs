//! A value that is kept as JSON in one attribute of a chunk, and the time that such values hold.

use s3s::dto::Timestamp;
use serde::Serialize;
use serde::de::DeserializeOwned;
use time::OffsetDateTime;

use super::Backend;
use super::names::describe;
use crate::s3::error::Result;
use crate::{Attributes, Batch, ChunkInfo, Compose, Condition, ErrorKind, PutOptions, Source};

const ATTRIBUTE: &str = "s3";

/// Microseconds since 1970.
pub type Micros = i64;
pub const SECOND: Micros = 1_000_000;
pub const DAY: Micros = 24 * 3600 * SECOND;

/// The real time, as a client knows it. The server goes by [`Now`](super::time::Now).
#[cfg(test)]
pub fn now() -> Micros {
    micros_of(std::time::SystemTime::now().into())
}

pub fn micros_of(time: Timestamp) -> Micros {
    (OffsetDateTime::from(time).unix_timestamp_nanos() / 1000) as Micros
}

pub fn timestamp(micros: Micros) -> Timestamp {
    let time = OffsetDateTime::from_unix_timestamp_nanos(i128::from(micros) * 1000);
    time.unwrap_or(OffsetDateTime::UNIX_EPOCH).into()
}

/// A value, and the version of the chunk that it was read from.
#[derive(Clone, Debug)]
pub struct Record<T> {
    pub value: T,
    pub chunk_key: String,
    pub chunk_version: crate::Version,
    pub chunk_length: u64,
    pub chunk_modified: Micros,
}

fn encode(value: &impl Serialize) -> String {
    serde_json::to_string(value).expect("the records have only text as keys")
}

/// The value that a chunk holds.
pub fn decode<T: DeserializeOwned>(chunk: &ChunkInfo) -> Result<T> {
    let text = chunk.attributes.get(ATTRIBUTE).map_or("", String::as_str);
    serde_json::from_str(text).map_err(|error| {
        let name = describe(&chunk.key);
        refusal!(
            InternalError,
            "the record of {name} cannot be read: {error}"
        )
    })
}

/// The attributes of a chunk that holds `value`.
pub fn attributes(value: &impl Serialize) -> Attributes {
    Attributes::from([(ATTRIBUTE.into(), encode(value))])
}

/// Has a compose make a chunk that holds `value`.
pub fn holding(compose: Compose, value: &impl Serialize) -> Compose {
    compose.attribute(ATTRIBUTE, encode(value))
}

pub fn put_options(value: &impl Serialize) -> PutOptions {
    PutOptions::new().attribute(ATTRIBUTE, encode(value))
}

/// The condition that a key is as it was found.
pub fn unchanged<T>(found: Option<&Record<T>>) -> Condition {
    found.map_or(Condition::IfAbsent, Record::condition)
}

impl<T> Record<T> {
    pub fn condition(&self) -> Condition {
        Condition::IfVersion(self.chunk_version)
    }

    /// This very version of the chunk.
    pub fn source(&self) -> Source {
        Source::new(&self.chunk_key).if_version(self.chunk_version)
    }

    /// Adds to a batch the condition that the chunk has not changed.
    pub fn check(&self, batch: Batch) -> Batch {
        batch.check(&self.chunk_key, self.condition())
    }

    pub fn delete(&self, batch: Batch) -> Batch {
        batch.delete(&self.chunk_key, self.condition())
    }
}

impl<T: Serialize + DeserializeOwned> Record<T> {
    pub fn of(chunk: ChunkInfo) -> Result<Self> {
        Ok(Self {
            value: decode(&chunk)?,
            chunk_key: chunk.key,
            chunk_version: chunk.version,
            chunk_length: chunk.length,
            chunk_modified: micros_of(chunk.modified.into()),
        })
    }

    pub async fn read(backend: &Backend, chunk_key: &str) -> Result<Option<Self>> {
        match backend.stat(chunk_key).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            chunk => Self::of(chunk?).map(Some),
        }
    }

    /// Adds to a batch that the chunk gets the present value, and keeps its bytes.
    pub fn save(&self, batch: Batch) -> Batch {
        batch.compose(
            &self.chunk_key,
            holding(Compose::new().source(self.source()), &self.value),
        )
    }
}
