//! The status page. `maud` escapes everything that is not a literal.

use std::time::Duration;

use bytesize::ByteSize;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::zone_map::LAYERS;
use super::{health_name, state_name, worker_state_name};
use crate::{Advice, DriveState, DriveStatus, Progress, Status, WorkerStatus};

/// `maps` has the zone map of each drive of `status`.
pub(super) fn render(status: &Status, maps: &[Markup], buckets: Markup) -> Markup {
    let health = health_name(status.health);
    let system = rustix::system::uname();
    let host = system.nodename().to_string_lossy();
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content="10";
                title { "chunkserver on " (host) ": " (health) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "chunkserver on " (host) " " span.badge.(health) { (health) } }
                p.dim {
                    "Pool " (status.pool_id) " · " (status.data_shards) "+" (status.parity_shards)
                    " · " (status.allocator) " allocator · up " (duration(status.uptime_seconds))
                    " · " a href="metrics" { "metrics" }
                }
                (advice(&status.advice))
                (summary(status))
                h2 { "Drives" }
                div.scroll { (drives(&status.drives)) }
                h2 { "Zones" }
                (zones(&status.drives, maps))
                h2 { "Mean time of a request" }
                div.scroll { (requests(status)) }
                (workers(&status.workers))
                (buckets)
            }
        }
    }
}

fn advice(advice: &[Advice]) -> Markup {
    html! {
        @if !advice.is_empty() {
            ul.advice {
                @for item in advice {
                    li { b { (item.subject) } ": " (item.problem) "." br; "To do: " (item.action) "." }
                }
            }
        }
    }
}

fn summary(status: &Status) -> Markup {
    let share = |part, whole| format!("{} of {}", size(part), size(whole));
    html! {
        dl {
            div { dt { "Drive failures tolerated" } dd { (status.failures_tolerated) } }
            @if let Some(count) = status.domain_failures_tolerated {
                div { dt { "Domain failures tolerated" } dd { (count) } }
            }
            div { dt { "Chunks" } dd { (status.chunks) } }
            @if status.lost_chunks > 0 {
                div { dt { "Lost chunks" } dd { span.badge { (status.lost_chunks) } } }
            }
            div { dt { "Space" } dd { (share(status.used_bytes, status.capacity_bytes)) } }
            div { dt { "Buffers" } dd { (share(status.memory_used_bytes, status.memory_budget_bytes)) } }
            div { dt { "Index memory" } dd { (share(status.index_bytes, status.index_bytes_max)) } }
            div {
                dt { "Last scrub" }
                dd {
                    @match status.last_scrub {
                        Some(time) => (humantime::format_rfc3339_seconds(time)),
                        None => "none yet",
                    }
                }
            }
            (progress("Rebuild", status.rebuild))
            (progress("Conversion", status.conversion))
            (progress("Scrub", status.scrub))
        }
    }
}

fn progress(work: &str, progress: Option<Progress>) -> Markup {
    html! {
        @if let Some(progress) = progress {
            div {
                dt { (work) }
                dd {
                    (size(progress.done_bytes)) " of " (size(progress.total_bytes))
                    @if let Some(seconds) = progress.remaining_seconds {
                        ", " (duration(seconds)) " left"
                    }
                }
            }
        }
    }
}

fn drives(drives: &[DriveStatus]) -> Markup {
    html! {
        table.wide {
            tr {
                th { "Drive" }
                @for name in ["State", "Path", "Serial", "Domain"] { th.text { (name) } }
                @for name in ["Written", "Read", "Mean latency", "Errors", "Free zones", "Bad zones"] {
                    th { (name) }
                }
            }
            @for drive in drives {
                @let state = state_name(drive.state);
                tr {
                    td { (drive.id) }
                    td.text { span.badge.(state) { (state) } }
                    @for name in [&drive.path, &drive.serial, &drive.domain] { td.name { (name) } }
                    td { (size(drive.write_bytes)) }
                    td { (size(drive.read_bytes)) }
                    td { (mean(drive.device_seconds, drive.read_ops + drive.write_ops)) }
                    td { (drive.errors) }
                    td { (drive.free_zones) " of " (drive.zones) }
                    td { (drive.bad_zones) }
                }
            }
        }
    }
}

