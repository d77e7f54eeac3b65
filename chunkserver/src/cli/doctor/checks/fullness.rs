//! `fullness`: the pool, and the filesystems under sparse drive files.

use std::collections::BTreeMap;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use crate::cli::doctor::finding::{Check, Finding, Severity};
use crate::cli::doctor::survey::Survey;
use crate::cli::units::size;

const CHECK: Check = Check("fullness");

const SHARE_WARN: f64 = 0.9;
const SHARE_FAIL: f64 = 0.98;

const POOL_ADVICE: &str = "The fuller the pool, the more the cleaner copies for each byte written, \
    and a full one refuses puts. Delete chunks, or add drives (chunkserver drive add).";
const FILESYSTEM_ADVICE: &str = "Writes fail when the filesystem is full, whatever room the pool \
    has. Free space on it, or move the drive files.";

pub fn check(survey: &Survey) -> Vec<Finding> {
    let mut findings = Vec::new();
    if let Some(status) = survey.status() {
        let capacity = status.capacity_bytes;
        findings.extend(gauge("pool", status.used_bytes, capacity, POOL_ADVICE));
    }
    findings.extend(filesystems(survey));
    CHECK.or_ok(findings, "pool", "not known without a server")
}

fn gauge(subject: &str, used_bytes: u64, total_bytes: u64, advice: &str) -> Option<Finding> {
    let share = used_bytes as f64 / total_bytes as f64;
    let used = size(used_bytes);
    let total = size(total_bytes);
    let evidence = format!("{:.0}% full: {used} of {total}", 100.0 * share);
    let severity = Severity::grade(share, SHARE_WARN, SHARE_FAIL);
    (total_bytes > 0).then(|| CHECK.finding(severity, subject, evidence, advice))
}

/// A snapshot's files are on another filesystem than the host's.
fn filesystems(survey: &Survey) -> Vec<Finding> {
    let mut holes = BTreeMap::<&Path, u64>::new();
    for drive in survey.drives.iter().filter(|_| survey.root.is_live()) {
        if let (Some(mount), Some(file)) = (&drive.mount, survey.root.metadata(&drive.path)) {
            let sum = holes.entry(&mount.point).or_default();
            *sum = sum.saturating_add(file.len().saturating_sub(file.blocks() * 512));
        }
    }
    let findings = holes.into_iter().filter_map(|(point, hole_bytes)| {
        let space = rustix::fs::statvfs(survey.root.locate(point)).ok()?;
        let [used_bytes, free_bytes] =
            [space.f_blocks.saturating_sub(space.f_bfree), space.f_bavail]
                .map(|blocks| blocks.saturating_mul(space.f_frsize));
        filesystem(point, used_bytes, free_bytes, hole_bytes)
    });
    findings.collect()
}

fn filesystem(point: &Path, used_bytes: u64, free_bytes: u64, hole_bytes: u64) -> Option<Finding> {
    let subject = point.to_string_lossy();
    let total_bytes = used_bytes.saturating_add(free_bytes);
    let mut finding = gauge(&subject, used_bytes, total_bytes, FILESYSTEM_ADVICE)?;
    finding.evidence += &format!(", and the drive files may grow by {}", size(hole_bytes));
    (hole_bytes > free_bytes).then_some(finding)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn filesystem_matters_when_it_is_nearly_full_and_the_files_can_outgrow_it() {
        let severity = |used, free, holes| {
            filesystem(Path::new("/srv"), used, free, holes).map(|finding| finding.severity)
        };
        assert_eq!(severity(99, 1, 0), None);
        assert_eq!(severity(10, 90, 500), Some(Severity::Ok));
        assert_eq!(severity(95, 5, 500), Some(Severity::Warn));
        assert_eq!(severity(99, 1, 500), Some(Severity::Fail));
    }
}
