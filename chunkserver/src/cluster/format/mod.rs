//! What a cluster stores, as values and as bytes. Nothing here does I/O.

pub mod extents;
pub mod layout;
pub mod names;
pub mod versioned;
