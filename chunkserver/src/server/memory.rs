//! Keeps what the network layer holds within a fifth of the store's budget.
//!
//! | Share of the budget | Holds | Bounded by |
//! |---|---|---|
//! | 1/10 | bytes that are received and not yet taken, or queued and not yet sent | [`Windows`] |
//! | 1/16 | stripes, which can be verified only whole | a [`Pool`] |
//! | 1/64 | listings on their way out | a [`Pool`] |
//! | 1/64 | large batches and their replies | a [`Pool`] |
//!
//! Data frames need no pool: they pass through in both directions without being assembled.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use tokio::sync::{Semaphore, SemaphorePermit, watch};
use tokio::time::{Instant, sleep};

use crate::wire::chunk::LISTING_BYTES_MAX;
use crate::{Error, ErrorKind};

/// The stream windows to choose from. A window that shrinks does not take back what has already
/// been sent, so each size but the last has its own quarter of the memory.
const WINDOWS_BYTES: [u32; 5] = [2 << 20, 512 << 10, 128 << 10, 32 << 10, 16 << 10];
const WINDOW_GROWTH_INTERVAL: Duration = Duration::from_millis(250);

/// How long a client may hold a lease that others wait for, without moving any bytes.
const LEASE_GRACE: Duration = Duration::from_secs(5);
const LEASE_AWAITED_MAX: Duration = Duration::from_secs(60);
/// The mean rate, after the grace, below which such a client counts as stalled too.
const LEASE_BYTES_PER_SECOND_MIN: f64 = 64.0 * 1024.0;

pub(super) struct Memory {
    pub windows: Arc<Windows>,
    pub stripes: Pool,
    pub listings: Pool,
    pub batches: Pool,
}

impl Memory {
    pub fn new(budget_bytes: u64, message_bytes_max: usize) -> Self {
        let budget = budget_bytes.min(1 << 40) as usize;
        Self {
            windows: Arc::new(Windows::new(budget / 10)),
            stripes: Pool::new((budget / 16).max(message_bytes_max)),
            listings: Pool::new((budget / 64).max(2 * LISTING_BYTES_MAX)),
            batches: Pool::new(budget / 64),
        }
    }
}

/// Sizes the HTTP/2 window of every stream by how many streams and connections there are.
pub(super) struct Windows {
    pub bytes_max: usize,
    seats: AtomicUsize,
    seats_peak: AtomicUsize,
    window: watch::Sender<u32>,
}

/// Counts one stream or connection.
pub(super) struct Seat(Arc<Windows>);

impl Windows {
    fn new(bytes_max: usize) -> Self {
        Self {
            bytes_max,
            seats: AtomicUsize::new(0),
            seats_peak: AtomicUsize::new(0),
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
    pub fn seat(self: &Arc<Self>) -> Seat {
        let seats = self.seats.fetch_add(1, Ordering::Relaxed) + 1;
        self.seats_peak.fetch_max(seats, Ordering::Relaxed);
        let fitting = self.fitting(seats);
        if fitting < self.current() {
            self.window.send_modify(|size| *size = fitting.min(*size));
        }
        Seat(self.clone())
    }

    /// Lets the windows grow back, late enough that they do not flap. Never returns.
    pub async fn regrow(&self) {
        loop {
            sleep(WINDOW_GROWTH_INTERVAL).await;
            self.window.send_if_modified(|size| {
                let seats = self.seats.load(Ordering::Relaxed);
                let peak = self.seats_peak.swap(seats, Ordering::Relaxed);
                let fitting = self.fitting(peak.max(seats));
                std::mem::replace(size, fitting) != fitting
            });
        }
    }

    fn fitting(&self, seats: usize) -> u32 {
        let [larger @ .., smallest] = WINDOWS_BYTES;
        let fits = |size: &u32| *size as usize * seats <= self.bytes_max / larger.len();
        larger.into_iter().find(fits).unwrap_or(smallest)
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.0.seats.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Bytes that streams borrow, first come first served.
pub(super) struct Pool {
    bytes: Semaphore,
    bytes_max: usize,
    /// Has a receiver for each stream that waits.
    waiters: watch::Sender<()>,
}

pub(super) struct Lease<'a> {
    pool: &'a Pool,
    _bytes: SemaphorePermit<'a>,
    since: Instant,
}

impl Pool {
    fn new(bytes: usize) -> Self {
        Self {
            bytes: Semaphore::new(bytes),
            bytes_max: bytes,
            waiters: watch::Sender::new(()),
        }
    }

    /// A lease that is larger than the pool takes all of it.
    pub async fn lease(&self, bytes: usize) -> Lease<'_> {
        let _waiting = self.waiters.subscribe();
        let permit = self
            .bytes
            .acquire_many(bytes.min(self.bytes_max) as u32)
            .await;
        Lease {
            pool: self,
            _bytes: permit.expect("the semaphore is never closed"),
            since: Instant::now(),
        }
    }
}

impl Lease<'_> {
    /// Resolves once others have waited for a long time, however busy the holder is.
    pub async fn outstayed(&self) -> Error {
        let mut waited = Duration::ZERO;
        while waited < LEASE_AWAITED_MAX {
            sleep(LEASE_GRACE).await;
            let is_awaited = self.pool.waiters.receiver_count() > 0;
            waited = if is_awaited {
                waited + LEASE_GRACE
            } else {
                Duration::ZERO
            };
        }
        let message = "the upload kept the memory of a large batch from others for a minute; \
                       upload to a temporary key, and rename that in the batch";
        Error::new(ErrorKind::Aborted, message)
    }

    /// To be raced against a wait for the client, which has moved `moved_bytes` under this lease.
    /// Resolves once the client is too slow while others wait.
    pub async fn forfeited(&self, moved_bytes: usize) -> Error {
        let earned = Duration::from_secs_f64(moved_bytes as f64 / LEASE_BYTES_PER_SECOND_MIN);
        let allowed = (LEASE_GRACE + earned).saturating_sub(self.since.elapsed());
        sleep(allowed.min(LEASE_GRACE)).await;
        while self.pool.waiters.receiver_count() == 0 {
            sleep(LEASE_GRACE / 20).await;
        }
        let message = "the stream stalled within a message while others waited for its memory; \
                       start it again";
        Error::new(ErrorKind::Aborted, message)
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::timeout;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test(start_paused = true)]
    async fn streams_that_each_fill_the_window_they_met_stay_within_the_share() {
        let windows = Arc::new(Windows::new((1 << 30) / 10));
        let mut held_bytes = 0;
        let mut seats = Vec::new();
        for _ in 0..2000 {
            seats.push(windows.seat());
            held_bytes += windows.current() as usize;
        }
        assert!(held_bytes <= windows.bytes_max, "{held_bytes}");

        seats.truncate(8);
        assert_eq!(windows.current(), 16 << 10);
        let _ = timeout(WINDOW_GROWTH_INTERVAL * 3, windows.regrow()).await;
        assert_eq!(windows.current(), 2 << 20);
    }

    #[tokio::test(start_paused = true)]
    async fn stalled_lease_is_forfeited_only_when_another_stream_waits() {
        let pool = Pool::new(10);
        let lease = pool.lease(10).await;
        assert!(timeout(HOUR, lease.forfeited(0)).await.is_err());
        tokio::select! {
            error = lease.forfeited(0) => assert_eq!(error.kind(), ErrorKind::Aborted),
            _ = timeout(HOUR, pool.lease(1)) => panic!("the lease was kept"),
        }
    }
}
