//! The one error type of the store and the client.

/// The result of a store or client call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// A failure: a kind for programs, and a message that names the thing, the cause and the way out.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// Makes an error.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        Self { kind, message }
    }

    /// What went wrong, for a program to act on.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A bad key, frame, stripe or option, or a limit exceeded.
    InvalidArgument,
    /// No such key or drive.
    NotFound,
    /// The offset lies past the end of the chunk.
    OutOfRange,
    /// A version or length condition was not met, or the pool's state rules the request out.
    ConditionFailed,
    /// The pool or its index is full, or the filesystem under emulated drives is.
    PoolFull,
    /// Too few drives, no connection, or shutting down. A write may or may not have happened.
    Unavailable,
    /// A stalled upload or download held up cleaning, or memory, and was ended. Start it again.
    Aborted,
    /// Bytes were damaged on their way. Send or fetch them again.
    CorruptInTransit,
    /// Stored data is beyond repair.
    DataLoss,
    /// A buffered write was lost before it became durable.
    BufferedWriteLost,
    /// A drive is in use, belongs to another pool or holds other data.
    DriveRefused,
    /// The drives were written by a newer release.
    NewerFormat,
    /// A drive or file failed a request.
    Io,
    /// The token is missing or unknown.
    Unauthenticated,
    /// The token's role does not allow the request.
    PermissionDenied,
}
