//! The one error type of the store and the client.

use std::fmt;
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

/// The result of a store or client call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

type Cause = Box<dyn std::error::Error + Send + Sync>;

/// A failure: a kind for programs, and a message that names the thing, the cause and the way out.
///
/// The message is complete by itself. If an error of the system or of a library caused the
/// failure, [`source`](std::error::Error::source) gives that error too.
#[derive(Clone, Debug)]
pub struct Error {
    kind: ErrorKind,
    message: String,
    operation: Option<usize>,
    needs_accept_loss: bool,
    /// It is only ever read, so a panic cannot leave it half changed.
    source: Option<Arc<AssertUnwindSafe<Cause>>>,
}

impl Error {
    /// Makes an error.
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        Self {
            kind,
            message: message.into(),
            operation: None,
            needs_accept_loss: false,
            source: None,
        }
    }

    /// What went wrong, for a program to act on.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The operation that made a [`Batch`](crate::Batch) fail, counted from 0.
    pub fn operation(&self) -> Option<usize> {
        self.operation
    }

    /// Whether the call was refused only because it would give data up. The message says what, and
    /// [`OnLoss::Accept`](crate::OnLoss::Accept) lets the call go ahead. The kind is `ConditionFailed`.
    pub fn needs_accept_loss(&self) -> bool {
        self.needs_accept_loss
    }

    pub(crate) fn needing_accept_loss(mut self, needs_accept_loss: bool) -> Self {
        self.needs_accept_loss = needs_accept_loss;
        self
    }

    pub(crate) fn caused_by(mut self, source: impl Into<Cause>) -> Self {
        self.source = Some(Arc::new(AssertUnwindSafe(source.into())));
        self
    }

    pub(crate) fn in_operation(self, operation: Option<usize>) -> Self {
        Self { operation, ..self }
    }

    /// The same failure, of another kind.
    pub(crate) fn with_kind(self, kind: ErrorKind) -> Self {
        Self { kind, ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(index) = self.operation {
            write!(f, "operation {index} of the batch: ")?;
        }
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        self.source.as_ref().map(|source| &*source.0 as _)
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidArgument, message)
}

/// The present state does not allow what was asked.
pub(crate) fn ruled_out(message: String) -> Error {
    Error::new(ErrorKind::ConditionFailed, message)
}

pub(crate) fn no_such_key(key: &str) -> Error {
    Error::new(ErrorKind::NotFound, format!("there is no chunk {key:?}"))
}

/// The kinds of [`Error`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// A bad key, frame, stripe or option, or a limit exceeded.
    InvalidArgument,
    /// No such key or drive.
    NotFound,
    /// An offset or a range lies past the end of the chunk.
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
