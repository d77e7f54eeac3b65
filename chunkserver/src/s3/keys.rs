//! The keys file: who may sign requests, in which role, and for which buckets.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use glob::Pattern;
use s3s::auth::SecretKey;
use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer};

use super::error::Result;
use crate::api::invalid;
use crate::runtime::credentials;

/// Each role includes those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum KeyRole {
    Read,
    Append,
    Write,
    Admin,
}

pub(super) struct Key {
    pub name: String,
    pub access_key: String,
    pub secret_key: SecretKey,
    pub role: KeyRole,
    /// How far from now a key below `admin` may lock. `None` leaves that to each bucket's default.
    pub retention_max: Option<Duration>,
    /// `None` allows all.
    buckets: Option<Vec<Pattern>>,
}

#[derive(Default)]
pub(crate) struct Keys(BTreeMap<String, Arc<Key>>);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    key: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    access_key: String,
    /// Of any type, because the error about a wrong type would quote it.
    secret_key: toml::Value,
    #[serde(deserialize_with = "role_in_any_case")]
    role: KeyRole,
    buckets: Option<Vec<String>>,
    retention_max: Option<String>,
}

fn role_in_any_case<'de, D: Deserializer<'de>>(deserializer: D) -> Result<KeyRole, D::Error> {
    let name = String::deserialize(deserializer)?.trim().to_lowercase();
    KeyRole::deserialize(name.into_deserializer())
}

impl Keys {
    pub fn read(path: &Path) -> crate::Result<Self> {
        let keys = Self::parse(&credentials::read_secret(path)?);
        keys.map_err(|cause| invalid(format!("cannot use {}: {cause}", path.display())))
    }

    pub(crate) fn parse(text: &str) -> Result<Self, String> {
        // The error's own text quotes its line, which may hold a secret.
        let file: File = toml::from_str(text).map_err(|error| {
            let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
            let line = before.split(|&byte| byte == b'\n').count();
            format!("line {line}: {}", error.message())
        })?;
        let mut keys = BTreeMap::new();
        for (entry, number) in file.key.into_iter().zip(1..) {
            let key = Key::new(entry).map_err(|cause| format!("key {number}: {cause}"))?;
            if let Some(twin) = keys.insert(key.access_key.clone(), Arc::new(key)) {
                let name = &twin.access_key;
                return Err(format!("the access key {name:?} is there twice"));
            }
        }
        Ok(Self(keys))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn get(&self, access_key: &str) -> Result<Arc<Key>> {
        let key = self.0.get(access_key).cloned();
        key.ok_or_else(|| {
            refusal!(
                InvalidAccessKeyId,
                "the access key is not in this server's keys file"
            )
        })
    }
}

impl Key {
    fn new(entry: Entry) -> Result<Self, String> {
        let access_key = entry.access_key.trim();
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_.@".contains(c);
        if !(1..=128).contains(&access_key.len()) || !access_key.chars().all(is_allowed) {
            return Err("an access_key is 1 to 128 letters, digits and characters of -_.@".into());
        }
        let secret_key = entry.secret_key.as_str().unwrap_or_default().trim();
        let pattern = |text: &String| super::bucket_pattern::parse(text);
        let retention_max = entry.retention_max.map(|text| {
            humantime::parse_duration(text.trim()).map_err(|cause| {
                format!("the retention_max {text:?}: {cause}; write it as in \"400 days\"")
            })
        });
        if retention_max.is_some() && entry.role == KeyRole::Admin {
            return Err("a retention_max cannot limit an admin; give the key a lower role".into());
        }
        if secret_key.is_empty() {
            return Err("the secret_key must be text in quotes, and not empty".into());
        }
        let patterns = |texts: Vec<String>| texts.iter().map(pattern).collect();
        Ok(Self {
            name: access_key.into(),
            access_key: access_key.into(),
            secret_key: secret_key.into(),
            role: entry.role,
            retention_max: retention_max.transpose()?,
            buckets: entry.buckets.map(patterns).transpose()?,
        })
    }

    pub fn covers(&self, bucket: &str) -> bool {
        (self.buckets.as_ref())
            .is_none_or(|patterns| patterns.iter().any(|pattern| pattern.matches(bucket)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ENTRY: &str =
        "[[key]]\r\naccess_key = ' a '\r\nsecret_key = 'hush'\r\nrole = 'Append'\r\n";

    #[test]
    fn patterns_limit_a_key_and_an_empty_list_allows_nothing() {
        for (line, allowed) in [
            ("", [true, true]),
            ("buckets = ['backup-*']", [true, false]),
            ("buckets = []", [false, false]),
        ] {
            let key = Keys::parse(&format!("{ENTRY}{line}"))
                .unwrap()
                .get("a")
                .unwrap();
            assert_eq!(
                ["backup-1", "my-backup-1"].map(|bucket| key.covers(bucket)),
                allowed
            );
        }
    }

    #[test]
    fn a_mistake_is_named_and_no_secret_is_shown() {
        for (text, words) in [
            (ENTRY.replace("'hush'", "hush"), "line 3"),
            (ENTRY.replace("'hush'", "'hush"), "line 3"),
            (
                ENTRY.replace("'hush'", "4711"),
                "key 1: the secret_key must be text",
            ),
            (
                ENTRY.replace("Append", "root"),
                "line 4: unknown variant `root`",
            ),
            (ENTRY.replace(" a ", "a/b"), "key 1: an access_key"),
            (format!("{ENTRY}bucket = ['x']"), "unknown field `bucket`"),
            (format!("{ENTRY}buckets = ['[']"), "the pattern \"[\""),
            (
                format!("{ENTRY}retention_max = '400'"),
                "key 1: the retention_max \"400\"",
            ),
            (
                ENTRY.replace("Append", "admin") + "retention_max = '1 day'",
                "cannot limit an admin",
            ),
            (ENTRY.repeat(2), "\"a\" is there twice"),
        ] {
            let error = Keys::parse(&text).err().unwrap();
            assert!(
                error.contains(words) && !error.contains("hush") && !error.contains("4711"),
                "{error}"
            );
        }
    }
}
