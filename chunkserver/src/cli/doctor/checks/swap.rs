//! `swap`: swap in use, the server's pages in it, and swap on a pool's disk.

use super::pool;
use crate::cli::doctor::finding::{Check, Finding, Severity};
use crate::cli::doctor::host::memory::{Paging, SwapArea};
use crate::cli::doctor::host::process::Process;
use crate::cli::doctor::host::stack::Disks;
use crate::cli::doctor::survey::Survey;
use crate::cli::units::size;

const CHECK: Check = Check("swap");

/// Pages a second, in and out. A few cold pages in swap harm nobody.
const PAGING_WARN: f64 = 10.0;
const PAGING_FAIL: f64 = 1000.0;
const USED_SHARE_OF_RAM_WARN: f64 = 0.05;
const SERVER_BYTES_WARN: u64 = 1 << 20;
const SERVER_BYTES_FAIL: u64 = 64 << 20;

const HOST_ADVICE: &str = "The host is short of RAM. Lower memory_budget or move other programs \
    away, and set lock_memory = true. vm.swappiness=0 does not turn swap off; swapoff -a does.";
const SERVER_ADVICE: &str = "Each touch of such a page waits for a disk, which looks like slow \
    storage. Set lock_memory = true and restart, or run the server with MemorySwapMax=0. \
    vm.swappiness=0 does not turn swap off.";
const DISK_ADVICE: &str = "Paging competes with the pool for this disk. Turn the area off \
    (swapoff) and take it out of /etc/fstab, or move it to another disk.";

pub fn check(survey: &Survey) -> Vec<Finding> {
    let mut findings = vec![host(survey)];
    findings.extend(survey.processes.iter().filter_map(|p| server(survey, p)));
    findings.extend((survey.memory.swap_areas.iter()).filter_map(|area| on_pool(survey, area)));
    findings
}

/// The rate of paging. It comes in bursts, so a quiet moment does not clear the time since boot.
fn pages_per_second(survey: &Survey) -> f64 {
    let used = survey.memory.swap_used_bytes.is_some_and(|bytes| bytes > 0);
    let since_boot = survey.paging_since_boot.filter(|_| used);
    let spans = survey.recent_paging.iter().chain(&since_boot);
    spans.map(Paging::pages_per_second).fold(0.0, f64::max)
}

/// The disks that paging keeps at work.
pub fn disks_in_use(survey: &Survey) -> Disks {
    let paging = survey.recent_paging.or(survey.paging_since_boot);
    let is_paging = paging.is_some_and(|paging| paging.pages_per_second() >= PAGING_WARN);
    (survey.memory.swap_areas.iter())
        .filter(|area| is_paging && area.used_bytes > 0)
        .flat_map(|area| survey.stack().disks_of(&area.path))
        .collect()
}

fn host(survey: &Survey) -> Finding {
    let memory = &survey.memory;
    let Some(used_bytes) = memory.swap_used_bytes else {
        return CHECK.ok("host", "no swap was found");
    };
    let mut evidence = format!("{} of swap in use", size(used_bytes));
    let spans = [
        ("since boot", survey.paging_since_boot),
        ("just now", survey.recent_paging),
    ];
    for (when, paging) in spans {
        let Some(paging) = paging else { continue };
        let [pages_in, pages_out, faults] =
            [paging.pages_in, paging.pages_out, paging.major_faults]
                .map(|total| total as f64 / paging.seconds);
        evidence += &format!(
            "; {pages_in:.0} pages in, {pages_out:.0} out and {faults:.0} major faults a second {when}"
        );
    }
    if used_bytes > 0 && memory.swappiness == Some(0) {
        evidence += "; all with vm.swappiness=0";
    }
    let mut severity = Severity::grade(pages_per_second(survey), PAGING_WARN, PAGING_FAIL);
    let share = memory.ram_bytes.map(|ram| used_bytes as f64 / ram as f64);
    if share.is_some_and(|share| share >= USED_SHARE_OF_RAM_WARN) {
        severity = severity.max(Severity::Warn);
    }
    CHECK.finding(severity, "host", evidence, HOST_ADVICE)
}

fn server(survey: &Survey, process: &Process) -> Option<Finding> {
    if process.swapped_bytes < SERVER_BYTES_WARN {
        return None;
    }
    let mut evidence = format!(
        "{} of the server is in swap and {} in RAM",
        size(process.swapped_bytes),
        size(process.resident_bytes)
    );
    if let Some(faults) = process.major_faults {
        evidence += &format!(", after {faults} major faults");
    }
    let status = survey.local_status();
    if let Some(split) = status.and_then(|status| pool::split("gets", &status.reads)) {
        evidence += &format!("; {split}");
    }
    let harmful =
        process.swapped_bytes >= SERVER_BYTES_FAIL || pages_per_second(survey) >= PAGING_WARN;
    let severity = Severity::fail_if(harmful);
    let subject = format!("process {}", process.pid);
    Some(CHECK.finding(severity, subject, evidence, SERVER_ADVICE))
}

fn on_pool(survey: &Survey, area: &SwapArea) -> Option<Finding> {
    let disks = survey.stack().disks_of(&area.path);
    let shared: Vec<_> = (survey.disks.iter())
        .filter(|disk| survey.knows_pool() && disks.contains(&disk.name))
        .map(|disk| disk.path())
        .collect();
    if shared.is_empty() {
        return None;
    }
    let evidence = format!(
        "this swap area, with {} in use, shares {} with the pool",
        size(area.used_bytes),
        shared.join(", ")
    );
    let harmful = area.used_bytes > 0 && pages_per_second(survey) >= PAGING_WARN;
    let severity = Severity::fail_if(harmful);
    let subject = area.path.display();
    Some(CHECK.finding(severity, subject, evidence, DISK_ADVICE))
}
