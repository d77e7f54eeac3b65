//! What a connection is doing, so that a full listener knows which one to close for a newcomer.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// A client that has authenticated keeps its connection for at least this long after a request.
const IDLE_TIME_MIN: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Activity(Arc<Mutex<State>>);

struct State {
    requests: usize,
    is_authenticated: bool,
    /// When the last request ended, or else when the connection was made.
    idle_since: Instant,
}

/// Counts a request as in progress.
pub(super) struct Busy(Activity);

/// Of the connections that may be closed, the least goes first.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Rank {
    is_authenticated: bool,
    idle_since: Instant,
}

impl Activity {
    pub fn new() -> Self {
        Self(Arc::new(Mutex::new(State {
            requests: 0,
            is_authenticated: false,
            idle_since: Instant::now(),
        })))
    }

    pub fn begin_request(&self) -> Busy {
        self.0.lock().requests += 1;
        Busy(self.clone())
    }

    pub fn note_authenticated(&self) {
        self.0.lock().is_authenticated = true;
    }

    /// `None` if the connection must stay.
    pub fn rank(&self, now: Instant) -> Option<Rank> {
        let state = self.0.lock();
        let is_fresh = state.is_authenticated && now < state.idle_since + IDLE_TIME_MIN;
        (state.requests == 0 && !is_fresh).then_some(Rank {
            is_authenticated: state.is_authenticated,
            idle_since: state.idle_since,
        })
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        let mut state = self.0.0.lock();
        state.requests -= 1;
        state.idle_since = Instant::now();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn strangers_go_before_idle_clients_and_busy_clients_stay() {
        let client = Activity::new();
        let busy = client.begin_request();
        client.note_authenticated();
        tokio::time::sleep(IDLE_TIME_MIN).await;
        assert!(client.rank(Instant::now()).is_none());
        drop(busy);
        assert!(client.rank(Instant::now()).is_none());

        tokio::time::sleep(IDLE_TIME_MIN).await;
        let stranger = Activity::new();
        let now = Instant::now();
        assert!(stranger.rank(now).unwrap() < client.rank(now).unwrap());
    }
}
