//! The embedded store.
//!
//! The modules are listed from the bottom up, and each imports only from groups above its own.

mod clock;
mod errors;
mod events;
#[cfg(test)]
mod hold_timer;
mod holds;
mod ids;
mod target;
mod task_set;
mod times;
mod units;

mod chunk;
mod options;
mod stripe;

mod config;

mod drives;
mod index;

mod journal;
mod segments;

mod space;

mod engine;

mod shared;

mod progress;
mod read;

mod pages;

mod listing;
mod tasks;
mod write;

mod close;
mod open;

mod handle;
pub mod offline;

#[cfg(any(test, feature = "cli"))]
#[doc(hidden)]
pub mod synthetic;

#[cfg(test)]
mod namespace_tests;
#[cfg(test)]
mod scale;
#[cfg(test)]
mod worker_tests;

pub use handle::Store;
pub use options::{FormatOptions, StoreOptions};
pub use read::Download;
pub use write::Upload;
