//! What a cluster stores, as values and as bytes. Nothing here does I/O.

pub mod extents;
pub mod layout;
pub mod log;
pub mod names;
pub mod rows;
pub mod versioned;
