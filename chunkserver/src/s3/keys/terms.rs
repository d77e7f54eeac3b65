//! What a key may do, and what an admin is told about one.

use std::fmt;
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};

use crate::api::invalid;

const LIFETIME_MAX: Duration = Duration::from_secs(100 * 366 * 24 * 3600);

/// Checks a name or an access key. `what` says which, as in "a name". The error does not quote
/// the text, which may be a secret in the wrong place.
pub(super) fn check_word(what: &str, text: &str) -> Result<(), String> {
    let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.@".contains(c);
    if (1..=128).contains(&text.len()) && text.chars().all(is_allowed) {
        return Ok(());
    }
    Err(format!(
        "{what} is 1 to 128 letters, digits and characters of -_.@"
    ))
}

/// Fails, with the rule, if no S3 key can have this name.
pub fn check_key_name(name: &str) -> crate::Result<()> {
    check_word("a name", name).map_err(invalid)
}

/// Fails, with the rule, if no S3 key can be made to expire after this long.
pub fn check_key_lifetime(lifetime: Duration) -> crate::Result<()> {
    if lifetime.is_zero() || lifetime > LIFETIME_MAX {
        return Err(invalid(
            "a key's lifetime is above zero, and up to 100 years",
        ));
    }
    Ok(())
}

/// What an S3 key may do. Each role includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum KeyRole {
    /// Get and list.
    Read,
    /// Add objects and versions, set and extend retentions, and destroy nothing.
    Append,
    /// Overwrite and delete, and create and delete buckets.
    Write,
    /// Change the settings of buckets, set legal holds, and bypass governance retention.
    Admin,
}

impl fmt::Display for KeyRole {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Read => "read",
            Self::Append => "append",
            Self::Write => "write",
            Self::Admin => "admin",
        })
    }
}

/// An S3 key's name, and what the key may do.
// A key's record holds these fields under their names, so no field may be renamed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct KeyTerms {
    /// Policies and the audit log know the key by this name.
    pub name: String,
    /// The calls that the key may make.
    pub role: KeyRole,
    /// Patterns for the buckets that the key may use, such as `backup-*`. `None` allows all.
    pub buckets: Option<Vec<String>>,
    /// How far from now a key below `admin` may lock. `None` leaves that to each bucket's default.
    pub retention_max: Option<Duration>,
    /// Whether a key below `admin` may import versions with their ids and dates.
    pub may_import: bool,
}

impl KeyTerms {
    /// A key for all buckets.
    pub fn new(name: impl Into<String>, role: KeyRole) -> Self {
        Self {
            name: name.into(),
            role,
            buckets: None,
            retention_max: None,
            may_import: false,
        }
    }
}

/// Whether an S3 key works.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum KeyState {
    /// It signs requests.
    Active,
    /// Its date has passed, by the host's clock or by the store's.
    Expired,
    /// It will never work again.
    Revoked,
    /// It is in the keys file, and is refused because a stored key has or had its name.
    NameTaken,
}

impl fmt::Display for KeyState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Active => "active",
            Self::Expired => "expired",
            Self::Revoked => "revoked",
            Self::NameTaken => "name_taken",
        })
    }
}

/// An S3 key without its secret.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct KeyInfo {
    /// What requests name the key by.
    pub access_key: String,
    /// `None` for a revoked key of which only the access key is known.
    pub terms: Option<KeyTerms>,
    /// Whether it works.
    pub state: KeyState,
    /// When it stops working by itself.
    pub expires: Option<SystemTime>,
    /// When it was revoked, by the clock of the server's host.
    pub revoked: Option<SystemTime>,
    /// Whether it is in the keys file of the server that has answered.
    pub is_in_file: bool,
}

/// An S3 key that has just been made. No later call gives its secret.
#[derive(Clone)]
#[non_exhaustive]
pub struct NewKey {
    /// All about it but the secret.
    pub info: KeyInfo,
    /// What requests are signed with.
    pub secret_key: String,
    /// Whether the server that made it serves S3. If not, it may have been the wrong server.
    pub is_served: bool,
}

impl fmt::Debug for NewKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("NewKey");
        fields.field("info", &self.info).finish_non_exhaustive()
    }
}
