//! Memory for clients' streams, and taking it back from those that stall.

use std::sync::Arc;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::memory::{Budget, Permit, Use};
use crate::{Error, ErrorKind};

/// How long a client may hold memory that others wait for, without moving any bytes.
const GRACE: Duration = Duration::from_secs(5);
/// The same for a client that leaves a listing unread.
const READER_PAUSE_MAX: Duration = Duration::from_secs(2);
const AWAITED_MAX: Duration = Duration::from_secs(60);
/// The mean rate, after the grace, below which a client counts as stalled too.
const BYTES_PER_SECOND_MIN: f64 = 64.0 * 1024.0;

impl Budget {
    pub fn for_streams(bytes: usize) -> Self {
        Self::new(bytes as u64, Arc::default())
    }

    /// A request that is larger than the budget takes all of it.
    pub async fn take_for_stream(&self, bytes: usize) -> Permit {
        let bytes = self.cap(Use::Stream).min(bytes as u64);
        self.take(Use::Stream, bytes, self.ticket()).await
    }
}

/// How long the slowest client that is not stalled takes to move so many bytes.
fn time_for(bytes: usize) -> Duration {
    GRACE + Duration::from_secs_f64(bytes as f64 / BYTES_PER_SECOND_MIN)
}

impl Permit {
    /// Gives back what a finished reply of this length does not need. The time that its client
    /// has to take it starts now.
    pub fn keep_for_reply(&mut self, length: usize) {
        drop(self.split(self.bytes().saturating_sub(length as u64)));
        self.restart_clock();
    }

    /// The time that the holder has to use its memory starts now.
    pub fn restart_clock(&mut self) {
        self.since = Instant::now();
    }

    /// Resolves once others have waited for a long time, however busy the holder is.
    pub async fn outstayed(&self) -> Error {
        let mut waited = Duration::ZERO;
        while waited < AWAITED_MAX {
            sleep(GRACE).await;
            waited = if self.is_awaited() {
                waited + GRACE
            } else {
                Duration::ZERO
            };
        }
        let message = "the upload kept the memory of a large batch from others for a minute; \
                       upload to a temporary key, and rename that in the batch";
        Error::new(ErrorKind::Aborted, message)
    }

    /// To be raced against a wait for the client, which has moved `moved_bytes` under this permit.
    /// Resolves once the client is too slow while others wait.
    pub async fn forfeited(&self, moved_bytes: usize) -> Error {
        self.awaited_after(self.time_left(moved_bytes).min(GRACE))
            .await
    }

    /// Like [`forfeited`](Self::forfeited), for a reply that is ready. Its client may pause less.
    pub async fn forfeited_by_reader(&self, moved_bytes: usize) -> Error {
        self.awaited_after(self.time_left(moved_bytes).min(READER_PAUSE_MAX))
            .await
    }

    fn time_left(&self, moved_bytes: usize) -> Duration {
        time_for(moved_bytes).saturating_sub(self.since.elapsed())
    }

    /// Whether the holder has had its turn, and others wait.
    #[cfg(feature = "cluster")]
    pub fn has_had_its_turn(&self) -> bool {
        self.since.elapsed() > GRACE && self.is_awaited()
    }

    /// Resolves once the `allowed` time has passed, and others wait.
    pub async fn awaited_after(&self, allowed: Duration) -> Error {
        sleep(allowed).await;
        while !self.is_awaited() {
            sleep(GRACE / 20).await;
        }
        let message = "the stream stalled within a message while others waited for its memory; \
                       start it again";
        Error::new(ErrorKind::Aborted, message)
    }
}

#[cfg(test)]
mod tests {
    use parking_lot::Mutex;
    use tokio::time::timeout;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    #[tokio::test(start_paused = true)]
    async fn the_oldest_and_the_newest_waiter_take_turns_and_one_that_gives_up_costs_nothing() {
        let budget = Budget::for_streams(10);
        let held = budget.take_for_stream(10).await;
        assert!(timeout(HOUR, budget.take_for_stream(10)).await.is_err());
        let order = Mutex::new(Vec::new());
        let waiters = (0..5).map(async |number| {
            let _permit = budget.take_for_stream(10).await;
            order.lock().push(number);
        });
        tokio::join!(biased; futures::future::join_all(waiters), async { drop(held) });
        assert_eq!(*order.lock(), [0, 4, 1, 3, 2]);
        assert_eq!(budget.used_in_all(), 0);
    }

    #[tokio::test(start_paused = true)]
    async fn stalled_permit_is_forfeited_only_when_another_stream_waits() {
        let budget = Budget::for_streams(10);
        let permit = budget.take_for_stream(10).await;
        assert!(timeout(HOUR, permit.forfeited(0)).await.is_err());
        tokio::select! {
            error = permit.forfeited(0) => assert_eq!(error.kind(), ErrorKind::Aborted),
            _ = timeout(HOUR, budget.take_for_stream(1)) => panic!("the permit was kept"),
        }
    }
}
