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
            evidence: evidence.into(),
            advice: if severity == Severity::Ok { "" } else { advice }.to_owned(),
        }
    }

    pub fn ok(
        check: &'static str,
        subject: impl Into<String>,
        evidence: impl Into<String>,
    ) -> Self {
        Self::new(check, Severity::Ok, subject, evidence, "")
    }
}
