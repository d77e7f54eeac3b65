//! The work that an open store does by itself, and the operator's calls that steer it.
//!
//! Each task owns its state, and changes the engine in short steps.

pub mod admin;
mod checkpoint;
mod cleaner;
mod commit_loop;
pub mod convert;
mod defragment;
mod drives;
mod guard;
mod idle;
mod index;
mod inspect;
pub mod loss_check;
mod repair;
pub mod roots;
pub mod scrub;
mod start;
pub mod verify;

#[cfg(any(test, feature = "cli"))]
pub use cleaner::clean_segment;
pub use start::{start_indexing, start_mending, start_writing};
