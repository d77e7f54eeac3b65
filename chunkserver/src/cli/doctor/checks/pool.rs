//! `drives` and `server`: what was examined, and the server's own view.

use std::collections::BTreeMap;

use chunkserver::{DriveState, Health, RequestStats, Status};

use super::count;
use crate::cli::doctor::finding::{Check, Finding, Severity, with_facts};
use crate::cli::doctor::survey::{Drive, Survey};

const DRIVES: Check = Check("drives");
const SERVER: Check = Check("server");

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
                second_paths.push(DRIVES.ok(disk.path(), evidence));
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
    let mut findings = Vec::new();
    for drive in survey.drives.iter().filter(|d| is_absent(survey, d)) {
        let evidence = "no such drive was found";
        findings.push(DRIVES.warn(drive.path.display(), evidence, ABSENT_ADVICE));
    }
    findings.push(DRIVES.ok("pool", evidence));
    findings.extend(second_paths);
    findings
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
        Err(reason) => return vec![SERVER.ok(url, reason)],
    };
    let (severity, mut evidence) = health(status);
    if survey.server_is_remote {
        evidence += "; it seems to run on another host, so run doctor there too";
    }
    let splits = [split("gets", &status.reads), split("puts", &status.writes)];
    let splits = (splits.into_iter().flatten()).map(|split| SERVER.ok(url, split));
    let health = SERVER.finding(severity, url, evidence, HEALTH_ADVICE);
    [health].into_iter().chain(splits).collect()
}

fn health(status: &Status) -> (Severity, String) {
    let (severity, state) = match status.health {
        Health::Ok => (Severity::Ok, "is healthy"),
        Health::ReadOnly => (Severity::Fail, "is read-only"),
        Health::Unavailable => (Severity::Fail, "cannot read some of its data"),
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
    let ms_each = |seconds: f64| 1e3 * seconds / stats.count as f64;
    let text = format!(
        "{kind} spend {:.1} ms in queues, {:.1} ms at the drives and {:.1} ms in the process",
        ms_each(stats.queue_seconds),
        ms_each(stats.device_seconds),
        ms_each(stats.process_seconds),
    );
    (stats.count > 0).then_some(text)
}
