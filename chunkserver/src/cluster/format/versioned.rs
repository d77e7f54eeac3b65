//! The version that each stored record carries.
//!
//! A record from a later release may hold something that this one would drop at the next save, or
//! would misread. So it is refused.

use prost::Message;

use crate::{Error, ErrorKind, Result};

/// The version that this release writes. A record without one is of version 1.
pub const VERSION: u32 = 1;

pub trait Versioned: Message + Default {
    fn version(&self) -> u32;
}

pub fn newer(what: &str) -> Error {
    let message = format!("{what} was written by a newer release; upgrade chunkserver");
    Error::new(ErrorKind::NewerFormat, message)
}

pub fn damaged(what: &str) -> Error {
    Error::new(ErrorKind::DataLoss, format!("{what} is damaged"))
}

/// `what` names the record for an error.
pub fn decode<R: Versioned>(bytes: &[u8], what: impl Fn() -> String) -> Result<R> {
    let record = R::decode(bytes).map_err(|error| damaged(&what()).caused_by(error))?;
    // The decoder passes over fields that it does not know, and the length shows them.
    if record.version() > VERSION || record.encoded_len() != bytes.len() {
        return Err(newer(&what()));
    }
    Ok(record)
}
