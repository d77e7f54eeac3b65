//! Where a request's time went.

use std::time::Duration;

use parking_lot::Mutex;

use crate::RequestStats;

#[derive(Clone, Copy, Default)]
pub struct Times {
    pub queue: Duration,
    pub device: Duration,
    pub process: Duration,
}

impl Times {
    pub fn add_to(&self, stats: &Mutex<RequestStats>) {
        let mut stats = stats.lock();
        stats.count += 1;
        stats.queue_seconds += self.queue.as_secs_f64();
        stats.device_seconds += self.device.as_secs_f64();
        stats.process_seconds += self.process.as_secs_f64();
    }
}
