//! How quickly a host takes the bytes of uploads.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};
use std::time::Duration;

use tokio::time::{Instant, sleep_until};

/// All uploads to a host stand in one queue. It has no limit until a test sets one.
#[derive(Default)]
pub struct Intake(Mutex<Option<Queue>>);

struct Queue {
    bytes_per_second: f64,
    empty_at: Instant,
}

/// When the host will have taken each of the pieces that one upload has in its buffers.
#[derive(Default)]
pub struct Buffered(VecDeque<Instant>);

impl Intake {
    fn queue(&self) -> MutexGuard<'_, Option<Queue>> {
        self.0.lock().expect("nothing panics under this lock")
    }

    #[cfg(test)]
    pub fn limit(&self, bytes_per_second: f64) {
        *self.queue() = Some(Queue {
            bytes_per_second,
            empty_at: Instant::now(),
        });
    }
}

impl Buffered {
    pub fn add(&mut self, intake: &Intake, bytes: usize) {
        if let Some(queue) = &mut *intake.queue() {
            let time = Duration::from_secs_f64(bytes as f64 / queue.bytes_per_second);
            queue.empty_at = queue.empty_at.max(Instant::now()) + time;
            self.0.push_back(queue.empty_at);
        }
    }

    /// Waits until the host has taken all but so many pieces.
    pub async fn drain_to(&mut self, pieces: usize) {
        while self.0.len() > pieces {
            sleep_until(self.0[0]).await;
            self.0.pop_front();
        }
    }
}
