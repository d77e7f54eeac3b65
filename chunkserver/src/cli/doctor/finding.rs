//! One result of one check.

use std::fmt::Display;

use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Severity {
    Ok,
    /// Costs speed, or will cause trouble.
    Warn,
    /// Is causing trouble.
    Fail,
}

impl Severity {
    pub fn fail_if(harmful: bool) -> Self {
        if harmful { Self::Fail } else { Self::Warn }
    }

    /// `Warn` from one threshold on, and `Fail` from another.
    pub fn grade(value: f64, warn: f64, fail: f64) -> Self {
        if value >= warn {
            Self::fail_if(value >= fail)
        } else {
            Self::Ok
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub severity: Severity,
    pub subject: String,
    /// The subject's serial number, if it is a drive that has one.
    pub serial: Option<String>,
    /// The subject's failure domain, if it is one of the server's drives and has one.
    pub domain: Option<String>,
    pub evidence: String,
    /// Empty when there is nothing to do.
    pub advice: String,
}

/// One of the checks, by the name that its findings carry.
#[derive(Clone, Copy)]
pub struct Check(pub &'static str);

impl Check {
    /// A finding whose `advice` applies only if `severity` is above `Ok`.
    pub fn finding(
        self,
        severity: Severity,
        subject: impl Display,
        evidence: impl Display,
        advice: &str,
    ) -> Finding {
        Finding {
            check: self.0,
            severity,
            subject: subject.to_string(),
            serial: None,
            domain: None,
            evidence: evidence.to_string(),
            advice: if severity == Severity::Ok { "" } else { advice }.to_owned(),
        }
    }

    pub fn ok(self, subject: impl Display, evidence: impl Display) -> Finding {
        self.finding(Severity::Ok, subject, evidence, "")
    }

    pub fn warn(self, subject: impl Display, evidence: impl Display, advice: &str) -> Finding {
        self.finding(Severity::Warn, subject, evidence, advice)
    }

    /// Puts an `ok` finding in the place of none.
    pub fn or_ok(self, mut findings: Vec<Finding>, subject: &str, evidence: &str) -> Vec<Finding> {
        if findings.is_empty() {
            findings.push(self.ok(subject, evidence));
        }
        findings
    }
}

impl Finding {
    /// The subject, as a person who has to find it in a shelf needs it.
    pub fn full_subject(&self) -> String {
        let [serial, domain] =
            [&self.serial, &self.domain].map(|fact| fact.as_deref().unwrap_or_default());
        with_facts(&self.subject, &[("serial", serial), ("domain", domain)])
    }
}

/// `/dev/sdc (serial ZA123, domain left)`. Facts that are empty are left out.
pub fn with_facts(name: &str, facts: &[(&str, &str)]) -> String {
    let known = facts.iter().filter(|(_, fact)| !fact.is_empty());
    let known: Vec<_> = known.map(|(kind, fact)| format!("{kind} {fact}")).collect();
    match known.is_empty() {
        true => name.to_owned(),
        false => format!("{name} ({})", known.join(", ")),
    }
}
