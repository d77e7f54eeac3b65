//! `drives` and `server`: what was examined, and the server's own view.

use std::collections::BTreeMap;

use chunkserver::{DriveState, Health, RequestStats, Status};

use super::count;
use crate::cli::doctor::finding::{Finding, Severity, with_facts};
use crate::cli::doctor::survey::{Drive, Survey};

const ABSENT_ADVICE: &str = "Check the path. If the drive should be there, check its cable, the \
    kernel log and its udev rule.";
const HEALTH_ADVICE: &str = "chunkserver status shows each drive. Bring back or replace those \
    that are away; chunkserver ls --lost names the chunks beyond repair.";

pub fn drives(survey: &Survey) -> Vec<Finding> {
    // For each disk, the first of its names. One that is cabled twice has two.
    let mut first_names = BTreeMap::new();
    let mut second_paths = Vec::new();
    let mut disks = Vec::new();
    for disk in &survey.disks {
        let identity = disk.wwid.as_ref().map(|wwid| (wwid, &disk.serial));
        let first = identity.map(|key| *first_names.entry(key).or_insert(&disk.name));
        match first.zip(disk.wwid.as_ref()) {
            Some((first, wwid)) if *first != disk.name => {
                let evidence = format!("a second path to /dev/{first}, whose WWID is {wwid}");
                second_paths.push(Finding::ok("drives", disk.path(), evidence));
            }
            _ => disks.push(disk.name.as_str()),
        }
    }
    let is_second_path = |drive: &&Drive| {
        let mut names = drive.disks.iter();
        drive.mount.is_none()
            && !drive.disks.is_empty()
            && names.all(|name| !disks.contains(&name.as_str()))
    };
    let on = match disks.len() {
        0 => "no disk that sysfs shows".to_owned(),
        number => format!("{}: {}", count(number, "disk"), disks.join(", ")),
    };
    let evidence = match survey.drives.len() - survey.drives.iter().filter(is_second_path).count() {
        0 => format!("the pool's drives are not known, so all were examined; the host has {on}"),
        number => format!("{} on {on}", count(number, "drive")),
    };
    let absent = survey
        .drives
        .iter()
        .filter(|drive| is_absent(survey, drive));
    let absent = absent.map(|drive| {
        let subject = drive.path.to_string_lossy();
        let evidence = "no such drive was found";
        Finding::new("drives", Severity::Warn, subject, evidence, ABSENT_ADVICE)
    });
    absent
        .chain([Finding::ok("drives", "pool", evidence)])
        .chain(second_paths)
        .collect()
}

/// A snapshot holds no drive files, and a user may have no right to look for them.
fn is_absent(survey: &Survey, drive: &Drive) -> bool {
    if survey.root.is_live() {
        matches!(survey.root.locate(&drive.path).try_exists(), Ok(false))
    } else {
        drive.path.starts_with("/dev")
            && !drive.path.starts_with("/dev/shm")
            && drive.disks.is_empty()
    }
}

pub fn server(survey: &Survey) -> Vec<Finding> {
    let url = &survey.server.url;
    let status = match &survey.server.status {
        Ok(status) => status,
        Err(reason) => return vec![Finding::ok("server", url, reason)],
    };
    let (severity, mut evidence) = health(status);
    if survey.server_is_remote {
        evidence += "; it seems to run on another host, so run doctor there too";
    }
    let splits = [split("gets", &status.reads), split("puts", &status.writes)];
    let splits = (splits.into_iter().flatten()).map(|split| Finding::ok("server", url, split));
    let health = Finding::new("server", severity, url, evidence, HEALTH_ADVICE);
    [health].into_iter().chain(splits).collect()
}

fn health(status: &Status) -> (Severity, String) {
    let (severity, state) = match status.health {
        Health::Ok => (Severity::Ok, "is healthy"),
        Health::ReadOnly => (Severity::Fail, "is read-only"),
        Health::DataLoss => (Severity::Fail, "has lost data"),
        _ => (Severity::Warn, "is degraded"),
    };
    let margin = count(status.failures_tolerated, "more drive");
    let mut evidence = format!("the pool {state}, and can lose {margin}");
    for drive in &status.drives {
        let facts = [
            ("serial", &*drive.serial),
            ("domain", &*drive.domain),
            ("last at", &*drive.path),
        ];
        let name = with_facts(&format!("drive {}", drive.id), &facts);
        match drive.state {
            DriveState::Missing => evidence += &format!("; {name} is missing"),
            DriveState::Failed => evidence += &format!("; {name} has failed"),
            _ => {}
        }
    }
    (severity, evidence)
}

/// Where the time of one kind of request went. Page faults count as time in the process.
pub fn split(kind: &str, stats: &RequestStats) -> Option<String> {
    let [queue, device, process] = [
        stats.queue_seconds,
        stats.device_seconds,
        stats.process_seconds,
    ]
    .map(|seconds| 1e3 * seconds / stats.count as f64);
    (stats.count > 0).then(|| {
        format!(
            "{kind} spend {queue:.1} ms in queues, {device:.1} ms at the drives and \
            {process:.1} ms in the process"
        )
    })
}
