//! One result of one check.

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

impl Finding {
    /// A finding whose `advice` applies only if `severity` is above `Ok`.
    pub fn new(
        check: &'static str,
        severity: Severity,
        subject: impl Into<String>,
        evidence: impl Into<String>,
        advice: &str,
    ) -> Self {
        Self {
            check,
            severity,
            subject: subject.into(),
            serial: None,
            domain: None,
            evidence: evidence.into(),
            advice: if severity == Severity::Ok { "" } else { advice }.to_owned(),
        }
    }

    /// The subject, as a person who has to find it in a shelf needs it.
    pub fn full_subject(&self) -> String {
        let [serial, domain] =
            [&self.serial, &self.domain].map(|fact| fact.as_deref().unwrap_or_default());
        with_facts(&self.subject, &[("serial", serial), ("domain", domain)])
    }

    pub fn ok(
        check: &'static str,
        subject: impl Into<String>,
        evidence: impl Into<String>,
    ) -> Self {
        Self::new(check, Severity::Ok, subject, evidence, "")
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
