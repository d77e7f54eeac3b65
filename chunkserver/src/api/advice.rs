//! What is wrong, and what to do about it.

use serde::Serialize;

/// One problem of a pool. The texts are for people, and may change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Advice {
    /// What it is about, such as a drive with its path, serial number and failure domain.
    pub subject: String,
    /// What is wrong.
    pub problem: String,
    /// What to do next.
    pub action: String,
}
