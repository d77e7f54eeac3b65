//! What conditions, positions and sources mean. Every back end judges them here.

use std::ops::Range;

use crate::api::{Namespace, Position, invalid, limits, ruled_out};
use crate::{
    Attributes, Compose, Condition, Error, ErrorKind, GetOptions, Result, Source, Version,
};

impl Condition {
    /// `found` is the key's version, if it has a chunk.
    pub(crate) fn check(self, key: &str, found: Option<Version>) -> Result<()> {
        Err(ruled_out(match (self, found) {
            (Self::IfAbsent, Some(found)) => format!("{key:?} exists already, at version {found}"),
            (Self::IfVersion(version), Some(found)) if found != version => {
                format!("{key:?} is at version {found}, not {version}")
            }
            (Self::IfVersion(version), None) => {
                format!("{key:?} does not exist, so it is not at version {version}")
            }
            _ => return Ok(()),
        }))
    }

    pub(crate) fn at(version: Option<Version>) -> Self {
        version.map_or(Self::Always, Self::IfVersion)
    }
}

impl Position {
    /// `length` is that of the key's chunk, if it has one.
    pub(super) fn check(self, key: &str, length: Option<u64>) -> Result<()> {
        Err(ruled_out(match (self, length) {
            (Self::Append(at), Some(length)) if length != at => {
                format!("{key:?} has {length} bytes, not {at}")
            }
            (Self::Append(at @ 1..), None) => {
                format!("{key:?} does not exist, so it does not have {at} bytes")
            }
            _ => return Ok(()),
        }))
    }
}

impl GetOptions {
    /// What to read of a chunk with this version and length.
    pub(crate) fn range_in(&self, key: &str, version: Version, length: u64) -> Result<Range<u64>> {
        Condition::at(self.if_version).check(key, Some(version))?;
        let start = self.offset;
        if start > length {
            let message =
                format!("offset {start} lies past the end of {key:?}, which has {length} bytes");
            return Err(Error::new(ErrorKind::OutOfRange, message));
        }
        Ok(start
            ..start
                .saturating_add(self.length.unwrap_or(length))
                .min(length))
    }
}

impl Source {
    /// The length of the range, if its chunk is at the right version and holds all of it.
    pub(super) fn length_in(&self, version: Version, chunk_length: u64) -> Result<u64> {
        let Self { key, offset, .. } = self;
        Condition::at(self.if_version).check(key, Some(version))?;
        let what = match (chunk_length.checked_sub(*offset), self.length) {
            (Some(rest), None) => return Ok(rest),
            (Some(rest), Some(length)) if length <= rest => return Ok(length),
            (_, Some(length)) => format!("the range of {length} bytes at {offset} ends"),
            (None, None) => format!("offset {offset} lies"),
        };
        let message = format!("{what} past the end of {key:?}, which has {chunk_length} bytes");
        Err(Error::new(ErrorKind::OutOfRange, message))
    }
}

impl Compose {
    /// How much the chunk takes of a part of `length`, once it has `filled` bytes.
    pub(super) fn fitting(&self, filled: u64, length: u64) -> Result<u64> {
        let length = length.min(self.length.unwrap_or(u64::MAX) - filled);
        limits::check_length(filled.saturating_add(length)).map(|()| length)
    }

    /// The chunk's attributes, from those of its first source.
    pub(super) fn attributes_from(
        &self,
        key: &str,
        first: Option<Attributes>,
    ) -> Result<Attributes> {
        let mut attributes = first
            .filter(|_| !self.clears_attributes)
            .unwrap_or_default();
        attributes.retain(|name, _| !self.unset.contains(name));
        attributes.extend(self.attributes.clone());
        Namespace::of(key)
            .check_attributes(&attributes)
            .map(|()| attributes)
    }
}

/// A batch that gathers more extents than this is refused before anything is copied.
pub fn check_gathered_extents(count: usize) -> Result<()> {
    const EXTENTS_MAX: usize = 100_000;
    match count {
        ..=EXTENTS_MAX => Ok(()),
        _ => Err(invalid(format!(
            "the batch's sources are in more than {EXTENTS_MAX} extents, the limit; join fewer at a time"
        ))),
    }
}
