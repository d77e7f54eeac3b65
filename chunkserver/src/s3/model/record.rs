//! A value that is kept as JSON in one attribute of a chunk, and the time that such values hold.
//!
//! Each record has a format version, which also covers the bytes of its chunk. A release that only
//! adds a field keeps the version: older ones then serve the record, and refuse to change it. One
//! that changes what a field or the bytes mean raises it: older ones then only describe the record.

use std::sync::Arc;

use s3s::dto::{Timestamp, TimestampFormat};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use time::OffsetDateTime;

use super::Backend;
use super::names::describe;
use crate::private::{Found, Location};
use crate::s3::error::Result;
use crate::{Attributes, Batch, ChunkInfo, Compose, Condition, ErrorKind, PutOptions, Source};

const ATTRIBUTE: &str = "s3";
/// The format version that this release writes. A record that has none is of version 1.
const FORMAT_VERSION: u32 = 1;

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

pub fn date_text(time: &Timestamp, format: TimestampFormat) -> String {
    let mut text = Vec::new();
    // A year that has no such form leaves the text empty.
    let _ = time.format(format, &mut text);
    String::from_utf8_lossy(&text).into()
}

/// A time before 1970 counts as the start of that year.
pub fn time_of(micros: Micros) -> std::time::SystemTime {
    crate::api::clock::from_micros(micros.max(0) as u64)
}

/// A value, and the chunk that it was read from.
#[derive(Clone)]
pub struct Record<T> {
    pub value: T,
    pub chunk: ChunkInfo,
    location: Option<Arc<dyn Location>>,
}

fn encode(value: &impl Serialize) -> String {
    #[derive(Serialize)]
    struct Versioned<T> {
        #[serde(rename = "_")]
        version: u32,
        #[serde(flatten)]
        value: T,
    }
    let version = FORMAT_VERSION;
    serde_json::to_string(&Versioned { version, value }).expect("a record has only text as keys")
}

fn text_of(chunk: &ChunkInfo) -> &str {
    chunk.attributes.get(ATTRIBUTE).map_or("", String::as_str)
}

fn parse<T: DeserializeOwned>(chunk: &ChunkInfo) -> Result<T> {
    serde_json::from_str(text_of(chunk)).map_err(|error| {
        refusal!(
            InternalError,
            "the record of {} cannot be read: {error}; if a newer release has written it, upgrade \
             this server",
            describe(&chunk.key)
        )
    })
}

fn check_format(chunk: &ChunkInfo) -> Result<()> {
    #[derive(Deserialize)]
    struct Format {
        #[serde(rename = "_", default)]
        version: u32,
    }
    let Format { version } = parse(chunk)?;
    require!(
        version <= FORMAT_VERSION,
        InternalError,
        "the record of {} has format version {version}, and this release knows only up to \
         {FORMAT_VERSION}; upgrade this server",
        describe(&chunk.key)
    );
    Ok(())
}

/// The name of a field, at any depth, that `stored` has and `kept` lacks.
fn dropped_field<'a>(stored: &'a Value, kept: &Value) -> Option<&'a str> {
    let mut fields = stored.as_object()?.iter();
    fields.find_map(|(name, value)| match kept.get(name) {
        Some(kept) => dropped_field(value, kept),
        None => Some(name.as_str()),
    })
}

/// The value that a chunk holds, if this release knows all of it and so may change or delete it.
pub fn decode<T: Serialize + DeserializeOwned>(chunk: &ChunkInfo) -> Result<T> {
    let value = parse(chunk)?;
    let kept = encode(&value);
    if kept == text_of(chunk) && chunk.attributes.len() == 1 {
        return Ok(value);
    }
    check_format(chunk)?;
    let stored = parse(chunk)?;
    let kept = serde_json::from_str(&kept).expect("it was just encoded");
    let mut names = chunk.attributes.keys().map(String::as_str);
    match dropped_field(&stored, &kept).or(names.find(|name| *name != ATTRIBUTE)) {
        None => Ok(value),
        Some(field) => Err(refusal!(
            InternalError,
            "the record of {} has the field {field:?} of a newer release; upgrade this server to \
             change or delete it",
            describe(&chunk.key)
        )),
    }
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
        Condition::IfVersion(self.chunk.version)
    }

    /// Adds to a batch the condition that the chunk has not changed.
    pub fn check(&self, batch: Batch) -> Batch {
        batch.check(&self.chunk.key, self.condition())
    }

    /// When the chunk last changed.
    pub fn changed(&self) -> Micros {
        micros_of(self.chunk.modified.into())
    }

    /// What downloads this very version of the chunk.
    pub fn found(&self) -> Found {
        Found {
            info: self.chunk.clone(),
            location: self.location.clone(),
        }
    }

    /// Fails if the record's fields or bytes may mean something that this release does not know.
    pub fn check_readable(&self) -> Result<()> {
        check_format(&self.chunk)
    }
}

impl<T: Serialize + DeserializeOwned> Record<T> {
    pub fn of(chunk: impl Into<Found>) -> Result<Self> {
        let Found { info, location } = chunk.into();
        Ok(Self {
            value: parse(&info)?,
            chunk: info,
            location,
        })
    }

    pub async fn read(backend: &Backend, chunk_key: &str) -> Result<Option<Self>> {
        match backend.stat(chunk_key).await {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            chunk => Self::of(chunk?).map(Some),
        }
    }

    /// Fails unless this release knows all of the record, and so may change or delete it.
    pub fn check_known(&self) -> Result<()> {
        decode::<T>(&self.chunk).map(drop)
    }

    /// This very version of the chunk, to make another record of.
    pub fn source(&self) -> Result<Source> {
        self.check_known()?;
        Ok(Source::new(&self.chunk.key).if_version(self.chunk.version))
    }

    /// Adds to a batch that the chunk gets the present value, and keeps its bytes.
    pub fn save(&self, batch: Batch) -> Result<Batch> {
        let compose = Compose::new().source(self.source()?);
        Ok(batch.compose(&self.chunk.key, holding(compose, &self.value)))
    }

    pub fn delete(&self, batch: Batch) -> Result<Batch> {
        self.check_known()?;
        Ok(batch.delete(&self.chunk.key, self.condition()))
    }
}
