//! The lines that wait for the file, and how their writer is faring.

use std::time::{Duration, Instant, SystemTime};

use parking_lot::{Condvar, Mutex};
use serde::Serialize;

use crate::api::clock::{from_micros, to_micros};

/// The most that waiting lines take, with those that are being written.
pub(super) const QUEUE_BYTES_MAX: usize = 32 << 20;
/// A write that lasts longer is reported.
const WRITE_TIME_MAX: Duration = Duration::from_secs(10);

/// Who has caused a line. Strangers get only a part of the queue, so that a flood of their
/// requests cannot hide what a key does.
#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Authenticated,
    Stranger,
}

#[derive(Default)]
pub(super) struct Queue {
    state: Mutex<State>,
    has_work: Condvar,
    is_empty: Condvar,
}

#[derive(Default)]
struct State {
    lines: Vec<u8>,
    /// The size of the lines that the writer has taken, until it has written them all.
    taken_bytes: usize,
    lost_lines: u64,
    /// How many of the lost lines the writer has been told of.
    reported_lines: u64,
    must_reopen: bool,
    is_closed: bool,
    /// When the writer began its present round.
    round_began: Option<Instant>,
    /// What failed in its last round.
    error: Option<String>,
}

/// What the writer does in one round.
pub(super) struct Work {
    /// Empty while earlier lines have yet to be written.
    pub lines: Vec<u8>,
    pub must_reopen: bool,
}

/// A line of the log, which starts with the host's time.
pub(super) fn encode(event: &impl Serialize) -> Vec<u8> {
    #[derive(Serialize)]
    struct Line<T> {
        time: String,
        #[serde(flatten)]
        event: T,
    }
    // The library cannot write a date before 1970.
    let now = from_micros(to_micros(SystemTime::now()));
    let time = humantime::format_rfc3339_millis(now).to_string();
    let mut line = serde_json::to_vec(&Line { time, event }).expect("an event has named fields");
    line.push(b'\n');
    line
}

impl State {
    fn has_work(&self) -> bool {
        let has_lines = !self.lines.is_empty() || self.taken_bytes > 0;
        has_lines || self.must_reopen || self.reported_lines < self.lost_lines
    }
}

impl Queue {
    pub fn push(&self, line: &[u8], origin: Origin) {
        let bytes_max = match origin {
            Origin::Authenticated => QUEUE_BYTES_MAX,
            Origin::Stranger => QUEUE_BYTES_MAX / 4,
        };
        let mut state = self.state.lock();
        if state.taken_bytes + state.lines.len() + line.len() <= bytes_max {
            state.lines.extend_from_slice(line);
        } else {
            state.lost_lines += 1;
        }
        self.has_work.notify_one();
    }

    pub fn ask_to_reopen(&self) {
        self.state.lock().must_reopen = true;
        self.has_work.notify_one();
    }

    pub fn close(&self) {
        self.state.lock().is_closed = true;
        self.has_work.notify_one();
    }

    /// Waits for work. `None` once the log is closed, and no more lines can be written.
    pub fn begin_round(&self) -> Option<Work> {
        let mut state = self.state.lock();
        (self.has_work).wait_while(&mut state, |state| !state.has_work() && !state.is_closed);
        if state.is_closed && (!state.has_work() || state.error.is_some()) {
            return None;
        }
        let mut lines = Vec::new();
        if state.taken_bytes == 0 {
            lines = std::mem::take(&mut state.lines);
            let lost_lines = state.lost_lines - state.reported_lines;
            if lost_lines > 0 {
                lines.extend(encode(&serde_json::json!({ "lost_lines": lost_lines })));
            }
            state.reported_lines = state.lost_lines;
            state.taken_bytes = lines.len();
        }
        state.round_began = Some(Instant::now());
        let must_reopen = std::mem::take(&mut state.must_reopen);
        Some(Work { lines, must_reopen })
    }

    /// `is_written` says whether the writer is done with all lines that it has taken.
    pub fn end_round(&self, is_written: bool, error: Option<String>) {
        let mut state = self.state.lock();
        if is_written {
            state.taken_bytes = 0;
        }
        state.round_began = None;
        state.error = error;
        self.is_empty.notify_all();
    }

    pub fn trouble(&self) -> Option<String> {
        let state = self.state.lock();
        let waited = state.round_began.map(|began| began.elapsed());
        match waited.filter(|&waited| waited > WRITE_TIME_MAX) {
            Some(waited) => Some(format!("a write has hung for {} s", waited.as_secs())),
            None => state.error.clone(),
        }
    }

    pub fn lost_lines(&self) -> u64 {
        self.state.lock().lost_lines
    }

    pub fn wait_until_empty(&self, patience: Duration) -> bool {
        let is_busy = |state: &mut State| state.has_work() || state.round_began.is_some();
        let mut state = self.state.lock();
        self.is_empty.wait_while_for(&mut state, is_busy, patience);
        !is_busy(&mut state)
    }
}
