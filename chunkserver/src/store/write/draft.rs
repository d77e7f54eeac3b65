//! What an upload asks for.

use crate::PutOptions;
use crate::api::Position;
use crate::meta::{self, Content, NewChunk};
use crate::store::chunk::Chunk;
use crate::store::ids::EntryNumber;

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

    /// What the planner needs of it, if it had `length` bytes.
    pub fn with_length(&self, length: u64) -> meta::Draft<'_> {
        meta::Draft {
            key: &self.key,
            position: self.position,
            options: &self.options,
            length,
        }
    }

    /// The chunk that the upload makes, without extents, CRC or version.
    pub fn successor(&self, new: NewChunk<'_, Chunk>) -> Chunk {
        let grown_from = match new.content {
            Content::Uploaded { base, .. } if !self.is_overwrite() => base.map(Chunk::origin),
            _ => None,
        };
        Chunk {
            key: self.key.clone(),
            length: new.length,
            attributes: new.attributes,
            grown_from,
            ..Chunk::default()
        }
    }
}
