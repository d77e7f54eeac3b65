//! The tokens of buffered writes that a client has yet to flush.

use std::collections::BTreeSet;

use parking_lot::Mutex;

use crate::Error;

const TOKENS_PER_CALL_MAX: usize = 1024;

/// The buffered writes of a client and its clones.
#[derive(Default)]
pub(super) struct Buffered {
    pub state: Mutex<State>,
    /// Held by the one write that flushes old tokens.
    pub trimming: tokio::sync::Mutex<()>,
}

#[derive(Default)]
pub(super) struct State {
    pub has_written: bool,
    /// Those whose outcome is not known yet.
    pub tokens: BTreeSet<u64>,
    /// A loss among the tokens that were dropped for lack of room.
    pub loss: Option<Error>,
}

impl Buffered {
    pub fn oldest_up_to(&self, last: u64) -> Vec<u64> {
        let state = self.state.lock();
        let tokens = state.tokens.range(..=last);
        tokens.take(TOKENS_PER_CALL_MAX).copied().collect()
    }

    pub fn forget(&self, tokens: &[u64]) {
        let mut state = self.state.lock();
        for token in tokens {
            state.tokens.remove(token);
        }
    }
}
