//! The two ranges of keys in a pool, and what each allows.

use super::limits::{ATTRIBUTE_BYTES_MAX, KEY_BYTES_MAX, invalid};
use super::{Attributes, Result};

/// A handle reaches the keys of one namespace only.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Namespace {
    /// The keys of the public calls.
    #[default]
    Public,
    /// For the crate's own use. Its keys start with [`Namespace::PRIVATE`], and may hold any text.
    Private,
}

impl Namespace {
    /// No public key holds a control character, so private keys sort before all of them.
    pub const PRIVATE: &str = "\u{1}";

    pub fn of(key: &str) -> Self {
        if key.starts_with(Self::PRIVATE) {
            Self::Private
        } else {
            Self::Public
        }
    }

    /// No key of the namespace is less than this.
    pub fn start(self) -> &'static str {
        match self {
            Self::Public => " ",
            Self::Private => Self::PRIVATE,
        }
    }

    pub fn check_key(self, key: &str) -> Result<()> {
        let (length, limit) = match self {
            Self::Public => (key.len(), KEY_BYTES_MAX),
            Self::Private => (key.len(), 4 * KEY_BYTES_MAX),
        };
        if !(1..=limit).contains(&length) {
            return invalid(format!(
                "the key has {length} bytes; the limit is 1 to {limit} bytes"
            ));
        }
        match (self, key.chars().find(|c| c.is_control())) {
            (Self::Public, Some(c)) => invalid(format!(
                "the key holds the control character {c:?}; keys may hold none"
            )),
            _ if Self::of(key) != self => invalid(format!("the key {key:?} is not private")),
            _ => Ok(()),
        }
    }

    pub fn check_attributes(self, attributes: &Attributes) -> Result<()> {
        let limit = match self {
            Self::Public => ATTRIBUTE_BYTES_MAX,
            Self::Private => 8 * ATTRIBUTE_BYTES_MAX,
        };
        let bytes = attribute_bytes(attributes);
        if bytes > limit {
            return invalid(format!(
                "the attributes have {bytes} bytes; the limit is {limit} bytes a chunk"
            ));
        }
        if attributes.contains_key("") {
            return invalid("an attribute has an empty name".into());
        }
        Ok(())
    }
}

pub(crate) fn attribute_bytes(attributes: &Attributes) -> usize {
    let pairs = attributes.iter();
    pairs.map(|(name, value)| name.len() + value.len()).sum()
}
