//! The keys of server-side encryption.
//!
//! The operator's *master keys* are in a file. Each wraps the *store key*, which is kept in the back
//! end and wraps the data keys of objects. So a new master key changes only a few small records.

mod key_file;
mod store_keys;
mod vault;

pub(crate) use key_file::KeyFile;
pub(super) use store_keys::StoreKeys;
pub(crate) use vault::{KeySource, Vault};
