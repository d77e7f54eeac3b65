//! The checks. Each gives its problems, or else one finding that says what it looked at.

mod atime;
mod fullness;
mod io_uring;
mod link;
mod load;
mod memory;
mod models;
mod pool;
mod scheduler;
mod swap;

use std::cmp::Reverse;

use super::finding::{Finding, Severity};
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
    ];
    checks.iter().flat_map(|check| check(survey)).collect()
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
    findings.sort_by_key(|finding| Reverse(finding.severity));
    findings
}

/// Puts an `ok` finding in the place of none.
fn or_ok(
    mut findings: Vec<Finding>,
    check: &'static str,
    subject: &str,
    evidence: String,
) -> Vec<Finding> {
    if findings.is_empty() {
        findings.push(Finding::new(check, Severity::Ok, subject, evidence, ""));
    }
    findings
}

/// `1 disk`, `8 disks`.
fn count(number: usize, noun: &str) -> String {
    format!("{number} {noun}{}", if number == 1 { "" } else { "s" })
}
