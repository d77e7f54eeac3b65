//! `write_cache`: a rotating disk that writes through loses a revolution between two writes.

use super::count;
use crate::cli::doctor::finding::{Check, Finding};
use crate::cli::doctor::survey::Survey;

const CHECK: Check = Check("write_cache");

const EVIDENCE: &str = "this rotating disk has its write cache off, so it waits a revolution \
    between one write and the next";
const ADVICE: &str = "Turn the cache on with hdparm -W1 (SATA) or sdparm --set WCE --save (SAS), \
    then write 1 to /sys/block/DISK/device/rescan, so that the kernel flushes it. That is safe: \
    the server flushes before it calls a write durable. Leave a RAID controller's volume as it is.";

pub fn check(survey: &Survey) -> Vec<Finding> {
    let disks = survey.disks.iter();
    let known = disks.filter(|disk| disk.rotational == Some(true) && disk.caches_writes.is_some());
    let findings = (known.clone())
        .filter(|disk| disk.caches_writes == Some(false))
        .map(|disk| CHECK.warn(disk.path(), EVIDENCE, ADVICE));
    let judged = count(known.count(), "rotating disk");
    let evidence = format!("none has its write cache off, of {judged} with a known setting");
    CHECK.or_ok(findings.collect(), "disks", &evidence)
}
