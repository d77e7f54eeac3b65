//! The index's runs on the drives: reading and writing their blocks, outside the lock.
//!
//! A run consists of *parts*, one in each of its segments. A part is a tree of three levels: pages of
//! entries, directories that list pages and filter their keys, and a top that lists the directories.

mod audit;
mod blocks;
mod cursor;
mod lookup;
mod merging;
mod ranges;
mod sink;
mod writer;

pub use audit::{audit, is_consistent};
pub use lookup::{estimate_keys, find, pin_key, pin_keys};
pub use merging::{make_room, merge_slice, move_scratch_to_pool, rewrite_part, write_table};
pub use ranges::{GroupReader, RangeReader};
pub use sink::{Destination, scratch_error, scratch_file};
