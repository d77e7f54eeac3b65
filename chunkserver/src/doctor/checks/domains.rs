//! `domains`: whether the pool's failure domains are enough for one of them to fail.

use std::collections::BTreeMap;

use chunkserver::{DriveState, Status};

use super::count;
use crate::doctor::finding::{Finding, Severity};
use crate::doctor::survey::Survey;

const CHECK: &str = "domains";

const ADVICE: &str = "Spread the drives over more shelves or controllers, and give each drive its \
    domain with chunkserver drive label. Until then the pool survives the loss of drives, but not \
    of a whole domain.";

pub fn check(survey: &Survey) -> Finding {
    let (severity, evidence) = match survey.status() {
        Some(status) => judge(status),
        None => (Severity::Ok, "not known without the server".into()),
    };
    Finding::new(CHECK, severity, "pool", evidence, ADVICE)
}

fn judge(status: &Status) -> (Severity, String) {
    let mut sizes = BTreeMap::<&str, usize>::new();
    for drive in &status.drives {
        if drive.state != DriveState::Failed {
            *sizes.entry(&drive.domain).or_default() += 1;
        }
    }
    let drives: usize = sizes.values().sum();
    let unlabelled = sizes.remove("");
    let Some((largest, &size)) = sizes.iter().max_by_key(|&(_, size)| size) else {
        return (Severity::Ok, "no drive has a failure domain".into());
    };
    let (k, m) = (status.data_shards, status.parity_shards);
    let (needed, domains) = ((k + m).div_ceil(m.max(1)), count(sizes.len(), "domain"));
    let cause = if let Some(unlabelled) = unlabelled {
        format!("the pool has {} without one", count(unlabelled, "drive"))
    } else if sizes.len() < needed {
        format!("the pool has {domains}")
    } else if 2 * size >= drives {
        format!("{largest} has {size} of the {drives} drives")
    } else {
        let evidence = format!("{domains}, which is enough for {k}+{m} stripes");
        return (Severity::Ok, evidence);
    };
    let evidence = format!(
        "no domain may fail: {cause}; {k}+{m} stripes take {needed} domains, with every drive in \
         one and none with half the drives"
    );
    (Severity::Warn, evidence)
}
