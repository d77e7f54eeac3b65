//! Following the drives: noticing one that is slow or silent, reviving one after an error,
//! taking one back that returns, and erasing one that has left.

mod erase;
mod revive;
mod search;
mod slow;
mod watch;

pub use erase::erase_departed;
pub use revive::revive_broken;
pub use search::{search, search_for_missing};
pub use watch::watch;
