//! Copying buckets from any S3 server, with their history.
//!
//! A *pass* lists both sides and copies what is missing. It keeps no state of its own, so the next
//! pass goes on from wherever one was stopped.

mod bucket;
mod carrying;
mod findings;
mod importer;
mod pairs;
mod places;
mod settings;
mod verifying;

pub use findings::{Finding, FindingKind, ImportTotals};
pub use importer::{Importer, Pass};
