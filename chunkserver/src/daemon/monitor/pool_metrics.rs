//! A snapshot of the pool as Prometheus metrics.

use std::time::UNIX_EPOCH;

use prometheus::{CounterVec, GaugeVec, Opts, Registry};

use super::metrics::{register, registry};
use super::{health_name, state_name, worker_state_name};
use crate::{Clocks, DriveState, DriveStatus, Health, Status, WorkerState, WorkerStatus};

/// A metric's name, its help, and how to read it. Names that end in `_total` are counters.
pub(super) type Row<T> = (&'static str, &'static str, fn(&T) -> f64);

#[rustfmt::skip]
const POOL: [Row<Status>; 17] = [
    ("uptime_seconds", "Time since the pool was opened.", |s| s.uptime_seconds),
    ("failures_tolerated", "How many more drives the worst-off data can lose.", |s| s.failures_tolerated as f64),
    ("problems", "Problems that status gives advice on.", |s| s.advice.len() as f64),
    ("scrub_overdue", "1 if no scrub pass has ended for twice the interval.", |s| s.scrub_overdue.into()),
    ("clock_gap_seconds", "How far the host's clock is ahead of the store's; 0 without S3 buckets.", |s| s.clocks.map_or(0.0, Clocks::gap_seconds)),
    ("chunks", "Chunks in the pool.", |s| s.chunks as f64),
    ("lost_chunks", "Chunks known to be beyond repair.", |s| s.lost_chunks as f64),
    ("live_bytes", "The sum of the chunks' lengths.", |s| s.live_bytes as f64),
    ("used_bytes", "What the chunks count against the capacity.", |s| s.used_bytes as f64),
    ("capacity_bytes", "What users can store.", |s| s.capacity_bytes as f64),
    ("index_bytes", "The memory that the index takes.", |s| s.index_bytes as f64),
    ("index_limit_bytes", "The most memory that the index may take.", |s| s.index_bytes_max as f64),
    ("index_drive_bytes", "What the index takes on the drives, without parity.", |s| s.index_drive_bytes as f64),
    ("memory_budget_bytes", "The budget for buffers.", |s| s.memory_budget_bytes as f64),
    ("memory_used_bytes", "How much of the budget is in use.", |s| s.memory_used_bytes as f64),
    ("written_bytes_total", "Chunk bytes that clients have written.", |s| s.written_bytes as f64),
    ("cleaned_bytes_total", "Chunk bytes that the cleaner has copied.", |s| s.cleaned_bytes as f64),
];

#[rustfmt::skip]
const DRIVE: [Row<DriveStatus>; 15] = [
    ("drive_writes_total", "Writes completed.", |d| d.write_ops as f64),
    ("drive_written_bytes_total", "Bytes written.", |d| d.write_bytes as f64),
    ("drive_reads_total", "Reads completed.", |d| d.read_ops as f64),
    ("drive_read_bytes_total", "Bytes read.", |d| d.read_bytes as f64),
    ("drive_flushes_total", "Cache flushes completed.", |d| d.flush_ops as f64),
    ("drive_seeks_total", "Reads and writes that did not continue the previous one.", |d| d.seeks as f64),
    ("drive_errors_total", "Requests that failed, timed out or returned wrong bytes.", |d| d.errors as f64),
    ("drive_busy_seconds_total", "Time with at least one request at the drive.", |d| d.busy_seconds),
    ("drive_queue_seconds_total", "Time that requests waited in the drive's queue, summed.", |d| d.queue_seconds),
    ("drive_device_seconds_total", "Time that requests took at the drive, summed.", |d| d.device_seconds),
    ("drive_zones", "Zones that can hold stripes.", |d| d.zones.into()),
    ("drive_free_zones", "Zones that hold no stripes.", |d| d.free_zones.into()),
    ("drive_standby", "Whether the server has stopped the drive.", |d| d.standby.into()),
    ("drive_starts_total", "How often the server has started it again.", |d| d.starts as f64),
    ("drive_bad_zones", "Zones that have gone offline or read-only.", |d| d.bad_zones.into()),
];

pub(super) const HEALTHS: [Health; 5] = [
    Health::Ok,
    Health::Degraded,
    Health::ReadOnly,
    Health::Unavailable,
    Health::DataLoss,
];

const STATES: [DriveState; 5] = [
    DriveState::Online,
    DriveState::Slow,
    DriveState::Missing,
    DriveState::Draining,
    DriveState::Failed,
];

pub(super) enum Family {
    Counter(CounterVec),
    Gauge(GaugeVec),
}

impl Family {
    pub fn new(registry: &Registry, name: &str, help: &str, labels: &[&str]) -> Self {
        let options = Opts::new(name, help);
        match name.ends_with("_total") {
            true => Self::Counter(register(registry, CounterVec::new(options, labels))),
            false => Self::Gauge(register(registry, GaugeVec::new(options, labels))),
        }
    }

    pub fn add(&self, labels: &[&str], value: f64) {
        match self {
            Self::Counter(family) => family.with_label_values(labels).inc_by(value.max(0.0)),
            Self::Gauge(family) => family.with_label_values(labels).set(value),
        }
    }
}

pub(super) fn collect(status: &Status) -> Registry {
    let registry = registry();
    pool(&registry, status);
    requests(&registry, status);
    background(&registry, status);
    workers(&registry, &status.workers);
    drives(&registry, &status.drives);
    registry
}

