//! Errors that several parts of the store return.

use crate::{DriveId, Error, ErrorKind};

pub fn invalid(message: String) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

pub fn closed() -> Error {
    Error::new(ErrorKind::Unavailable, "the store is shutting down")
}

/// What every call gets after a panic. A write that was under way may yet be replayed.
pub fn panicked(cause: &str) -> Error {
    let message =
        format!("the store has stopped after a panic ({cause}); close it and open it again");
    Error::new(ErrorKind::Unavailable, message)
}

/// The pool's present state does not allow what was asked.
pub fn ruled_out(message: String) -> Error {
    Error::new(ErrorKind::ConditionFailed, message)
}

pub fn no_such_key(key: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no chunk {key:?}"))
}

pub fn no_such_drive(id: DriveId) -> Error {
    Error::new(
        ErrorKind::NotFound,
        format!("the pool has no drive {id}; status lists the ids"),
    )
}
