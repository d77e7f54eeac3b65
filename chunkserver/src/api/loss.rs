//! The guard that a call passes before it gives data up.

use std::fmt::Display;

use super::{Error, ErrorKind, Result};

/// What a call does if it finds that it would give data up.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum OnLoss {
    /// Changes nothing, and fails with an error that says what would be lost.
    /// [`Error::needs_accept_loss`] is true of that error.
    #[default]
    Refuse,
    /// Goes ahead.
    Accept,
}

impl OnLoss {
    /// `Accept` if `accept_loss` is true, and else `Refuse`.
    pub fn accept_if(accept_loss: bool) -> Self {
        if accept_loss {
            Self::Accept
        } else {
            Self::Refuse
        }
    }

    /// Lets a call go ahead that is about to give data up, or refuses it.
    ///
    /// `cost` is a sentence such as "failing drive 3 would give up 19 chunks", and `instead` is a
    /// way that loses nothing, such as "bring the drive back".
    pub(crate) fn permit(self, cost: impl Display, instead: impl Display) -> Result<()> {
        if self == Self::Accept {
            tracing::warn!("a loss is accepted: {cost}");
            return Ok(());
        }
        let message =
            format!("{cost}. Nothing was changed; {instead}, or repeat this with --accept-loss");
        Err(Error::new(ErrorKind::ConditionFailed, message).needing_accept_loss(true))
    }
}
