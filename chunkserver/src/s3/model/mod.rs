//! Buckets, objects, versions and uploads, kept in private chunks.
//!
//! Nothing here holds a lock or any state. Each change is one batch whose conditions name the
//! chunks that it has read, so a change that loses a race fails whole and is made again.

pub mod bucket;
pub mod cors;
pub mod cursor;
pub mod data_keys;
pub mod document;
pub mod expiry;
pub mod garbage;
pub mod history;
pub mod import;
pub mod lifecycle;
pub mod listing;
pub mod names;
pub mod origin;
pub mod parts;
pub mod public_access;
pub mod quota;
pub mod reading;
pub mod record;
pub mod records;
pub mod remote;
pub mod removal;
pub mod replication;
pub mod time;
pub mod upload;
pub mod version;
pub mod writing;

use crate::private::PrivateChunks;

/// The private keys of a back end.
pub(super) type Backend = dyn PrivateChunks;
