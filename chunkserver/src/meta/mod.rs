//! What writes and listings mean, for the store and the cluster alike. Nothing here does I/O.
//!
//! A back end reads the keys of a write's [`Scope`] into a [`Snapshot`]. [`Snapshot::plan`] turns
//! that into a [`ChangeSet`], which the back end commits unless those keys have changed meanwhile.

mod buckets;
mod changes;
mod key_range;
mod listing;
mod plan;
mod rules;
mod snapshot;
mod totals;

#[cfg(feature = "cluster")]
pub use buckets::Counted;
pub use buckets::{BucketChange, BucketReport, BucketSizes, BucketTotals, Counts};
#[cfg(any(feature = "cluster", feature = "s3"))]
pub use buckets::{counter, with_prefix};
#[cfg(feature = "s3")]
pub use buckets::{locked_bytes, record_charge};
pub use changes::{Change, Content, NewChunk, Piece};
pub use key_range::KeyRange;
pub use listing::{Listing, Next};
pub use rules::check_gathered_extents;
#[cfg(feature = "cluster")]
pub use snapshot::Access;
pub use snapshot::{Draft, Record, Scope, Snapshot, Write};
pub use totals::Totals;
