//! What a drive did over a span of time, as the kernel or the server counted it.

use chunkserver::DriveStatus;

/// Fewer requests than this say nothing about a drive.
const OPS_MIN: f64 = 50.0;

#[derive(Clone, Copy, Default)]
pub struct Activity {
    /// The length of the span, or 0 if it is not known.
    pub seconds: f64,
    pub reads: f64,
    pub writes: f64,
    pub read_bytes: f64,
    pub write_bytes: f64,
    /// The sum over all requests.
    pub latency_seconds: f64,
    pub busy_seconds: f64,
}

impl Activity {
    pub fn of_drive(drive: &DriveStatus, uptime_seconds: f64) -> Self {
        Self {
            seconds: uptime_seconds,
            reads: drive.read_ops as f64,
            writes: drive.write_ops as f64,
            read_bytes: drive.read_bytes as f64,
            write_bytes: drive.write_bytes as f64,
            latency_seconds: drive.device_seconds,
            busy_seconds: drive.busy_seconds,
        }
    }

    /// What was added to `earlier`, unless a counter has wrapped or started again.
    pub fn since(&self, earlier: &Self) -> Option<Self> {
        let change = |now: f64, then: f64| (now >= then).then_some(now - then);
        Some(Self {
            seconds: change(self.seconds, earlier.seconds)?,
            reads: change(self.reads, earlier.reads)?,
            writes: change(self.writes, earlier.writes)?,
            read_bytes: change(self.read_bytes, earlier.read_bytes)?,
            write_bytes: change(self.write_bytes, earlier.write_bytes)?,
            latency_seconds: change(self.latency_seconds, earlier.latency_seconds)?,
            busy_seconds: change(self.busy_seconds, earlier.busy_seconds)?,
        })
    }

    pub fn ops(&self) -> f64 {
        self.reads + self.writes
    }

    pub fn bytes(&self) -> f64 {
        self.read_bytes + self.write_bytes
    }

    /// Whether there is enough to judge by: many requests, or a few that took seconds.
    pub fn is_telling(&self) -> bool {
        self.bytes() > 0.0
            && (self.ops() >= OPS_MIN || self.ops() >= 2.0 && self.busy_seconds >= 1.0)
    }

    pub fn bytes_per_op(&self) -> f64 {
        self.bytes() / self.ops()
    }

    pub fn latency_ms(&self) -> f64 {
        1e3 * self.latency_seconds / self.ops()
    }

    pub fn busy_share(&self) -> f64 {
        if self.seconds > 0.0 {
            (self.busy_seconds / self.seconds).min(1.0)
        } else {
            0.0
        }
    }

    pub fn mb_per_busy_second(&self) -> f64 {
        self.bytes() / self.busy_seconds / 1e6
    }
}

/// Which stretch of a [`History`] to look at.
#[derive(Clone, Copy, PartialEq)]
pub enum Span {
    Recent,
    Total,
}

/// A drive's counters, and how they moved while `doctor` watched.
#[derive(Clone, Copy, Default)]
pub struct History {
    /// Since boot, or since the server started.
    pub total: Activity,
    pub recent: Option<Activity>,
}

impl History {
    pub fn new(total: Activity) -> Self {
        Self {
            total,
            recent: None,
        }
    }

    pub fn advance(&mut self, total: Activity) {
        self.recent = total.since(&self.total);
        self.total = total;
    }

    /// The activity in `span`, if it is enough to judge by.
    pub fn during(&self, span: Span) -> Option<Activity> {
        let activity = match span {
            Span::Recent => self.recent,
            Span::Total => Some(self.total),
        };
        activity.filter(Activity::is_telling)
    }

    /// The present, if the drive was at work; else its whole past.
    pub fn latest(&self) -> Option<(Span, Activity)> {
        let mut spans = [Span::Recent, Span::Total].into_iter();
        spans.find_map(|span| Some((span, self.during(span)?)))
    }

    /// What came before `recent`.
    pub fn earlier(&self) -> Option<Activity> {
        self.total.since(&self.recent?).filter(Activity::is_telling)
    }
}
