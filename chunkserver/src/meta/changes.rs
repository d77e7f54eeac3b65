//! What a write makes of its keys. A back end adds where the bytes lie.

use std::ops::Range;

use crate::Attributes;

/// The upload's change comes first, and then the batch's in their order.
pub type ChangeSet<'a, C> = Vec<Change<'a, C>>;

pub struct Change<'a, C> {
    pub key: &'a str,
    /// Its place in the batch, or `None` for the upload.
    pub operation: Option<usize>,
    pub old: Option<&'a C>,
    /// `None` if the chunk is deleted.
    pub new: Option<NewChunk<'a, C>>,
}

pub struct NewChunk<'a, C> {
    pub length: u64,
    pub attributes: Attributes,
    pub content: Content<'a, C>,
}

pub enum Content<'a, C> {
    /// The upload's bytes lie at `range`, over those of `base`. A gap before them is zeros.
    Uploaded {
        base: Option<&'a C>,
        range: Range<u64>,
    },
    Joined(Vec<Piece<'a, C>>),
}

pub enum Piece<'a, C> {
    Range(&'a C, Range<u64>),
    Zeros(u64),
}
