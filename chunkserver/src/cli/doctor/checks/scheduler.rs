//! `scheduler`: before Linux 6.10, only `mq-deadline` keeps the parts of a zone write in order.

use super::count;
use crate::cli::doctor::finding::{Check, Finding};
use crate::cli::doctor::survey::Survey;

const CHECK: Check = Check("scheduler");

const ADVICE: &str = "Writes must then stay below max_sectors_kb, which costs speed. Write \
    mq-deadline to /sys/block/DISK/queue/scheduler and restart the server; the packaged udev rule \
    does so at each boot.";

pub fn check(survey: &Survey) -> Vec<Finding> {
    let release = survey.root.text("/proc/sys/kernel/osrelease");
    let release = release.unwrap_or_else(|| "of unknown version".into());
    if version(&release) >= Some((6, 10)) {
        let evidence = format!("Linux {release} keeps zone writes in order under any scheduler");
        return vec![CHECK.ok("disks", evidence)];
    }
    let zoned = survey.disks.iter().filter(|disk| disk.host_managed);
    let findings = zoned.clone().filter_map(|disk| {
        let scheduler = disk.scheduler.as_ref().filter(|&s| s != "mq-deadline")?;
        let evidence = format!(
            "this zoned disk uses {scheduler}, and on Linux {release} only mq-deadline keeps \
            the parts of a large write in order"
        );
        Some(CHECK.warn(disk.path(), evidence, ADVICE))
    });
    let judged = count(zoned.count(), "zoned disk");
    let evidence = format!("none lacks mq-deadline, of {judged}");
    CHECK.or_ok(findings.collect(), "disks", &evidence)
}

fn version(release: &str) -> Option<(u32, u32)> {
    let mut numbers = release.split(|c: char| !c.is_ascii_digit());
    Some((numbers.next()?.parse().ok()?, numbers.next()?.parse().ok()?))
}
