//! A chunk's description, as commands print it.

use std::fmt;

use chunkserver::{Attributes, ChunkInfo, Receipt};
use serde::Serialize;

use crate::cli::output::printable;

/// Versions and tokens are strings, because they exceed the 2^53 that JSON readers keep exact.
#[derive(Serialize)]
pub(super) struct Record<'a> {
    pub key: &'a str,
    pub length: u64,
    pub version: String,
    pub crc32c: u32,
    pub modified: String,
    pub attributes: &'a Attributes,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub token: Option<String>,
}

impl<'a> From<&'a ChunkInfo> for Record<'a> {
    fn from(chunk: &'a ChunkInfo) -> Self {
        Self {
            key: &chunk.key,
            length: chunk.length,
            version: chunk.version.to_string(),
            crc32c: chunk.crc32c,
            modified: humantime::format_rfc3339_micros(chunk.modified).to_string(),
            attributes: &chunk.attributes,
            token: None,
        }
    }
}

impl<'a> From<&'a Receipt> for Record<'a> {
    fn from(receipt: &'a Receipt) -> Self {
        Self {
            token: receipt.token.map(|token| token.to_string()),
            ..Self::from(&receipt.chunk)
        }
    }
}

impl fmt::Display for Record<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "key        {}", printable(self.key))?;
        writeln!(f, "length     {}", self.length)?;
        writeln!(f, "version    {}", self.version)?;
        writeln!(f, "crc32c     {:#010x}", self.crc32c)?;
        write!(f, "modified   {}", self.modified)?;
        for (name, value) in self.attributes {
            write!(f, "\nattribute  {}={}", printable(name), printable(value))?;
        }
        if let Some(token) = &self.token {
            write!(f, "\ntoken      {token}")?;
        }
        Ok(())
    }
}
