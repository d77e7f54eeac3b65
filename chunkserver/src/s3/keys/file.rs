//! The keys file.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use s3s::dto::{Timestamp, TimestampFormat};
use serde::de::IntoDeserializer;
use serde::{Deserialize, Deserializer};

use super::key::Key;
use super::terms::{KeyRole, KeyTerms};
use crate::api::invalid;
use crate::runtime::credentials;
use crate::s3::model::record::{Micros, micros_of};

/// The keys of a file, by access key.
#[derive(Default)]
pub(crate) struct Keys(BTreeMap<String, Arc<Key>>);

/// Gives the keys of a server's file as they were at its last reload.
pub(crate) type FileKeys = Arc<dyn Fn() -> Arc<Keys> + Send + Sync>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    #[serde(default)]
    key: Vec<Entry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Entry {
    name: Option<String>,
    access_key: String,
    /// Of any type, because the error about a wrong type would quote it.
    secret_key: toml::Value,
    #[serde(deserialize_with = "role_in_any_case")]
    role: KeyRole,
    buckets: Option<Vec<String>>,
    /// A date, with or without quotes.
    expires: Option<toml::Value>,
    retention_max: Option<String>,
    #[serde(default)]
    import: bool,
}

fn role_in_any_case<'de, D: Deserializer<'de>>(deserializer: D) -> Result<KeyRole, D::Error> {
    let name = String::deserialize(deserializer)?.trim().to_lowercase();
    KeyRole::deserialize(name.into_deserializer())
}

/// Without a zone the time is in UTC, and without a time it is the start of the day.
fn parse_expiry(value: &toml::Value) -> Result<Micros, String> {
    let text = match value {
        toml::Value::Datetime(date) => date.to_string(),
        other => other.as_str().unwrap_or_default().trim().into(),
    };
    let parse = |end| Timestamp::parse(TimestampFormat::DateTime, &format!("{text}{end}")).ok();
    let time = ["", "Z", "T00:00:00Z"].into_iter().find_map(parse);
    let rule = "expires must be a date, as in 2030-01-31 or 2030-01-31T12:00:00Z";
    time.map(micros_of).ok_or_else(|| rule.into())
}

impl Entry {
    fn into_key(self) -> Result<Key, String> {
        let access_key = self.access_key.trim();
        let secret_key = self.secret_key.as_str().unwrap_or_default().trim();
        let retention_max = self.retention_max.map(|text| {
            humantime::parse_duration(text.trim()).map_err(|cause| {
                format!("the retention_max {text:?}: {cause}; write it as in \"400 days\"")
            })
        });
        let terms = KeyTerms {
            name: self.name.as_deref().map_or(access_key, str::trim).into(),
            role: self.role,
            buckets: self.buckets,
            retention_max: retention_max.transpose()?,
            may_import: self.import,
        };
        let expires = self.expires.as_ref().map(parse_expiry).transpose()?;
        Key::new(access_key, secret_key, terms, expires)
    }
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
        let mut names = BTreeSet::new();
        for (entry, number) in file.key.into_iter().zip(1..) {
            let key = entry.into_key();
            let key = key.map_err(|cause| format!("key {number}: {cause}"))?;
            if keys.contains_key(&key.access_key) {
                return Err(format!(
                    "the access key {:?} is there twice",
                    key.access_key
                ));
            }
            if !names.insert(key.name.clone()) {
                return Err(format!("the name {:?} is there twice", key.name));
            }
            keys.insert(key.access_key.clone(), Arc::new(key));
        }
        Ok(Self(keys))
    }

    pub(super) fn get(&self, access_key: &str) -> Option<Arc<Key>> {
        self.0.get(access_key).cloned()
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Arc<Key>> {
        self.0.values()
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
    fn an_expiry_is_a_date_in_any_usual_form() {
        for date in [
            "2030-01-01",
            "'2030-01-01'",
            "2030-01-01 00:00:00",
            "2030-01-01T02:00:00+02:00",
            "'2030-01-01T00:00:00Z'",
        ] {
            let keys = Keys::parse(&format!("{ENTRY}expires = {date}")).unwrap();
            let expires = keys.get("a").unwrap().expires;
            assert_eq!(expires, Some(1_893_456_000_000_000), "{date}");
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
            (format!("{ENTRY}name = 'a b'"), "key 1: a name is"),
            (format!("{ENTRY}expires = '30 days'"), "must be a date"),
            (
                format!("{ENTRY}{}name = 'a'", ENTRY.replace(" a ", "b")),
                "the name \"a\" is there twice",
            ),
        ] {
            let error = Keys::parse(&text).err().unwrap();
            assert!(
                error.contains(words) && !error.contains("hush") && !error.contains("4711"),
                "{error}"
            );
        }
    }
}
