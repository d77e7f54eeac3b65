//! Who may sign requests: the keys of a server's file, and those that the pool or cluster holds.

mod admin;
mod file;
mod key;
mod keyring;
mod records;
mod secrets;
mod table;
mod terms;

pub(crate) use admin::KeyAdmin;
pub(crate) use file::{FileKeys, Keys};
pub(super) use key::Key;
pub(super) use keyring::Keyring;
pub use terms::{KeyInfo, KeyRole, KeyState, KeyTerms, NewKey, check_key_lifetime, check_key_name};
