//! Following the drives: noticing one that is slow or silent, reviving one after an error, and
//! taking one back that returns.

mod revive;
mod search;
mod slow;
mod watch;

pub use revive::revive_broken;
pub use search::{search, search_for_missing};
pub use watch::watch;
