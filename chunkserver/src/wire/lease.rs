//! Memory for messages that must be held whole, and taking it back from clients that stall.

use std::sync::Arc;
use std::time::Duration;

use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::time::{Instant, sleep};

use crate::{Error, ErrorKind};

/// How long a client may hold a lease that others wait for, without moving any bytes.
const LEASE_GRACE: Duration = Duration::from_secs(5);
const LEASE_AWAITED_MAX: Duration = Duration::from_secs(60);
/// The mean rate, after the grace, below which such a client counts as stalled too.
const LEASE_BYTES_PER_SECOND_MIN: f64 = 64.0 * 1024.0;

/// Bytes that streams borrow, first come first served.
#[derive(Clone)]
pub(crate) struct Pool {
    bytes: Arc<Semaphore>,
    bytes_max: usize,
    /// Has a receiver for each stream that waits.
    waiters: watch::Sender<()>,
}

pub(crate) struct Lease {
    pool: Pool,
    _bytes: OwnedSemaphorePermit,
    since: Instant,
}

impl Pool {
    pub fn new(bytes: usize) -> Self {
        Self {
            bytes: Arc::new(Semaphore::new(bytes)),
            bytes_max: bytes,
            waiters: watch::Sender::new(()),
        }
    }

    /// A lease that is larger than the pool takes all of it.
    pub async fn lease(&self, bytes: usize) -> Lease {
        let _waiting = self.waiters.subscribe();
        let permit = self
            .bytes
            .clone()
            .acquire_many_owned(bytes.min(self.bytes_max) as u32)
            .await;
        Lease {
            pool: self.clone(),
            _bytes: permit.expect("the semaphore is never closed"),
            since: Instant::now(),
        }
    }
}

/// How long the slowest client that is not stalled takes to move so many bytes.
fn time_for(bytes: usize) -> Duration {
    LEASE_GRACE + Duration::from_secs_f64(bytes as f64 / LEASE_BYTES_PER_SECOND_MIN)
}

impl Lease {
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
        let allowed = time_for(moved_bytes).saturating_sub(self.since.elapsed());
        self.awaited_after(allowed.min(LEASE_GRACE)).await
    }

    /// Resolves once a client should have moved `length` bytes from now on, and others wait.
    #[cfg(feature = "s3")]
    pub async fn overdue(&self, length: usize) -> Error {
        self.awaited_after(time_for(length)).await
    }

    /// Whether the holder has had its turn, and others wait.
    #[cfg(feature = "cluster")]
    pub fn has_had_its_turn(&self) -> bool {
        self.since.elapsed() > LEASE_GRACE && self.pool.waiters.receiver_count() > 0
    }

    /// Resolves once the `allowed` time has passed, and others wait.
    pub async fn awaited_after(&self, allowed: Duration) -> Error {
        sleep(allowed).await;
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
