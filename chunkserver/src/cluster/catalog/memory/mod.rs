//! A catalog in memory, for tests. It has a primary and a standby, and can fail over.
//!
//! Each operation is one step on the tables. Around that step it crosses a [`Wire`] twice, and a
//! simulation delays or fails it there.

mod blobs;
mod buckets;
mod chunks;
mod log;
mod nodes;
mod restore;
mod server;
mod standing;
mod tables;
mod unclaimed;

#[cfg(test)]
pub use buckets::StoredSums;
pub use server::{Backup, MemoryCatalog, Wire};

impl super::Catalog for server::Connection {}
