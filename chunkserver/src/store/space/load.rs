//! How busy clients keep the drives.

use std::time::Duration;

use tokio::time::Instant;

use crate::store::drives::Drives;

/// Long enough to span several bursts of writes.
const BUSY_WINDOW: Duration = Duration::from_secs(1);
/// A window this long was mostly a pause, and says nothing about the burst that ends it.
const STALE_WINDOW: Duration = Duration::from_secs(10);

/// The share of the drives' time that clients took in the last window.
pub(super) struct BusyShare {
    share: f64,
    window_start: Instant,
    /// All drives' time for clients, at that start.
    spent: Duration,
}

impl BusyShare {
    /// The drives count as busy until they have been watched for a window.
    pub fn new() -> Self {
        Self {
            share: 1.0,
            window_start: Instant::now(),
            spent: Duration::ZERO,
        }
    }

    pub fn of(&mut self, drives: &Drives) -> f64 {
        let window = self.window_start.elapsed();
        if window >= BUSY_WINDOW {
            let spent: Duration = drives.iter().map(|d| d.counters().for_clients).sum();
            let each = spent.saturating_sub(self.spent) / drives.count() as u32;
            *self = Self {
                share: match window < STALE_WINDOW {
                    true => each.div_duration_f64(window).min(1.0),
                    false => 1.0,
                },
                window_start: Instant::now(),
                spent,
            };
        }
        self.share
    }
}
