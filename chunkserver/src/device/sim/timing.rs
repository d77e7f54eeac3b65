//! When a request completes: the hard-drive model, and simpler timings for tests.

use std::time::Duration;

use rand::RngExt;
use tokio::time::Instant;

use super::motor::Motor;
use super::request::Request;
use super::{Rng, SimCounters, SimSpec, Timing};
use crate::device::ZoneState;

/// Tokio's timers fire on whole milliseconds.
pub(super) const TICK: Duration = Duration::from_millis(1);

/// Half a revolution at 7,200 rpm.
const ROTATION_SECONDS: f64 = 4.16e-3;
const SEEK_SECONDS_MIN: f64 = 0.3e-3;
const SEEK_SECONDS_SPAN: f64 = 13.3e-3;
const FLUSH_SECONDS: f64 = 8.33e-3;
const ZONE_COMMAND_SECONDS: f64 = 2e-3;
const REPORT_SECONDS_PER_ZONE: f64 = 25e-6;

#[derive(Clone, Copy)]
pub(super) struct Model {
    first_bytes_per_second: f64,
    last_bytes_per_second: f64,
    write_seek_seconds: f64,
}

impl Timing {
    pub(super) fn model(self) -> Option<Model> {
        let (first_bytes_per_second, last_bytes_per_second, write_seek_seconds) = match self {
            Self::Epmr => (260e6, 170e6, 4.5e-3),
            Self::Hamr => (275e6, 187e6, 0.9e-3),
            Self::Instant | Self::Random { .. } => return None,
        };
        Some(Model {
            first_bytes_per_second,
            last_bytes_per_second,
            write_seek_seconds,
        })
    }
}

impl Model {
    pub(super) fn bytes_per_second(self, spec: &SimSpec, zone: u32) -> f64 {
        let depth = f64::from(zone) / f64::from(spec.zones - 1).max(1.0);
        let rate = self.first_bytes_per_second * (1.0 - depth) + self.last_bytes_per_second * depth;
        rate / f64::from(spec.media_rate_divisor)
    }
}

/// The moving parts of one drive.
#[derive(Clone, Default)]
pub(super) struct Mechanics {
    /// Where the last read or write ended, in bytes from the start of the drive.
    head: u64,
    /// Whether the next read or write may continue from there.
    in_run: bool,
    dirty: bool,
    /// Exact to the nanosecond, unlike the timers.
    busy_until: Option<Instant>,
    pub motor: Motor,
}

impl Mechanics {
    /// Queues a request that takes `slowdown` times as long as it should, and says when it ends.
    /// `state` is that of the request's zone.
    pub(super) fn schedule(
        &mut self,
        spec: &SimSpec,
        request: &Request,
        state: ZoneState,
        slowdown: f64,
        rng: &mut Rng,
        counters: &mut SimCounters,
    ) -> Instant {
        let now = self.motor.begin(spec, request, counters);
        let seconds = self.service(spec, request, counters);
        let seconds = seconds.max(padding_seconds(spec, request, state));
        let modelled = Duration::from_secs_f64(seconds * slowdown);
        let due = match spec.timing {
            Timing::Instant => now,
            Timing::Random { min, max } => {
                let latency = min + max.saturating_sub(min).mul_f64(rng.random());
                now + latency.mul_f64(slowdown)
            }
            Timing::Epmr | Timing::Hamr => {
                // The caller learns of a completion up to a tick late, which is not idle time.
                // Requests never overlap, so this cannot give more than the media rate.
                let start = self.busy_until.filter(|&end| now < end + TICK);
                counters.busy_time += modelled;
                *self.busy_until.insert(start.unwrap_or(now) + modelled)
            }
        };
        self.motor.end(due);
        due
    }

    /// Empties the queue, and leaves the drive spinning. The next request may come from a runtime with another clock.
    pub(super) fn stop(&mut self) {
        self.busy_until = None;
        self.motor = Motor::default();
    }

    /// Moves the head, and returns the seconds that the model, if there is one, charges.
    fn service(&mut self, spec: &SimSpec, request: &Request, counters: &mut SimCounters) -> f64 {
        let (zone, offset, length) = match request {
            Request::Report => return f64::from(spec.zones) * REPORT_SECONDS_PER_ZONE,
            Request::Flush if std::mem::take(&mut self.dirty) => return FLUSH_SECONDS,
            Request::Flush | Request::Stop | Request::Start => return 0.0,
            Request::Reset { .. } | Request::Finish { .. } => {
                self.dirty = true;
                self.in_run = false;
                return ZONE_COMMAND_SECONDS;
            }
            Request::Read { .. } | Request::Write { .. } => request.range(),
        };
        let start = u64::from(zone) * spec.zone_bytes + offset;
        let head = std::mem::replace(&mut self.head, start + length);
        let continues = std::mem::replace(&mut self.in_run, true) && head == start;
        counters.seeks += u64::from(!continues);
        let Some(model) = spec.timing.model() else {
            return 0.0;
        };
        let rate = model.bytes_per_second(spec, zone);
        let media = length as f64 / rate;
        let approach = if matches!(request, Request::Write { .. }) {
            self.dirty = true;
            counters.write_media_time += Duration::from_secs_f64(media);
            model.write_seek_seconds
        } else {
            counters.read_media_time += Duration::from_secs_f64(media);
            read_approach_seconds(spec, head, start, rate)
        };
        if continues { media } else { approach + media }
    }
}

/// How long the request writes padding.
fn padding_seconds(spec: &SimSpec, request: &Request, state: ZoneState) -> f64 {
    let model = spec.timing.model().filter(|_| spec.finish_pads);
    let (Some(model), &Request::Finish { zone }) = (model, request) else {
        return 0.0;
    };
    let written = match state {
        ZoneState::Empty => 0,
        ZoneState::Active { write_pointer } => write_pointer,
        _ => return 0.0,
    };
    (spec.capacity(zone) - written) as f64 / model.bytes_per_second(spec, zone)
}

fn read_approach_seconds(spec: &SimSpec, head: u64, start: u64, bytes_per_second: f64) -> f64 {
    let distance = head.abs_diff(start) as f64;
    let fraction = distance / (f64::from(spec.zones) * spec.zone_bytes as f64);
    let seek = ROTATION_SECONDS + SEEK_SECONDS_MIN + SEEK_SECONDS_SPAN * fraction.sqrt();
    if start > head {
        seek.min(distance / bytes_per_second)
    } else {
        seek
    }
}
