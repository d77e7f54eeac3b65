//! Starting the store's clock, and saving it.

use std::time::Duration;

use super::state::Engine;
use crate::Clocks;
use crate::api::clock::from_micros;

/// A write asks for a checkpoint if the clock was last saved this long ago. So a crash sets the
/// clock back to at most this long before the last write.
const UNSAVED_MAX: Duration = Duration::from_secs(3600);

impl Engine {
    /// Starts the clock at what a root has saved. A pool whose roots have no clock yet starts it at
    /// its newest write, unless the host's time is earlier.
    pub fn start_clock(&self, saved_micros: Option<u64>) {
        let clock = &self.config.clock;
        let newest_write = || {
            let chunks = self.index.recent_chunks();
            let newest = chunks.map(|chunk| chunk.decode().modified_micros).max();
            newest.map(|micros| from_micros(micros).min(clock.host()))
        };
        let start = saved_micros.map(from_micros).or_else(newest_write);
        clock.set(start.unwrap_or_else(|| clock.host()));
    }

    pub(super) fn clock_is_due_for_saving(&self) -> bool {
        let checkpoints = &self.checkpoints;
        checkpoints.entry_bytes_since > 0
            && (checkpoints.started_at).is_some_and(|at| at.elapsed() >= UNSAVED_MAX)
    }

    /// Both clocks, if the pool holds S3's records. Nothing else depends on the store's clock.
    pub(super) fn clocks_in_use(&self) -> Option<Clocks> {
        let has_records = self.index.totals().private_chunks > 0;
        has_records.then(|| self.config.clock.read())
    }
}
