//! The counters of a simulated drive.

use std::time::Duration;

use super::request::Request;

/// What a simulated drive has been asked to do, counted as each request is accepted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SimCounters {
    /// Reads.
    pub reads: u64,
    /// Their bytes.
    pub read_bytes: u64,
    /// Writes.
    pub writes: u64,
    /// Their bytes.
    pub write_bytes: u64,
    /// Cache flushes.
    pub flushes: u64,
    /// Zone resets.
    pub resets: u64,
    /// Zone finishes.
    pub finishes: u64,
    /// Reads and writes that did not continue the previous request.
    pub seeks: u64,
    /// The time that a modelled drive has worked.
    pub busy_time: Duration,
    /// The time that `read_bytes` take at the media rate of their zones, on a modelled drive.
    pub read_media_time: Duration,
    /// The time that `write_bytes` take at the media rate of their zones, on a modelled drive.
    pub write_media_time: Duration,
    /// All requests, of any kind.
    pub requests: u64,
    /// How often it has spun up from standby.
    pub starts: u64,
    /// The time that it has spent in standby.
    pub standby_time: Duration,
}

impl SimCounters {
    pub(super) fn count(&mut self, request: &Request) {
        let (_, _, length) = request.range();
        self.requests += 1;
        match request {
            Request::Report | Request::Stop | Request::Start => {}
            Request::Read { .. } => {
                self.reads += 1;
                self.read_bytes += length;
            }
            Request::Write { .. } => {
                self.writes += 1;
                self.write_bytes += length;
            }
            Request::Flush => self.flushes += 1,
            Request::Reset { .. } => self.resets += 1,
            Request::Finish { .. } => self.finishes += 1,
        }
    }
}
