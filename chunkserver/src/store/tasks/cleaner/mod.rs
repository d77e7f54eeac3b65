//! The cleaner copies live bytes out of the emptiest segments, its *victims*, to free their zones.
//!
//! It works in *lanes*, about one for every k+m drives. Within a lane three stages overlap: one
//! reads ahead, one places the copies, and one points the index at those that are durable.

mod backoff;
mod copier;
mod finisher;
mod policy;
mod reader;
mod round;
mod task;

pub use finisher::apply_move;
#[cfg(any(test, feature = "cli"))]
pub use round::clean_segment;
pub use task::run;
