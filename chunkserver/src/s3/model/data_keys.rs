//! Finding the data key of an encrypted chunk in its record.

use super::names::{describe, part_number};
use super::parts::Part;
use crate::s3::cipher::{DataKey, Envelope, PartEnvelope, WrappingKey, frames};
use crate::{ChunkInfo, Error, ErrorKind, Result};

/// The envelope of an encrypted version or upload, and the key that has sealed it.
#[derive(Clone)]
pub struct Unlocked {
    pub envelope: Envelope,
    pub key: WrappingKey,
}

impl Unlocked {
    /// What the record of a part of this upload holds.
    pub fn wrap_part(&self, key: &DataKey, number: u32) -> PartEnvelope {
        self.key.wrap_part(key, &self.envelope, number)
    }

    /// The data key of a version that was put whole, and lies in `chunk`.
    pub fn object_key(&self, chunk: &ChunkInfo) -> Result<DataKey> {
        check(self.key.unwrap_object(&self.envelope), chunk)
    }

    /// The data key of the part in `chunk`, if that was sent under its number to this upload.
    pub fn part_key(&self, chunk: &ChunkInfo) -> Result<DataKey> {
        let part = Part::of(chunk.clone()).ok();
        let part = part.and_then(|part| part.value.encryption);
        let number = part_number(&chunk.key);
        let key = part.and_then(|part| self.key.unwrap_part(&part, &self.envelope, number));
        check(key, chunk)
    }
}

fn check(key: Option<DataKey>, chunk: &ChunkInfo) -> Result<DataKey> {
    let cause = match key {
        Some(key) if frames::stored_length(key.size) == chunk.length => return Ok(key),
        Some(_) => "it does not have the length that it was encrypted with",
        None => "its record does not hold its data key",
    };
    let message = format!("{} cannot be decrypted: {cause}", describe(&chunk.key));
    Err(Error::new(ErrorKind::DataLoss, message))
}
