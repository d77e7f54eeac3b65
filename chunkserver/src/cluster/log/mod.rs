//! The running backup of the catalog on the nodes. `docs/internals/cluster-log.md` is its design.

pub mod admission;
mod buckets;
mod chain;
mod discovery;
mod publishing;
mod report;
mod sealing;
pub mod takeover;
pub mod writing;

pub use discovery::{FoundLog, NamedNodes};
pub use report::{read_report, update_state};
