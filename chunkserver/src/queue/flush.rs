//! When a drive is flushed. A flush costs a rotating drive a revolution, so writes share them.

use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::Instant;

use super::request::Job;
use super::state::{State, Stream};
use super::{Class, Condition};

/// A drive with less than this waiting is keeping up, so spacing its flushes would gain nothing.
/// A stream of deletes or small puts always has a few blocks on their way.
const BUSY_BYTES_MIN: u64 = 64 << 10;
/// A flush that only background work wants waits this long at most for other writes to share it.
const BACKGROUND_DELAY: Duration = Duration::from_millis(300);

impl Stream {
    fn awaits_flush(&self) -> bool {
        self.wants.first().is_some_and(|&want| want <= self.written)
    }
}

impl State {
    /// When the next flush is due: at once if no writes are coming that could share it.
    pub(super) fn flush_deadline(&mut self, now: Instant) -> Option<Instant> {
        let mut flights = self.in_flight.values();
        if flights.any(|flight| matches!(flight.job, Job::Flush(_))) {
            return None;
        } else if self.is_flush_asked && self.condition == Condition::Writable {
            return Some(now);
        }
        let mut waiting = self.streams.values().filter(|stream| stream.awaits_flush());
        waiting.clone().next()?;
        let since = *self.flush_wanted_since.get_or_insert(now);
        if waiting
            .clone()
            .all(|stream| stream.class == Class::Background)
        {
            let is_writing = self
                .streams
                .values()
                .any(|stream| stream.written < stream.announced);
            return Some(if is_writing {
                since + BACKGROUND_DELAY
            } else {
                since
            });
        }
        let coming_bytes = self.coming_bytes();
        if waiting.any(|stream| stream.class == Class::Urgent) || coming_bytes == 0 {
            return Some(since);
        }
        let spacing = if coming_bytes < BUSY_BYTES_MIN {
            1
        } else {
            self.context.flush_spacing.load(Ordering::Relaxed)
        };
        Some(since + (self.flush_time * spacing).min(self.context.commit_interval))
    }

    /// What foreground work has announced and the drive has yet to write.
    fn coming_bytes(&self) -> u64 {
        let streams = self.streams.values();
        let foreground = streams.filter(|stream| stream.class != Class::Background);
        foreground.map(|s| s.announced - s.written).sum()
    }
}
