//! `scheduler`: before Linux 6.10, only `mq-deadline` keeps the parts of a zone write in order.

use super::{count, or_ok};
use crate::cli::doctor::finding::{Finding, Severity};
use crate::cli::doctor::survey::Survey;

const CHECK: &str = "scheduler";

const ADVICE: &str = "Writes must then stay below max_sectors_kb, which costs speed. Write \
    mq-deadline to /sys/block/DISK/queue/scheduler and restart the server; the packaged udev rule \
    does so at each boot.";

pub fn check(survey: &Survey) -> Vec<Finding> {
    let release = survey.root.text("/proc/sys/kernel/osrelease");
    let release = release.unwrap_or_else(|| "of unknown version".into());
    if version(&release) >= Some((6, 10)) {
        let evidence = format!("Linux {release} keeps zone writes in order under any scheduler");
        return vec![Finding::ok(CHECK, "disks", evidence)];
    }
    let zoned: Vec<_> = survey
        .disks
        .iter()
        .filter(|disk| disk.host_managed)
        .collect();
    let findings = zoned.iter().filter_map(|disk| {
        let scheduler = disk
            .scheduler
            .as_ref()
            .filter(|name| *name != "mq-deadline")?;
        let evidence = format!(
            "this zoned disk uses {scheduler}, and on Linux {release} only mq-deadline keeps \
            the parts of a large write in order"
        );
        Some(Finding::new(
            CHECK,
            Severity::Warn,
            disk.path(),
            evidence,
            ADVICE,
        ))
    });
    let evidence = format!(
        "none lacks mq-deadline, of {}",
        count(zoned.len(), "zoned disk")
    );
    or_ok(findings.collect(), CHECK, "disks", evidence)
}

fn version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
