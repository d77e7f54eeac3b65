//! The error for a command that was called wrongly.

/// A mistake in the arguments that the parser could not see. It gives exit status 2.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Usage(pub String);
