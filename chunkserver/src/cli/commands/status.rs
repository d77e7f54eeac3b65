//! `status`: the pool and its drives, once, or repeatedly as `iostat` does.

use std::num::NonZeroU64;
use std::time::SystemTime;

use anyhow::Result;
use chunkserver::{
    Advice, Client, DriveState, DriveStatus, ErrorKind, ListOptions, Progress, RequestStats,
    Status, WorkerState, WorkerStatus, s3,
};
use serde::Serialize;
use tokio::time::MissedTickBehavior;

use crate::cli::config::value::Period;
use crate::cli::connection::Connection;
use crate::cli::output::{self, Format};
use crate::cli::units::{duration, size};

#[derive(clap::Args)]
pub(super) struct Args {
    /// Keep printing each drive's load; the first report covers the time since the server started
    #[arg(long)]
    watch: bool,
    /// The time between reports
    #[arg(long, requires = "watch", value_name = "DURATION")]
    #[arg(default_value = "1s")]
    interval: Period,
    /// Stop after this many reports
    #[arg(long, requires = "watch", value_name = "N")]
    count: Option<NonZeroU64>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    connection: Connection,
}

pub(super) async fn run(args: Args) -> Result<()> {
    let client = args.connection.connect().await?;
    if args.watch {
        return watch(&client, &args).await;
    }
    let status = client.status().await?;
    if status.drives.is_empty() {
        let health = word(status.health);
        let failing = failing_workers(&status.workers);
        let advice = advice(&status.advice);
        let text = format!(
            "health    {health}{failing}\n\n{advice}This is a gateway. `chunkserver cluster status` shows its nodes."
        );
        return args.format.print(&status, text);
    }
    let text = format!(
        "{}\n\n{}{}{}",
        summary(&status),
        first_lost(&client, &status).await?,
        advice(&status.advice),
        drives(&status)
    );
    args.format.print(&status, text)
}

/// Names a few of the lost chunks and S3 objects, with an empty line after them.
async fn first_lost(client: &Client, status: &Status) -> Result<String> {
    const NAMES_MAX: usize = 5;
    if status.lost_chunks == 0 {
        return Ok(String::new());
    }
    let options = ListOptions::new().lost_only(true).limit(NAMES_MAX);
    let page = client.list(options).await?;
    let mut text = String::new();
    for chunk in &page.chunks {
        let name = output::printable(&s3::describe(&chunk.key));
        text += &format!("lost      {name}\n");
    }
    if page.truncated {
        text += "lost      and more\n";
    }
    Ok(text + "\n")
}

async fn watch(client: &Client, args: &Args) -> Result<()> {
    let mut ticks = tokio::time::interval(args.interval.0);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    let mut before = Status::default();
    for left in (0..args.count.map_or(u64::MAX, NonZeroU64::get)).rev() {
        ticks.tick().await;
        match client.status().await {
            Ok(now) => {
                args.format.print(&now, load(&before, &now))?;
                output::check_reader()?;
                before = now;
            }
            // A watch outlasts a restart of the server, after which counters start from zero.
            Err(error) if error.kind() == ErrorKind::Unavailable && left > 0 => {
                output::note(error);
                before = Status::default();
            }
            Err(error) => return Err(error.into()),
        }
    }
    Ok(())
}

/// The word that JSON has for a health or a state.
pub(super) fn word(value: impl Serialize) -> String {
    let value = serde_json::to_value(value).unwrap_or_default();
    value.as_str().unwrap_or_default().into()
}

fn or_dash(text: &str) -> String {
    if text.is_empty() { "-" } else { text }.into()
}

pub(super) fn percent(part: u64, whole: u64) -> String {
    format!("{:.1}%", 100.0 * part as f64 / whole.max(1) as f64)
}

/// The health, and the background jobs that will change it.
fn condition(status: &Status) -> String {
    let mut text = format!(
        "health    {}; drive failures tolerated: {}",
        word(status.health),
        status.failures_tolerated
    );
    if let Some(count) = status.domain_failures_tolerated {
        text += &format!("; domain failures tolerated: {count}");
    }
    if status.lost_chunks > 0 {
        let lost = status.lost_chunks;
        text += &format!("\nlost      {lost} beyond repair; `chunkserver ls --lost` names them");
    }
    for (name, job) in [
        ("rebuild", status.rebuild),
        ("conversion", status.conversion),
        ("scrub", status.scrub),
    ] {
        if let Some(job) = job {
            let advice = status.advice.iter().find(|advice| advice.subject == name);
            text += &format!("\n{name:<9} {}", job_progress(job, advice));
        }
    }
    text + &failing_workers(&status.workers)
}

