//! Chunks, extents and log entries as the store works with them. `format` has their encodings.

mod crc;
mod entry;
mod extent;
mod fragments;
mod version;

pub use crc::{crc_between, crc_of_zeros, crc_overwritten};
pub use entry::{Change, Entry, entry_allowance_bytes};
pub use extent::{EXTENT_ENCODED_BYTES_MAX, Extent, StripeRange, extend, overlay};
pub use fragments::{COALESCED_EXTENTS, ExtentLimits};
pub use version::{Chunk, is_well_formed};
