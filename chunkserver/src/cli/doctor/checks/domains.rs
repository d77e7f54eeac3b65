//! `domains`: whether the pool's failure domains are enough for one of them to fail.

use chunkserver::Status;

use super::count;
use crate::cli::doctor::finding::{Finding, Severity};
use crate::cli::doctor::survey::Survey;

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
    let advice = status
        .advice
        .iter()
        .find(|advice| advice.subject == "failure domains");
    match (advice, status.domain_failures_tolerated) {
        (Some(advice), _) => (Severity::Warn, advice.problem.clone()),
        (None, Some(tolerated)) => (
            Severity::Ok,
            format!("{} may fail", count(tolerated, "domain")),
        ),
        (None, None) if status.drives.iter().any(|drive| !drive.domain.is_empty()) => {
            (Severity::Ok, "not known from this server".into())
        }
        (None, None) => (Severity::Ok, "no drive has a failure domain".into()),
    }
}
