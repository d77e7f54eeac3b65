//! What an upload asks for, and whether its key allows that.

use super::conditions::check_condition;
use crate::api::{Namespace, Position};
use crate::store::chunk::Chunk;
use crate::store::ids::EntryNumber;
use crate::{PutOptions, Result};

pub struct Draft {
    pub key: String,
    pub position: Position,
    pub options: PutOptions,
    /// Of the bytes that the upload has taken.
    pub length: u64,
    pub crc32c: u32,
    /// The version from which an append has copied bytes that lie before its own.
    pub coalesced_from: Option<EntryNumber>,
}

impl Draft {
    pub fn is_buffered(&self) -> bool {
        self.options.buffered && self.options.batch.is_empty()
    }

    pub fn is_overwrite(&self) -> bool {
        matches!(self.position, Position::Overwrite(_))
    }

    pub fn check(&self, chunk: Option<&Chunk>) -> Result<()> {
        let key = &self.key;
        check_condition(key, chunk, self.options.condition)?;
        self.position.check(key, chunk.map(|chunk| chunk.length))
    }

    /// What `old` would become if the upload had `length` bytes, without extents, CRC or version.
    pub fn successor(&self, old: Option<&Chunk>, length: u64) -> Result<Chunk> {
        let base = old.filter(|_| self.position != Position::Replace);
        let mut attributes = base.map(|base| base.attributes.clone()).unwrap_or_default();
        attributes.extend(self.options.attributes.clone());
        Namespace::of(&self.key).check_attributes(&attributes)?;
        // As in a file, writing no bytes past the end does not move the end.
        let end = if length > 0 {
            self.position.offset() + length
        } else {
            0
        };
        Ok(Chunk {
            key: self.key.clone(),
            length: end.max(base.map_or(0, |base| base.length)),
            attributes,
            grown_from: base.filter(|_| !self.is_overwrite()).map(Chunk::origin),
            ..Chunk::default()
        })
    }
}
