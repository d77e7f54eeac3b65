//! Memory for messages that must be held whole, and taking it back from clients that stall.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep};

use crate::{Error, ErrorKind};

/// How long a client may hold a lease that others wait for, without moving any bytes.
const LEASE_GRACE: Duration = Duration::from_secs(5);
const LEASE_AWAITED_MAX: Duration = Duration::from_secs(60);
/// The mean rate, after the grace, below which such a client counts as stalled too.
const LEASE_BYTES_PER_SECOND_MIN: f64 = 64.0 * 1024.0;

/// Bytes that streams borrow.
///
/// The stream that has waited longest and the one that came last take turns. So none waits for
/// ever, and a newcomer need not wait until each of a crowd of stalled clients has had its lease
/// and lost it.
#[derive(Clone)]
pub(crate) struct Pool {
    queue: Arc<Mutex<Queue>>,
    bytes_max: usize,
    pause_max: Duration,
}

#[derive(Default)]
struct Queue {
    free_bytes: usize,
    /// By ticket, which is the order of arrival.
    waiters: BTreeMap<u64, Waiter>,
    last_ticket: u64,
    is_turn_of_newest: bool,
}

struct Waiter {
    bytes: usize,
    granted: oneshot::Sender<()>,
}

pub(crate) struct Lease {
    pool: Pool,
    ticket: u64,
    bytes: usize,
    since: Instant,
}

impl Pool {
    pub fn new(bytes: usize) -> Self {
        let queue = Queue {
            free_bytes: bytes,
            ..Queue::default()
        };
        Self {
            queue: Arc::new(Mutex::new(queue)),
            bytes_max: bytes,
            pause_max: LEASE_GRACE,
        }
    }

    /// Sets the longest pause that a client may make while others wait.
    pub fn pause_max(mut self, pause: Duration) -> Self {
        self.pause_max = pause;
        self
    }

    /// A lease that is larger than the pool takes all of it.
    pub async fn lease(&self, bytes: usize) -> Lease {
        let bytes = bytes.min(self.bytes_max);
        let (granted, grant) = oneshot::channel();
        let ticket = self.queue.lock().join(Waiter { bytes, granted });
        // Made before the wait, so that a stream that gives up leaves the queue.
        let mut lease = Lease {
            pool: self.clone(),
            ticket,
            bytes,
            since: Instant::now(),
        };
        grant.await.expect("only its own lease withdraws a waiter");
        lease.since = Instant::now();
        lease
    }

    fn is_awaited(&self) -> bool {
        !self.queue.lock().waiters.is_empty()
    }
}

impl Queue {
    fn join(&mut self, waiter: Waiter) -> u64 {
        self.last_ticket += 1;
        self.waiters.insert(self.last_ticket, waiter);
        self.grant();
        self.last_ticket
    }

    /// Serves waiters until the one whose turn it is does not fit.
    fn grant(&mut self) {
        loop {
            let next = match self.is_turn_of_newest {
                true => self.waiters.last_entry(),
                false => self.waiters.first_entry(),
            };
            let Some(next) = next.filter(|next| next.get().bytes <= self.free_bytes) else {
                return;
            };
            let waiter = next.remove();
            self.free_bytes -= waiter.bytes;
            self.is_turn_of_newest = !self.is_turn_of_newest && !self.waiters.is_empty();
            let _ = waiter.granted.send(());
        }
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut queue = self.pool.queue.lock();
        if queue.waiters.remove(&self.ticket).is_none() {
            queue.free_bytes += self.bytes;
        }
        queue.grant();
    }
}

/// How long the slowest client that is not stalled takes to move so many bytes.
fn time_for(bytes: usize) -> Duration {
    LEASE_GRACE + Duration::from_secs_f64(bytes as f64 / LEASE_BYTES_PER_SECOND_MIN)
}

impl Lease {
    /// Gives back what a finished reply of this length does not need. The time that its client
    /// has to take it starts now.
    pub fn keep_for_reply(&mut self, length: usize) {
        let spare_bytes = self.bytes.saturating_sub(length);
        self.bytes -= spare_bytes;
        self.since = Instant::now();
        let mut queue = self.pool.queue.lock();
        queue.free_bytes += spare_bytes;
        queue.grant();
    }

    /// Resolves once others have waited for a long time, however busy the holder is.
    pub async fn outstayed(&self) -> Error {
        let mut waited = Duration::ZERO;
        while waited < LEASE_AWAITED_MAX {
            sleep(LEASE_GRACE).await;
            waited = if self.pool.is_awaited() {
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
        let allowed = time_for(moved_bytes).saturating_sub(self.since.elapsed());
        self.awaited_after(allowed.min(self.pool.pause_max)).await
    }

    /// Whether the holder has had its turn, and others wait.
    #[cfg(feature = "cluster")]
    pub fn has_had_its_turn(&self) -> bool {
        self.since.elapsed() > LEASE_GRACE && self.pool.is_awaited()
    }

    /// Resolves once the `allowed` time has passed, and others wait.
    pub async fn awaited_after(&self, allowed: Duration) -> Error {
        sleep(allowed).await;
        while !self.pool.is_awaited() {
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
    async fn the_oldest_and_the_newest_waiter_take_turns_and_one_that_gives_up_costs_nothing() {
        let pool = Pool::new(10);
        let held = pool.lease(10).await;
        assert!(timeout(HOUR, pool.lease(10)).await.is_err());
        let order = Mutex::new(Vec::new());
        let waiters = (0..5).map(async |number| {
            let _lease = pool.lease(10).await;
            order.lock().push(number);
        });
        tokio::join!(biased; futures::future::join_all(waiters), async { drop(held) });
        assert_eq!(*order.lock(), [0, 4, 1, 3, 2]);
        assert_eq!(pool.queue.lock().free_bytes, 10);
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
