//! Whether a drive rests, and whether its silence may be a spin-up.
//!
//! A drive may also stop by a timer of its own, and does not say so. So after any long pause its
//! silence is excused for as long as a spin-up takes.

use std::time::Duration;

use tokio::time::Instant;

/// The longest that a drive takes to spin up.
pub(crate) const SPIN_UP_MAX: Duration = Duration::from_secs(30);
/// A drive that has had no request for this long may have stopped by itself.
const OWN_TIMER_MIN: Duration = Duration::from_secs(60);
/// An excused request that takes this long has waited for the motor.
const SPIN_UP_MIN: Duration = Duration::from_secs(1);

pub(super) struct Rest {
    /// When the drive last completed a request.
    pub idle_since: Instant,
    /// It has been told to stop, and has not spun up since.
    pub is_stopped: bool,
    /// It has refused to stop, and is not asked again.
    pub cannot_stop: bool,
    /// When a request last ended that had waited for a spin-up.
    pub spun_up_at: Option<Instant>,
    /// Its silence counts from here on.
    excused_until: Option<Instant>,
}

impl Rest {
    pub fn new() -> Self {
        Self {
            idle_since: Instant::now(),
            is_stopped: false,
            cannot_stop: false,
            spun_up_at: None,
            excused_until: None,
        }
    }

    /// Takes in that an idle drive gets a request.
    pub fn end_pause(&mut self, rotational: bool, now: Instant) {
        if self.is_stopped || (rotational && now - self.idle_since >= OWN_TIMER_MIN) {
            self.excuse_from(now);
        }
    }

    /// Excuses the drive for a spin-up that begins at `start`.
    pub fn excuse_from(&mut self, start: Instant) {
        self.excused_until = Some(start + SPIN_UP_MAX);
    }

    pub fn is_excused(&self, now: Instant) -> bool {
        self.excused_until.is_some_and(|until| now < until)
    }

    /// How long a request that was `started` has gone unanswered without an excuse.
    pub fn silence(&self, started: Instant) -> Duration {
        self.excused_until
            .map_or(started, |until| until.max(started))
            .elapsed()
    }

    /// Takes in the end of a request, which `proves_spinning` if no cache could have served it.
    /// Returns whether it has waited for a spin-up, which is no work of the drive's.
    pub fn end_request(&mut self, started: Instant, now: Instant, proves_spinning: bool) -> bool {
        let has_spun_up = self.is_excused(now) && now - started >= SPIN_UP_MIN;
        self.excused_until
            .take_if(|_| has_spun_up || proves_spinning);
        self.spun_up_at = has_spun_up.then_some(now).or(self.spun_up_at);
        self.idle_since = now;
        has_spun_up
    }
}
