//! Chunks, extents and log entries as the store works with them. `format` has their encodings.

mod entry;
mod extent;
mod version;

pub use entry::{Change, Entry, entry_allowance_bytes};
pub use extent::{EXTENT_ENCODED_BYTES_MAX, Extent, StripeRange, extend, overlay};
pub use version::{Chunk, is_well_formed};
