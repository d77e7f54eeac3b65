//! Staggering the starts of drives.

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::device::START_SPACING;

/// Lines up the starts of all of a store's drives.
#[derive(Default)]
pub(super) struct StartLine(Mutex<Option<Instant>>);

impl StartLine {
    /// The turn that was given out last.
    pub fn last_turn(&self) -> Option<Instant> {
        *self.0.lock()
    }

    /// When the next drive may start.
    pub fn take_turn(&self) -> Instant {
        let mut last = self.0.lock();
        let earliest = last.map(|last| last + START_SPACING);
        *last.insert(earliest.into_iter().fold(Instant::now(), Instant::max))
    }
}
