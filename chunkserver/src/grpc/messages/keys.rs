//! How S3's keys travel.

use std::time::{Duration, SystemTime};

use chunkserver_proto::v1 as pb;

use super::invalid;
use crate::Result;
use crate::s3::{KeyInfo, KeyRole, KeyState, KeyTerms};

/// Rounds up, so that a short period does not become none.
pub(crate) fn encode_period(period: Duration) -> u64 {
    let has_fraction = period.subsec_nanos() > 0;
    period.as_secs().saturating_add(has_fraction.into())
}

pub(crate) fn encode_terms(terms: KeyTerms) -> pb::KeyTerms {
    let role = match terms.role {
        KeyRole::Read => pb::KeyRole::Read,
        KeyRole::Append => pb::KeyRole::Append,
        KeyRole::Write => pb::KeyRole::Write,
        KeyRole::Admin => pb::KeyRole::Admin,
    };
    pb::KeyTerms {
        name: terms.name,
        role: role.into(),
        all_buckets: terms.buckets.is_none(),
        buckets: terms.buckets.unwrap_or_default(),
        retention_max_seconds: terms.retention_max.map(encode_period),
        may_import: terms.may_import,
    }
}

pub(crate) fn decode_terms(terms: pb::KeyTerms) -> Result<KeyTerms> {
    let role = match terms.role() {
        pb::KeyRole::Unspecified => return Err(invalid("the key's role is unset or unknown")),
        pb::KeyRole::Read => KeyRole::Read,
        pb::KeyRole::Append => KeyRole::Append,
        pb::KeyRole::Write => KeyRole::Write,
        pb::KeyRole::Admin => KeyRole::Admin,
    };
    if terms.all_buckets && !terms.buckets.is_empty() {
        return Err(invalid(
            "a key has either all_buckets or patterns of buckets",
        ));
    }
    Ok(KeyTerms {
        name: terms.name,
        role,
        buckets: (!terms.all_buckets).then_some(terms.buckets),
        retention_max: terms.retention_max_seconds.map(Duration::from_secs),
        may_import: terms.may_import,
    })
}

pub(crate) fn encode_key(key: KeyInfo) -> pb::KeyInfo {
    let state = match key.state {
        KeyState::Active => pb::KeyState::Active,
        KeyState::Expired => pb::KeyState::Expired,
        KeyState::Revoked => pb::KeyState::Revoked,
        KeyState::NameTaken => pb::KeyState::NameTaken,
    };
    pb::KeyInfo {
        access_key: key.access_key,
        terms: key.terms.map(encode_terms),
        state: state.into(),
        expires: key.expires.map(Into::into),
        revoked: key.revoked.map(Into::into),
        is_in_file: key.is_in_file,
    }
}

pub(crate) fn decode_key(key: pb::KeyInfo) -> Result<KeyInfo> {
    let state = match key.state() {
        pb::KeyState::Unspecified => {
            return Err(invalid("a key's state is unknown; upgrade this client"));
        }
        pb::KeyState::Active => KeyState::Active,
        pb::KeyState::Expired => KeyState::Expired,
        pb::KeyState::Revoked => KeyState::Revoked,
        pb::KeyState::NameTaken => KeyState::NameTaken,
    };
    let time = |time: Option<prost_types::Timestamp>| {
        let time = time.map(SystemTime::try_from).transpose();
        time.map_err(|_| invalid("the server has sent a key with an invalid date"))
    };
    Ok(KeyInfo {
        access_key: key.access_key,
        terms: key.terms.map(decode_terms).transpose()?,
        state,
        expires: time(key.expires)?,
        revoked: time(key.revoked)?,
        is_in_file: key.is_in_file,
    })
}