fn pool(registry: &Registry, status: &Status) {
    for (name, help, value) in POOL {
        Family::new(registry, name, help, &[]).add(&[], value(status));
    }

    if let Some(count) = status.domain_failures_tolerated {
        let help = "How many whole failure domains the worst-off data can lose.";
        Family::new(registry, "domain_failures_tolerated", help, &[]).add(&[], count as f64);
    }
    if let Some(since_1970) = status
        .last_scrub
        .and_then(|time| time.duration_since(UNIX_EPOCH).ok())
    {
        let name = "last_scrub_timestamp_seconds";
        let help = "When a scrub last ended a whole pass.";
        Family::new(registry, name, help, &[]).add(&[], since_1970.as_secs_f64());
    }

    let labels = ["pool", "code", "allocator", "version"];
    let info = Family::new(registry, "pool_info", "What the pool is.", &labels);
    let id = status.pool_id.to_string();
    let code = format!("{}+{}", status.data_shards, status.parity_shards);
    let version = env!("CARGO_PKG_VERSION");
    info.add(&[&id, &code, &status.allocator, version], 1.0);

    let healths = Family::new(registry, "health", "1 for the pool's health.", &["health"]);
    for health in HEALTHS {
        healths.add(&[health_name(health)], (health == status.health).into());
    }

    let help = "Notable things that happened. The names may change between releases.";
    let events = Family::new(registry, "events_total", help, &["event"]);
    for (event, &count) in &status.events {
        events.add(&[event], count as f64);
    }
}

fn requests(registry: &Registry, status: &Status) {
    let help = "Reads and writes that the store has ended.";
    let counts = Family::new(registry, "requests_total", help, &["kind"]);
    let help = "Where their time went, without waits for the client.";
    let seconds = Family::new(registry, "request_seconds_total", help, &["kind", "stage"]);
    for (kind, stats) in [("read", status.reads), ("write", status.writes)] {
        counts.add(&[kind], stats.count as f64);
        seconds.add(&[kind, "queue"], stats.queue_seconds);
        seconds.add(&[kind, "device"], stats.device_seconds);
        seconds.add(&[kind, "process"], stats.process_seconds);
    }
}

/// The label is not `job`, which Prometheus sets itself.
fn background(registry: &Registry, status: &Status) {
    let family = |name, help| Family::new(registry, name, help, &["work"]);
    let running = family("background_running", "1 while the work runs or waits.");
    let done = family("background_done_bytes", "How much of it is done.");
    let remaining = family("background_remaining_bytes", "How much of it is left.");
    for (work, progress) in [
        ("rebuild", status.rebuild),
        ("conversion", status.conversion),
        ("scrub", status.scrub),
    ] {
        running.add(&[work], progress.is_some().into());
        let progress = progress.unwrap_or_default();
        done.add(&[work], progress.done_bytes as f64);
        let remaining_bytes = progress.total_bytes.saturating_sub(progress.done_bytes);
        remaining.add(&[work], remaining_bytes as f64);
    }
}

/// A worker's error is no label, because there is no bound on its texts.
pub(super) fn workers(registry: &Registry, workers: &[WorkerStatus]) {
    let help = "1 for the state of the background work. The names may change between releases.";
    let states = Family::new(registry, "worker_state", help, &["worker", "state"]);
    let help = "Rounds of the background work that have failed.";
    let failures = Family::new(registry, "worker_failures_total", help, &["worker"]);
    for worker in workers {
        failures.add(&[&worker.name], worker.failures as f64);
        for state in [WorkerState::Idle, WorkerState::Busy, WorkerState::Failing] {
            let labels = [&worker.name, worker_state_name(state)];
            states.add(&labels, (state == worker.state).into());
        }
    }
}

fn drives(registry: &Registry, drives: &[DriveStatus]) {
    let family = |name, help, labels: &[&str]| Family::new(registry, name, help, labels);
    let rows = DRIVE.map(|(name, help, value)| (family(name, help, &["drive"]), value));
    let labels = ["drive", "path", "serial", "domain"];
    let info = family("drive_info", "What the drive is.", &labels);
    let states = family("drive_state", "1 for its state.", &["drive", "state"]);
    for drive in drives {
        let id = drive.id.to_string();
        info.add(&[&id, &drive.path, &drive.serial, &drive.domain], 1.0);
        for state in STATES {
            states.add(&[&id, state_name(state)], (state == drive.state).into());
        }
        for (family, value) in &rows {
            family.add(&[&id], value(drive));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::super::Metrics;
    use super::*;

    #[test]
    fn a_failing_worker_shows_without_its_error() {
        let worker = WorkerStatus {
            name: "cleaner".into(),
            state: WorkerState::Failing,
            failures: 4,
            error: Some("no room".into()),
        };
        let text = Metrics::new().render(collect(&Status {
            workers: vec![worker],
            ..Status::default()
        }));
        for sample in [
            r#"chunkserver_worker_state{state="failing",worker="cleaner"} 1"#,
            r#"chunkserver_worker_state{state="idle",worker="cleaner"} 0"#,
            r#"chunkserver_worker_failures_total{worker="cleaner"} 4"#,
        ] {
            assert!(text.lines().any(|line| line == sample), "{text}");
        }
        assert!(!text.contains("no room"));
    }

    #[test]
    fn a_drives_name_cannot_forge_a_sample() {
        let drive = DriveStatus {
            path: "a\\\"} 1\nforged 1".into(),
            ..DriveStatus::default()
        };
        let text = Metrics::new().render(collect(&Status {
            drives: vec![drive],
            ..Status::default()
        }));
        assert!(text.contains(r#"path="a\\\"} 1\nforged 1""#), "{text}");
        assert!(!text.contains("\nforged"));
    }
}
