//! Findings as text for people.

use super::finding::{Finding, Severity};
use crate::cli::output::{printable, table};

/// Problems first, each piece of advice once; then what is in order.
pub fn text(findings: &[Finding]) -> String {
    let (fine, problems): (Vec<_>, Vec<_>) =
        findings.iter().partition(|f| f.severity == Severity::Ok);
    let mut lines = Vec::new();
    let alike = |a: &&Finding, b: &&Finding| (a.severity, &a.advice) == (b.severity, &b.advice);
    for group in problems.chunk_by(alike) {
        let first = group[0];
        let label = if first.severity == Severity::Fail {
            "FAIL"
        } else {
            "WARN"
        };
        lines.push(format!("{label}  {}", first.check));
        let evidence =
            |f: &&Finding| printable(&format!("      {}: {}", f.full_subject(), f.evidence));
        lines.extend(group.iter().map(evidence));
        lines.push(format!("      Advice: {}\n", printable(&first.advice)));
    }
    let row = |f: &&Finding| vec![f.check.to_owned(), f.full_subject(), f.evidence.clone()];
    lines.push(table(&["OK", "SUBJECT", "EVIDENCE"], fine.iter().map(row)));
    let failures = (problems.iter().filter(|f| f.severity == Severity::Fail)).count();
    let warnings = problems.len() - failures;
    let passes = fine.len();
    lines.push(format!("\n{failures} fail, {warnings} warn, {passes} ok"));
    lines.join("\n")
}