/// A line for each, with a line break before it.
fn failing_workers(workers: &[WorkerStatus]) -> String {
    let is_failing = |worker: &&WorkerStatus| worker.state == WorkerState::Failing;
    let line = |worker: &WorkerStatus| {
        let name = output::printable(&worker.name);
        let error = output::printable(worker.error.as_deref().unwrap_or_default());
        format!("\nfailing   {name}: {error}")
    };
    workers.iter().filter(is_failing).map(line).collect()
}

fn job_progress(job: Progress, advice: Option<&Advice>) -> String {
    let done = percent(job.done_bytes, job.total_bytes);
    let left = match (job.remaining_seconds, advice) {
        (Some(seconds), _) => format!("{} left", duration(seconds)),
        (None, Some(advice)) => output::printable(&advice.problem),
        (None, None) => "time left not known yet".into(),
    };
    format!("{done} of {}, {left}", size(job.total_bytes))
}

/// Each problem and what to do about it, with an empty line after each.
pub(super) fn advice(all: &[Advice]) -> String {
    let lines = all.iter().map(|advice| {
        let [subject, problem, action] =
            [&advice.subject, &advice.problem, &advice.action].map(|text| output::printable(text));
        format!("problem   {subject}: {problem}\nto do     {action}\n\n")
    });
    lines.collect()
}

/// A problem and what to do about it, for a warning or an error.
pub(super) fn one_line(advice: &Advice) -> String {
    format!("{}: {}; {}", advice.subject, advice.problem, advice.action)
}

fn last_scrub(status: &Status) -> String {
    let Some(time) = status.last_scrub else {
        return "no whole pass reported".into();
    };
    duration(time.elapsed().unwrap_or_default().as_secs_f64()) + " ago"
}

/// A line for each cluster that keeps chunks in the pool, with a line break before it.
fn clusters(status: &Status) -> String {
    let line = |prefix: &String| {
        let prefix = output::printable(prefix);
        format!("\ncluster   the chunks under {prefix} are a cluster's; ls and rm pass over them")
    };
    status.cluster_prefixes.iter().map(line).collect()
}

fn summary(status: &Status) -> String {
    [
        format!(
            "pool      {}, {}+{}, allocator {}, up {}",
            status.pool_id,
            status.data_shards,
            status.parity_shards,
            output::printable(&status.allocator),
            duration(status.uptime_seconds),
        ),
        condition(status),
        format!(
            "chunks    {}, holding {}{}",
            status.chunks,
            size(status.live_bytes),
            clusters(status)
        ),
        format!(
            "space     {} of {} used ({})",
            size(status.used_bytes),
            size(status.capacity_bytes),
            percent(status.used_bytes, status.capacity_bytes),
        ),
        format!(
            "memory    buffers {} of {}, index {} of {} ({} more on the drives)",
            size(status.memory_used_bytes),
            size(status.memory_budget_bytes),
            size(status.index_bytes),
            size(status.index_bytes_max),
            size(status.index_drive_bytes),
        ),
        format!("scrubbed  {}", last_scrub(status)),
    ]
    .join("\n")
}

fn state(drive: &DriveStatus) -> String {
    match drive.state {
        DriveState::Online if drive.standby => "standby".into(),
        state => word(state),
    }
}

fn drives(status: &Status) -> String {
    let titles = [
        ">id", "state", "path", "serial", "domain", ">zones", ">free", ">bad", ">written", ">read",
        ">errors",
    ];
    let row = |drive: &DriveStatus| {
        vec![
            drive.id.to_string(),
            state(drive),
            or_dash(&drive.path),
            or_dash(&drive.serial),
            or_dash(&drive.domain),
            drive.zones.to_string(),
            drive.free_zones.to_string(),
            drive.bad_zones.to_string(),
            size(drive.write_bytes),
            size(drive.read_bytes),
            drive.errors.to_string(),
        ]
    };
    output::table(&titles, status.drives.iter().map(row))
}

/// What happened between two snapshots.
fn load(before: &Status, now: &Status) -> String {
    let start = Status::default();
    let restarted = now.uptime_seconds < before.uptime_seconds;
    let before = if restarted { &start } else { before };
    let seconds = now.uptime_seconds - before.uptime_seconds;
    let titles = [
        ">id",
        "serial",
        "state",
        ">w/s",
        ">wMB/s",
        ">wKiB/op",
        ">r/s",
        ">rMB/s",
        ">rKiB/op",
        ">busy%",
        ">queue_ms",
        ">device_ms",
        ">errors",
    ];
    let unseen = DriveStatus::default();
    let rows = now.drives.iter().map(|drive| {
        let earlier = before.drives.iter().find(|other| other.id == drive.id);
        drive_load(earlier.unwrap_or(&unseen), drive, seconds)
    });
    format!(
        "time      {}\n{}\nwrites    {}\nreads     {}\n{}\n",
        humantime::format_rfc3339_seconds(SystemTime::now()),
        condition(now),
        request_load(before.writes, now.writes, seconds),
        request_load(before.reads, now.reads, seconds),
        output::table(&titles, rows),
    )
}

