//! Stopping a drive that has nothing to do, and starting it for its next request.

use parking_lot::Mutex;
use tokio::time::{Instant, sleep_until};

use super::rest::SPIN_UP_MAX;
use super::state::State;
use super::{Condition, Fault};
use crate::device::{DeviceError, ZonedDevice};

impl State {
    /// When to stop the drive, if no request comes before.
    pub(super) fn stop_deadline(&self) -> Option<Instant> {
        let rest = &self.rest;
        let is_running = self.rotational && !rest.is_stopped && !rest.cannot_stop;
        let is_idle = self.in_flight.is_empty() && self.condition == Condition::Writable;
        let delay = self
            .context
            .standby_after
            .filter(|_| is_running && is_idle)?;
        // The work that waits for a starting drive may need this one next.
        let others_ready = self
            .context
            .starts
            .last_turn()
            .map(|turn| turn + SPIN_UP_MAX);
        Some(rest.idle_since + delay).max(others_ready)
    }
}

/// The one way in which a queue's task stops and starts its drive.
pub(super) struct Motor<'a> {
    name: &'a str,
    state: &'a Mutex<State>,
    device: &'a dyn ZonedDevice,
    /// Held while the drive stops or starts.
    command: tokio::sync::Mutex<()>,
}

impl<'a> Motor<'a> {
    pub fn new(name: &'a str, state: &'a Mutex<State>, device: &'a dyn ZonedDevice) -> Self {
        Self {
            name,
            state,
            device,
            command: tokio::sync::Mutex::new(()),
        }
    }

    /// Stops the drive, unless it has got a request since that became due.
    pub async fn stop(&self) {
        let _command = self.command.lock().await;
        let is_due = |state: &State| {
            state
                .stop_deadline()
                .is_some_and(|due| due <= Instant::now())
        };
        {
            let mut state = self.state.lock();
            if !is_due(&state) {
                return;
            }
            state.rest.is_stopped = true;
        }
        match self.device.stop().await {
            Ok(()) => {}
            Err(DeviceError::Absent) => self.state.lock().fail(Fault::Detached),
            Err(error) => {
                tracing::warn!(path = ?self.name, %error, "a drive cannot be stopped, and keeps spinning");
                // The command may have taken effect all the same.
                let _ = self.device.start().await;
                let mut state = self.state.lock();
                state.rest.is_stopped = false;
                state.rest.cannot_stop = true;
            }
        }
    }

    /// Starts the drive if it has been stopped, and waits until it is ready.
    pub async fn spin(&self) -> Result<(), DeviceError> {
        let is_stopped = || self.state.lock().rest.is_stopped;
        if !is_stopped() {
            return Ok(());
        }
        let _command = self.command.lock().await;
        if !is_stopped() {
            return Ok(());
        }
        let turn = {
            let mut state = self.state.lock();
            let turn = state.context.starts.take_turn();
            state.rest.excuse_from(turn);
            turn
        };
        sleep_until(turn).await;
        self.device.start().await?;
        let mut state = self.state.lock();
        state.rest.is_stopped = false;
        state.rest.idle_since = Instant::now();
        state.counters.starts += 1;
        Ok(())
    }
}
