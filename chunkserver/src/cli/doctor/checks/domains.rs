//! `domains`: whether the pool's failure domains are enough for one of them to fail.

use super::count;
use crate::cli::doctor::finding::{Check, Finding};
use crate::cli::doctor::survey::Survey;

const CHECK: Check = Check("domains");

/// The subject of the server's own advice on this.
const SUBJECT: &str = "failure domains";

const ADVICE: &str = "Spread the drives over more shelves or controllers, and give each drive its \
    domain with chunkserver drive label. Until then the pool survives the loss of drives, but not \
    of a whole domain.";

pub fn check(survey: &Survey) -> Finding {
    let Some(status) = survey.status() else {
        return CHECK.ok("pool", "not known without the server");
    };
    if let Some(advice) = status.advice.iter().find(|a| a.subject == SUBJECT) {
        return CHECK.warn("pool", &advice.problem, ADVICE);
    }
    let has_labels = status.drives.iter().any(|drive| !drive.domain.is_empty());
    match status.domain_failures_tolerated {
        Some(tolerated) => CHECK.ok("pool", format!("{} may fail", count(tolerated, "domain"))),
        None if has_labels => CHECK.ok("pool", "not known from this server"),
        None => CHECK.ok("pool", "no drive has a failure domain"),
    }
}