/// A quotient, or a dash if there was nothing to divide by.
fn per(amount: f64, divisor: f64) -> String {
    if divisor > 0.0 {
        format!("{:.1}", amount.max(0.0) / divisor)
    } else {
        "-".into()
    }
}

fn request_load(before: RequestStats, now: RequestStats, seconds: f64) -> String {
    let count = now.count.saturating_sub(before.count) as f64;
    format!(
        "{}/s; ms each: queue {}, device {}, process {}",
        per(count, seconds),
        per(1e3 * (now.queue_seconds - before.queue_seconds), count),
        per(1e3 * (now.device_seconds - before.device_seconds), count),
        per(1e3 * (now.process_seconds - before.process_seconds), count),
    )
}

fn drive_load(before: &DriveStatus, now: &DriveStatus, seconds: f64) -> Vec<String> {
    let writes = now.write_ops.saturating_sub(before.write_ops) as f64;
    let written = now.write_bytes.saturating_sub(before.write_bytes) as f64;
    let reads = now.read_ops.saturating_sub(before.read_ops) as f64;
    let read = now.read_bytes.saturating_sub(before.read_bytes) as f64;
    let busy = (now.busy_seconds - before.busy_seconds).min(seconds);
    let ms_each = |seconds: f64| per(1e3 * seconds, reads + writes);
    vec![
        now.id.to_string(),
        or_dash(&now.serial),
        word(now.state),
        per(writes, seconds),
        per(written / 1e6, seconds),
        per(written / 1024.0, writes),
        per(reads, seconds),
        per(read / 1e6, seconds),
        per(read / 1024.0, reads),
        per(100.0 * busy, seconds),
        ms_each(now.queue_seconds - before.queue_seconds),
        ms_each(now.device_seconds - before.device_seconds),
        now.errors.saturating_sub(before.errors).to_string(),
    ]
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A pool whose one drive has written 200 MiB a second, in 1 MiB requests of 4 ms.
    fn after(seconds: u64) -> Status {
        let mut drive = DriveStatus::default();
        drive.serial = "ZX\x1b1".into();
        drive.write_ops = 200 * seconds;
        drive.write_bytes = (200 << 20) * seconds;
        drive.busy_seconds = 0.8 * seconds as f64;
        drive.device_seconds = drive.busy_seconds;
        let mut status = Status::default();
        status.uptime_seconds = seconds as f64;
        status.drives.push(drive);
        status
    }

    fn last_row(report: &str) -> String {
        let row = report.lines().last().unwrap();
        row.split_whitespace().collect::<Vec<_>>().join(" ")
    }

    const ROW: &str = r"0 ZX\u{1b}1 online 200.0 209.7 1024.0 0.0 0.0 - 80.0 0.0 4.0 0";

    #[test]
    fn watch_reports_only_what_happened_between_snapshots() {
        let mut before = after(10);
        let mut now = after(12);
        before.uptime_seconds += 1000.0;
        now.uptime_seconds += 1000.0;
        assert_eq!(last_row(&load(&before, &now)), ROW);
    }

    #[test]
    fn watch_counts_from_zero_after_a_restart() {
        assert_eq!(last_row(&load(&after(500), &after(3))), ROW);
    }

    #[test]
    fn only_failing_workers_are_shown() {
        let mut status = Status::default();
        status.workers = vec![WorkerStatus::default(); 2];
        status.workers[0].name = "checkpoints".into();
        status.workers[0].failures = 1;
        status.workers[1].name = "cleaner".into();
        status.workers[1].state = WorkerState::Failing;
        status.workers[1].error = Some("no room".into());
        let text = summary(&status);
        assert!(text.contains("\nfailing   cleaner: no room\n"), "{text}");
        assert!(!text.contains("checkpoints"), "{text}");
    }

    #[test]
    fn a_rebuild_shows_its_share_and_the_time_left() {
        let mut job = Progress::default();
        job.done_bytes = 1_000_000_000;
        job.total_bytes = 4_000_000_000;
        job.remaining_seconds = Some(3.0 * 3600.0);
        assert_eq!(job_progress(job, None), "25.0% of 4.00 GB, 3 hours left");
    }
}
