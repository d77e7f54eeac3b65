//! The store's mutable state: the drives, the segments, the index and the journal, and the steps
//! that change them. Nothing outside this folder changes one of them directly.
//!
//! A step is synchronous and short, and does no I/O. It leaves its [`Effects`] for the caller to
//! carry out once the lock is released. Copying, CRCs and parity all run outside the engine.

mod admission;
mod advice;
mod checkpointing;
mod checkpoints;
mod commits;
mod damage;
mod domains;
mod drives;
mod headroom;
mod held_replies;
mod listing;
mod lookup;
mod moves;
mod moving;
mod placement;
mod progress;
mod recovery;
mod repairs;
mod reports;
mod run;
mod sealing;
mod sharing;
mod slow_drives;
mod staging;
mod state;
mod status;
mod timekeeping;
mod uploading;
mod uploads;

pub use admission::Growth;
pub use checkpointing::{Increment, SegmentChanges};
pub use drives::ERRORS_MAX;
pub use headroom::Headroom;
pub use moves::VictimStage;
pub use reports::{CleanerActivity, RescueActivity, ScrubPosition};
pub use run::{Blocked, Durable, Run};
pub use staging::{Partial, Staging};
pub use state::{Effects, Engine};
