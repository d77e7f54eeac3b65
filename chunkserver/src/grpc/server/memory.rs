//! Keeps what the network layer holds within a fifth of the store's budget.
//!
//! | Share of the budget | Holds | Bounded by |
//! |---|---|---|
//! | 1/10 | bytes that are received and not yet taken, or queued and not yet sent | [`Windows`] |
//! | 1/16 | stripes, signed chunks and XML, which can be verified only whole | a [`Budget`] |
//! | 1/64 | listings on their way out | a [`Budget`] |
//! | 1/64 | large batches, decoded XML, and their replies | a [`Budget`] |
//!
//! Data frames need no budget: they pass through in both directions without being assembled.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::watch;
use tokio::time::sleep;

use crate::runtime::memory::Budget;
use crate::runtime::sizes::LISTING_BYTES_MAX;

/// The stream windows to choose from. A window that shrinks does not take back what has already
/// been sent, so each size but the last has its own quarter of the memory.
const WINDOWS_BYTES: [u32; 5] = [2 << 20, 512 << 10, 128 << 10, 32 << 10, 16 << 10];
const WINDOW_GROWTH_INTERVAL: Duration = Duration::from_millis(250);

pub(crate) struct Memory {
    pub windows: Arc<Windows>,
    pub stripes: Budget,
    pub listings: Budget,
    pub batches: Budget,
}

impl Memory {
    pub fn new(budget_bytes: u64, message_bytes_max: usize) -> Self {
        let budget = budget_bytes.min(1 << 40) as usize;
        Self {
            windows: Arc::new(Windows::new(budget / 10)),
            stripes: Budget::for_streams((budget / 16).max(message_bytes_max)),
            listings: Budget::for_streams((budget / 64).max(2 * LISTING_BYTES_MAX)),
            batches: Budget::for_streams(budget / 64),
        }
    }
}

/// Sizes the HTTP/2 window of every stream by how many streams and connections there are.
pub(crate) struct Windows {
    pub bytes_max: usize,
    shares: AtomicUsize,
    shares_peak: AtomicUsize,
    window: watch::Sender<u32>,
}

/// Counts one stream or connection among those that divide the windows' memory.
pub(crate) struct WindowShare(Arc<Windows>);

impl Windows {
    fn new(bytes_max: usize) -> Self {
        Self {
            bytes_max,
            shares: AtomicUsize::new(0),
            shares_peak: AtomicUsize::new(0),
            window: watch::Sender::new(WINDOWS_BYTES[0]),
        }
    }

    pub fn current(&self) -> u32 {
        *self.window.borrow()
    }

    pub fn subscribe(&self) -> watch::Receiver<u32> {
        self.window.subscribe()
    }

    /// Shrinks the windows at once if the newcomer calls for it.
    pub fn share(self: &Arc<Self>) -> WindowShare {
        let shares = self.shares.fetch_add(1, Ordering::Relaxed) + 1;
        self.shares_peak.fetch_max(shares, Ordering::Relaxed);
        let fitting = self.fitting(shares);
        if fitting < self.current() {
            self.window.send_modify(|size| *size = fitting.min(*size));
        }
        WindowShare(self.clone())
    }

    /// Lets the windows grow back, late enough that they do not flap. Never returns.
    pub async fn regrow(&self) {
        loop {
            sleep(WINDOW_GROWTH_INTERVAL).await;
            self.window.send_if_modified(|size| {
                let shares = self.shares.load(Ordering::Relaxed);
                let peak = self.shares_peak.swap(shares, Ordering::Relaxed);
                let fitting = self.fitting(peak.max(shares));
                std::mem::replace(size, fitting) != fitting
            });
        }
    }

    fn fitting(&self, shares: usize) -> u32 {
        let [larger @ .., smallest] = WINDOWS_BYTES;
        let fits = |size: &u32| *size as usize * shares <= self.bytes_max / larger.len();
        larger.into_iter().find(fits).unwrap_or(smallest)
    }
}

impl Drop for WindowShare {
    fn drop(&mut self) {
        self.0.shares.fetch_sub(1, Ordering::Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn streams_that_each_fill_the_window_they_met_stay_within_the_share() {
        let windows = Arc::new(Windows::new((1 << 30) / 10));
        let mut held_bytes = 0;
        let mut shares = Vec::new();
        for _ in 0..2000 {
            shares.push(windows.share());
            held_bytes += windows.current() as usize;
        }
        assert!(held_bytes <= windows.bytes_max, "{held_bytes}");

        shares.truncate(8);
        assert_eq!(windows.current(), 16 << 10);
        let _ = timeout(WINDOW_GROWTH_INTERVAL * 3, windows.regrow()).await;
        assert_eq!(windows.current(), 2 << 20);
    }
}
