//! What a benchmark measures, and the row of figures made from it.

use std::time::Duration;

use anyhow::Result;
use chunkserver::{DriveStatus, Status};
use serde::Serialize;
use tokio::time::Instant;

use super::load::Work;

/// The requests that one job, or all of them, made.
#[derive(Debug, Default)]
pub struct Tally {
    /// Moved by requests that succeeded.
    pub bytes: u64,
    /// The part of `bytes` that was written.
    pub written_bytes: u64,
    pub first_error: Option<String>,
    errors: u64,
    latencies_ms: Vec<f32>,
}

impl Tally {
    /// Runs a request, and counts it if it succeeds.
    pub async fn time(
        &mut self,
        bytes: u64,
        request: impl Future<Output = Result<()>>,
    ) -> Result<()> {
        let started = Instant::now();
        request.await?;
        self.latencies_ms
            .push(started.elapsed().as_secs_f32() * 1e3);
        self.bytes += bytes;
        Ok(())
    }

    pub fn fail(&mut self, error: anyhow::Error) {
        self.errors += 1;
        self.first_error
            .get_or_insert_with(|| crate::cli::output::describe(&error));
    }

    pub fn add(&mut self, other: Self) {
        self.bytes += other.bytes;
        self.written_bytes += other.written_bytes;
        self.errors += other.errors;
        self.latencies_ms.extend(other.latencies_ms);
        self.first_error = self.first_error.take().or(other.first_error);
    }
}

/// The figures of one kind of work at one job count. Rates count only requests that succeeded.
#[derive(Clone, Debug, Serialize)]
pub struct Row {
    pub rw: Work,
    pub jobs: u64,
    pub mb_per_s: f64,
    pub ops_per_s: f64,
    pub p50_ms: f64,
    pub p99_ms: f64,
    pub max_ms: f64,
    pub errors: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_error: Option<String>,
    pub ops: u64,
    pub bytes: u64,
    #[serde(skip)]
    pub written_bytes: u64,
    pub seconds: f64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub allocator: Option<String>,
    /// The processor time of this whole process. A modelled row has none.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpu_s_per_gb: Option<f64>,
    /// How long the lock of a store in this process was held.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub lock_ms_per_gb: Option<f64>,
    #[serde(flatten)]
    pub cost: Option<DriveCost>,
    #[serde(flatten)]
    pub model: Option<Modelled>,
}

impl Row {
    pub fn new(rw: Work, jobs: u64, mut tally: Tally, elapsed: Duration) -> Self {
        tally.latencies_ms.sort_unstable_by(f32::total_cmp);
        let ops = tally.latencies_ms.len();
        let percentile = |percent: usize| {
            let rank = (ops * percent).div_ceil(100).saturating_sub(1);
            let latency = tally.latencies_ms.get(rank);
            latency.map_or(0.0, |&ms| (f64::from(ms) * 1e3).round() / 1e3)
        };
        let seconds = elapsed.as_secs_f64();
        Self {
            rw,
            jobs,
            mb_per_s: ratio(tally.bytes as f64 / 1e6, seconds),
            ops_per_s: ratio(ops as f64, seconds),
            p50_ms: percentile(50),
            p99_ms: percentile(99),
            max_ms: percentile(100),
            errors: tally.errors,
            first_error: tally.first_error,
            ops: ops as u64,
            bytes: tally.bytes,
            written_bytes: tally.written_bytes,
            seconds,
            allocator: None,
            cpu_s_per_gb: None,
            lock_ms_per_gb: None,
            cost: None,
            model: None,
        }
    }

    /// The write amplification, if the cleaner copied anything during the row.
    pub fn amplification(&self) -> Option<f64> {
        let times = self.cost.as_ref()?.write_amplification?;
        (times > 1.0).then_some(times)
    }

    /// The name of the line in a plot that the row is a point of.
    pub fn series(&self) -> String {
        match &self.allocator {
            Some(allocator) => format!("{}, {allocator}", self.rw),
            None => self.rw.to_string(),
        }
    }
}

/// What the pool's drives did during a row, for other clients too.
#[derive(Clone, Debug, Serialize)]
pub struct DriveCost {
    pub drive_bytes: u64,
    pub seeks: u64,
    pub bytes_per_seek: u64,
    pub drive_requests_per_op: f64,
    pub checkpoints: u64,
    /// Chunk bytes written by clients and the cleaner, over those written by clients.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub write_amplification: Option<f64>,
}

impl DriveCost {
    pub fn between(before: &Status, after: &Status, ops: u64) -> Self {
        let grown =
            |counter: &dyn Fn(&Status) -> u64| counter(after).saturating_sub(counter(before));
        let at_drives = |counter: fn(&DriveStatus) -> u64| {
            grown(&|status| status.drives.iter().map(counter).sum())
        };
        let drive_bytes = at_drives(|drive| drive.read_bytes + drive.write_bytes);
        let requests = at_drives(|drive| drive.read_ops + drive.write_ops);
        let seeks = at_drives(|drive| drive.seeks);
        let written = grown(&|status| status.written_bytes) as f64;
        let cleaned = grown(&|status| status.cleaned_bytes) as f64;
        Self {
            drive_bytes,
            seeks,
            bytes_per_seek: drive_bytes / seeks.max(1),
            drive_requests_per_op: ratio(requests as f64, ops as f64),
            checkpoints: grown(&checkpoints_written),
            write_amplification: (written > 0.0).then(|| (written + cleaned) / written),
        }
    }
}

pub fn checkpoints_written(status: &Status) -> u64 {
    status.events.get("checkpoint_written").map_or(0, |&n| n)
}

/// What only a row from modelled drives has.
#[derive(Clone, Debug, Serialize)]
pub struct Modelled {
    /// Always true, so that a figure copied from the JSON takes its warning along.
    pub modelled: bool,
    pub drive: String,
    pub drives: u64,
    pub memory_budget_bytes: u64,
    pub raw_mb_per_s: f64,
    /// `mb_per_s` over `raw_mb_per_s`.
    pub efficiency: f64,
    pub drive_time: DriveTime,
    /// Only for a row during which the cleaner copied.
    #[serde(flatten)]
    pub cleaning: Option<Cleaning>,
}

/// Shares of the modelled drives' time.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct DriveTime {
    pub reading: f64,
    pub writing: f64,
    pub seeking_and_flushing: f64,
    pub idle: f64,
}

/// How near a row that cleans comes to what the drives allow at its write amplification.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Cleaning {
    pub ideal_mb_per_s: f64,
    /// `mb_per_s` over `ideal_mb_per_s`.
    pub share_of_ideal: f64,
}

/// A quotient that is 0 where there was nothing to divide by, since JSON has no infinity.
pub fn ratio(amount: f64, per: f64) -> f64 {
    if per > 0.0 { amount / per } else { 0.0 }
}
