//! What writes and listings mean, for the store and the cluster alike. Nothing here does I/O.
//!
//! A back end reads the keys of a write's [`Scope`] into a [`Snapshot`]. [`Snapshot::plan`] turns
//! that into a [`ChangeSet`], which the back end commits unless those keys have changed meanwhile.

mod changes;
mod key_range;
mod listing;
mod plan;
mod rules;
mod snapshot;
mod totals;

pub use changes::{Change, Content, NewChunk, Piece};
pub use key_range::KeyRange;
pub use listing::{Listing, Next};
pub use rules::check_gathered_extents;
#[cfg(feature = "cluster")]
pub use snapshot::Access;
pub use snapshot::{Draft, Record, Scope, Snapshot, Write};
pub use totals::Totals;