fn zones(drives: &[DriveStatus], maps: &[Markup]) -> Markup {
    html! {
        p.dim {
            @for (class, caption) in LAYERS { span.key.(class) {} (caption) " " }
            span.key.free {} "free"
        }
        table.wide {
            @for (drive, map) in drives.iter().zip(maps) {
                @let is_out_of_use = matches!(drive.state, DriveState::Missing | DriveState::Failed);
                tr {
                    td { (drive.id) }
                    td.map {
                        @if is_out_of_use {
                            @let state = state_name(drive.state);
                            span.badge.(state) { (state) }
                        } @else { (map) }
                    }
                }
            }
        }
    }
}

fn requests(status: &Status) -> Markup {
    html! {
        table {
            tr { th {} th { "Count" } th { "Queue" } th { "Device" } th { "Process" } }
            @for (kind, stats) in [("Reads", status.reads), ("Writes", status.writes)] {
                tr {
                    td.text { (kind) }
                    td { (stats.count) }
                    td { (mean(stats.queue_seconds, stats.count)) }
                    td { (mean(stats.device_seconds, stats.count)) }
                    td { (mean(stats.process_seconds, stats.count)) }
                }
            }
        }
    }
}

pub(super) fn workers(workers: &[WorkerStatus]) -> Markup {
    html! {
        h2 { "Background work" }
        table {
            tr { th.text { "Work" } th.text { "State" } th { "Failures" } th.text { "Error" } }
            @for worker in workers {
                tr {
                    td.text { (worker.name) }
                    td.text { span.badge[worker.error.is_some()] { (worker_state_name(worker.state)) } }
                    td { (worker.failures) }
                    td.name { (worker.error.as_deref().unwrap_or_default()) }
                }
            }
        }
    }
}

/// In the units of the commands.
pub(super) fn size(bytes: u64) -> String {
    ByteSize(bytes).display().si().to_string()
}

fn mean(seconds: f64, count: u64) -> String {
    match count {
        0 => "–".into(),
        _ => format!("{:.2} ms", seconds * 1000.0 / count as f64),
    }
}

fn duration(seconds: f64) -> humantime::FormattedDuration {
    humantime::format_duration(Duration::from_secs(seconds as u64))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_stay_text() {
        let markup = "<img src=x>";
        let drive = DriveStatus {
            path: markup.into(),
            serial: markup.into(),
            domain: markup.into(),
            ..DriveStatus::default()
        };
        let status = Status {
            allocator: markup.into(),
            drives: vec![drive],
            advice: vec![Advice {
                subject: markup.into(),
                problem: markup.into(),
                action: markup.into(),
            }],
            workers: vec![WorkerStatus {
                name: markup.into(),
                error: Some(markup.into()),
                ..WorkerStatus::default()
            }],
            ..Status::default()
        };
        let page = render(&status, &[], html! {}).into_string();
        assert_eq!(page.matches("&lt;img src=x&gt;").count(), 9);
        assert!(!page.contains("<img"));
    }

    #[test]
    fn page_leads_with_the_host_and_the_advice_and_hides_the_zones_of_a_missing_drive() {
        let status = Status {
            advice: vec![Advice {
                problem: "it is missing".into(),
                ..Advice::default()
            }],
            drives: vec![DriveStatus {
                state: DriveState::Missing,
                ..DriveStatus::default()
            }],
            capacity_bytes: 30_000_000,
            ..Status::default()
        };
        let page = render(&status, &[html! { "healthy zones" }], html! {}).into_string();
        let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
        let at = |text: &str| {
            page.find(text)
                .unwrap_or_else(|| panic!("no {text} in {page}"))
        };
        assert!(at(&format!("on {}", host.trim())) < at("it is missing"));
        assert!(at("it is missing") < at("of 30.0 MB"));
        assert!(!page.contains("healthy zones"));
    }
}
