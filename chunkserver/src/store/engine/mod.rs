//! The store's mutable state: the drives, the segments, the index and the journal, and the steps
//! that change them. Nothing outside this folder changes one of them directly.
//!
//! A step is synchronous and short, and does no I/O. It leaves its [`Effects`] for the caller to
//! carry out once the lock is released. Copying, CRCs and parity all run outside the engine.

mod admission;
mod advice;
mod checkpoint_state;
mod checkpoint_steps;
mod cluster_keys;
mod commits;
mod conversion;
mod conversion_state;
mod damage;
mod domains;
mod drives;
mod headroom;
mod held_replies;
mod index_steps;
mod listing;
mod lookup;
mod move_steps;
mod move_table;
mod placement;
mod progress;
mod readability;
mod recovery;
mod repairs;
mod reports;
mod sealing;
mod sharing;
mod slow_drives;
mod staging;
mod state;
mod status;
mod timekeeping;
mod upload_steps;
mod upload_table;
mod write_run;

pub use admission::Growth;
pub use checkpoint_steps::{Increment, SegmentChanges};
pub use cluster_keys::ClusterKeys;
pub use drives::ERRORS_MAX;
pub use headroom::Headroom;
pub use index_steps::MergeJob;
pub use listing::Found;
pub use move_table::VictimStage;
pub use reports::{CleanerActivity, RescueActivity, ScrubPosition};
pub use staging::{Partial, Staging};
pub use state::{Effects, Engine};
pub use write_run::{Blocked, Durable, WriteRun};
