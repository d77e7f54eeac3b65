//! `link`: a SAS, SATA or PCIe link that runs below its rating.

use std::collections::BTreeMap;

use super::count;
use crate::cli::doctor::finding::{Check, Finding};
use crate::cli::doctor::host::link::{self, Bus, Link, Speed};
use crate::cli::doctor::survey::Survey;

const CHECK: Check = Check("link");

const CABLE_ADVICE: &str = "A link steps down after errors, or to suit an older port or drive. \
    Look for resets in the kernel log, and reseat or change the cable, the bay or the port.";
const PCIE_ADVICE: &str = "Reseat the card or move it to a slot that matches it, and check the \
    slot's speed and lane settings in the firmware.";

pub fn check(survey: &Survey) -> Vec<Finding> {
    let mut links = BTreeMap::<String, (Link, Vec<String>)>::new();
    for disk in &survey.disks {
        for link in link::of_disk(&survey.root, disk) {
            let (_, disks) = links.entry(link.name.clone()).or_insert((link, Vec::new()));
            if !disks.contains(&disk.path()) {
                disks.push(disk.path());
            }
        }
    }
    let examined = count(links.len(), "link");
    let evidence = format!("none is below its rating, of {examined}");
    let findings = links
        .values()
        .filter_map(|(link, disks)| judge(link, disks));
    CHECK.or_ok(findings.collect(), "links", &evidence)
}

fn judge(link: &Link, disks: &[String]) -> Option<Finding> {
    let below = |speed: &Speed| speed.rate < link.rated.rate || speed.lanes < link.rated.lanes;
    if !below(&link.actual) {
        return None;
    }
    let (bus, advice) = match link.bus {
        Bus::Sata => ("SATA", CABLE_ADVICE),
        Bus::Sas => ("SAS", CABLE_ADVICE),
        Bus::Pcie => ("PCIe", PCIE_ADVICE),
    };
    let show = |Speed { rate, lanes }| match link.bus {
        Bus::Pcie => format!("{rate} GT/s x{lanes}"),
        Bus::Sata | Bus::Sas => format!("{rate} Gbit/s"),
    };
    let name = &link.name;
    let actual = show(link.actual);
    let rated = show(link.rated);
    let mut evidence = format!("{bus} link {name} runs at {actual}, but is rated for {rated}");
    if let Some(slot) = link.slot.filter(below) {
        evidence += &format!("; its slot offers {}", show(slot));
    }
    let subject = match disks {
        [disk] => disk,
        _ => {
            evidence += &format!("; it carries {}", disks.join(", "));
            name
        }
    };
    Some(CHECK.warn(subject, evidence, advice))
}
