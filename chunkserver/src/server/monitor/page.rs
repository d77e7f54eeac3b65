//! The status page. `maud` escapes everything that is not a literal.

use std::time::Duration;

use bytesize::ByteSize;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::zone_map::LAYERS;
use super::{health_name, state_name};
use crate::{DriveStatus, Progress, Status};

/// `maps` has the zone map of each drive of `status`.
pub(super) fn render(status: &Status, maps: &[Markup]) -> Markup {
    let health = health_name(status.health);
    html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="refresh" content="10";
                title { "chunkserver: " (health) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                h1 { "chunkserver " span.badge.(health) { (health) } }
                p.dim {
                    "Pool " (status.pool_id) " · " (status.data_shards) "+" (status.parity_shards)
                    " · " (status.allocator) " allocator · up " (duration(status.uptime_seconds))
                    " · " a href="metrics" { "metrics" }
                }
                (summary(status))
                h2 { "Drives" }
                div.scroll { (drives(&status.drives)) }
                h2 { "Zones" }
                (zones(&status.drives, maps))
                h2 { "Mean time of a request" }
                div.scroll { (requests(status)) }
            }
        }
    }
}

fn summary(status: &Status) -> Markup {
    let share = |part, whole| format!("{} of {}", ByteSize(part), ByteSize(whole));
    html! {
        dl {
            div { dt { "Drive failures tolerated" } dd { (status.failures_tolerated) } }
            div { dt { "Chunks" } dd { (status.chunks) } }
            @if status.lost_chunks > 0 {
                div { dt { "Lost chunks" } dd { span.badge { (status.lost_chunks) } } }
            }
            div { dt { "Space" } dd { (share(status.used_bytes, status.capacity_bytes)) } }
            div { dt { "Buffers" } dd { (share(status.memory_used_bytes, status.memory_budget_bytes)) } }
            div { dt { "Index" } dd { (share(status.index_bytes, status.index_bytes_max)) } }
            (progress("Rebuild", status.rebuild))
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
                    (ByteSize(progress.done_bytes)) " of " (ByteSize(progress.total_bytes))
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
                    td { (ByteSize(drive.write_bytes)) }
                    td { (ByteSize(drive.read_bytes)) }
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
                tr { td { (drive.id) } td.map { (map) } }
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
            ..Status::default()
        };
        let page = render(&status, &[]).into_string();
        assert_eq!(page.matches("&lt;img src=x&gt;").count(), 4);
        assert!(!page.contains("<img"));
    }
}
