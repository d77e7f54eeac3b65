//! When a simulated drive spins, and what it costs to bring it back from standby.

use std::time::Duration;

use tokio::time::Instant;

use super::request::Request;
use super::{SimCounters, SimSpec};

const SPIN_UP: Duration = Duration::from_secs(20);

#[derive(Clone, Default)]
pub(super) struct Motor {
    /// When a command stopped it. Only another starts it then.
    stopped_at: Option<Instant>,
    /// When its last request ends, from which its own timer runs.
    idle_from: Option<Instant>,
    spun_up_at: Option<Instant>,
}

impl Motor {
    pub fn is_stopped(&self) -> bool {
        self.stopped_at.is_some()
    }

    /// How long it has been in standby by `now`, if it is.
    pub fn standby_time(&self, spec: &SimSpec, now: Instant) -> Option<Duration> {
        let by_timer = self.idle_from.zip(spec.standby_timer);
        let since = by_timer.map(|(idle_from, timer)| idle_from + timer);
        now.checked_duration_since(since.into_iter().chain(self.stopped_at).min()?)
    }

    /// Takes a request, and says when the drive can begin it.
    pub fn begin(
        &mut self,
        spec: &SimSpec,
        request: &Request,
        counters: &mut SimCounters,
    ) -> Instant {
        let now = Instant::now();
        if matches!(request, Request::Stop) {
            self.stopped_at.get_or_insert(now);
        } else if let Some(time) = self.standby_time(spec, now) {
            counters.standby_time += time;
            counters.starts += 1;
            self.stopped_at = None;
            self.spun_up_at = Some(now + SPIN_UP);
        }
        self.spun_up_at.map_or(now, |at| at.max(now))
    }

    /// Takes in when that request ends.
    pub fn end(&mut self, due: Instant) {
        if !self.is_stopped() {
            self.idle_from = self.idle_from.max(Some(due));
        }
    }
}

impl SimCounters {
    /// The energy that a modelled drive has used in the time `elapsed` since `earlier` counts.
    pub fn joules_since(&self, earlier: &Self, elapsed: Duration) -> f64 {
        const ACTIVE_WATTS: f64 = 9.4;
        const IDLE_WATTS: f64 = 5.5;
        const STANDBY_WATTS: f64 = 1.2;
        let spinning_up = SPIN_UP * (self.starts - earlier.starts) as u32;
        let active = self.busy_time - earlier.busy_time + spinning_up;
        let standby = self.standby_time.saturating_sub(earlier.standby_time);
        let idle = elapsed.saturating_sub(active + standby);
        ACTIVE_WATTS * active.as_secs_f64()
            + IDLE_WATTS * idle.as_secs_f64()
            + STANDBY_WATTS * standby.as_secs_f64()
    }
}
