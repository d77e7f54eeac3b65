//! Formatting a pool, and opening one.
//!
//! Opening reads all that it needs before it writes anything, so a refusal changes nothing.

mod default_code;
mod discover;
mod epoch;
mod erasure;
mod evidence;
mod format;
mod load;
mod recorded_paths;
mod recover;
mod replay;
mod running;
mod scan;

pub use discover::Survey;
pub use epoch::{begin_epoch, open};
pub use format::{format, format_spare};
pub use recorded_paths::probe_unnamed;
pub use recover::{NotRecovered, recover};
pub use replay::{Recovered, Strictness};
pub use running::Running;
