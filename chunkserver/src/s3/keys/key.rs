//! A key that signs requests.

use std::ops::Deref;

use glob::Pattern;
use s3s::auth::SecretKey;

use super::terms::{KeyRole, KeyTerms, check_word};
use crate::s3::bucket_pattern;
use crate::s3::model::record::Micros;
use crate::s3::model::time::Now;

/// It also has the fields of its [`KeyTerms`], such as `name` and `role`.
pub(in crate::s3) struct Key {
    pub access_key: String,
    pub secret_key: SecretKey,
    pub expires: Option<Micros>,
    pub terms: KeyTerms,
    /// The terms' `buckets`, parsed.
    patterns: Option<Vec<Pattern>>,
}

impl Deref for Key {
    type Target = KeyTerms;

    fn deref(&self) -> &KeyTerms {
        &self.terms
    }
}

/// A key expires by the later clock, so it still expires if the host's clock is set back.
pub(super) fn has_expired(expires: Option<Micros>, now: Now) -> bool {
    expires.is_some_and(|expires| expires <= now.later)
}

impl Key {
    pub(super) fn new(
        access_key: &str,
        secret_key: &str,
        terms: KeyTerms,
        expires: Option<Micros>,
    ) -> Result<Self, String> {
        check_word("an access_key", access_key)?;
        check_word("a name", &terms.name)?;
        if terms.retention_max.is_some() && terms.role == KeyRole::Admin {
            return Err("a retention_max cannot limit an admin; give the key a lower role".into());
        }
        if secret_key.is_empty() {
            return Err("the secret_key must be text in quotes, and not empty".into());
        }
        let pattern = |text: &String| bucket_pattern::parse(text);
        let patterns = (terms.buckets.as_ref()).map(|texts| texts.iter().map(pattern).collect());
        Ok(Self {
            access_key: access_key.into(),
            secret_key: secret_key.into(),
            expires,
            patterns: patterns.transpose()?,
            terms,
        })
    }

    pub fn covers(&self, bucket: &str) -> bool {
        (self.patterns.as_ref())
            .is_none_or(|patterns| patterns.iter().any(|pattern| pattern.matches(bucket)))
    }
}
