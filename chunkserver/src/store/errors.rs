//! Errors that several parts of the store return.

pub(super) use crate::api::{invalid, no_such_key, ruled_out};
use crate::{DriveId, Error, ErrorKind};

pub fn closed() -> Error {
    Error::new(ErrorKind::Unavailable, "the store is shutting down")
}

/// What every call gets after a panic. A write that was under way may yet be replayed.
pub fn panicked(cause: &str) -> Error {
    let message =
        format!("the store has stopped after a panic ({cause}); close it and open it again");
    Error::new(ErrorKind::Unavailable, message)
}

pub fn no_such_drive(id: DriveId) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("the pool has no drive {id}; status lists the ids"),
    )
}
