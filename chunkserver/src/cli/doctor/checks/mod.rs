//! The checks. Each gives its problems, or else one finding that says what it looked at.

mod atime;
mod domains;
mod fullness;
mod io_uring;
mod link;
mod load;
mod memory;
mod models;
mod pool;
mod scheduler;
mod swap;
mod write_cache;

use std::cmp::Reverse;

use super::finding::Finding;
use super::survey::Survey;

/// The checks that need no load on the drives.
pub fn at_rest(survey: &Survey) -> Vec<Finding> {
    let checks = [
        models::drive_managed_smr,
        models::qlc,
        swap::check,
        memory::check,
        fullness::check,
        scheduler::check,
        io_uring::check,
        atime::check,
        link::check,
        write_cache::check,
    ];
    let findings = checks.iter().flat_map(|check| check(survey));
    identify_drives(survey, findings.collect())
}

/// Every check, the worst findings first.
pub fn all(survey: &Survey) -> Vec<Finding> {
    let mut findings = at_rest(survey);
    let symptoms = [load::seek_bound(survey), load::slow_drive(survey)].concat();
    if survey.knows_pool() {
        models::confirm(&mut findings, &symptoms);
    }
    findings.extend(symptoms);
    findings.extend(pool::drives(survey));
    findings.extend(pool::server(survey));
    findings.push(domains::check(survey));
    findings.sort_by_key(|finding| Reverse(finding.severity));
    identify_drives(survey, findings)
}

fn identify_drives(survey: &Survey, mut findings: Vec<Finding>) -> Vec<Finding> {
    for finding in &mut findings {
        let disk = (survey.disks.iter()).find(|disk| disk.path() == finding.subject);
        let drive = survey.drive_named(&finding.subject);
        let serials = [disk.map(|d| &d.serial), drive.map(|d| &d.serial)];
        let is_known = |fact: &&String| !fact.is_empty();
        finding.serial = serials.into_iter().flatten().find(is_known).cloned();
        finding.domain = drive.map(|drive| &drive.domain).filter(is_known).cloned();
    }
    findings
}

/// `1 disk`, `8 disks`.
fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
