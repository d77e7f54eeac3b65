//! The conditions of reads, copies and writes, and what the `append` role may replace.

use std::collections::BTreeMap;

use s3s::dto::{ETagCondition, Timestamp};
use time::OffsetDateTime;
use time::format_description::well_known::Rfc2822;

use super::Call;
use crate::s3::error::Result;
use crate::s3::keys::KeyRole;
use crate::s3::model::bucket::Versioning;
use crate::s3::model::history::History;
use crate::s3::model::record::micros_of;
use crate::s3::model::version::Version;

pub(super) struct Conditions {
    if_match: Option<String>,
    if_none_match: Option<String>,
    if_modified_since: Option<Timestamp>,
    if_unmodified_since: Option<Timestamp>,
}

pub(super) fn matches(condition: &ETagCondition, version: &Version) -> bool {
    condition
        .as_etag()
        .is_none_or(|etag| etag.value() == version.etag)
}

pub(super) fn check_met(is_met: bool) -> Result<()> {
    require!(
        is_met,
        PreconditionFailed,
        "the object does not meet the request's condition"
    );
    Ok(())
}

/// Whether a list of ETags has the version's. As in S3, the quotes may be left out.
fn lists(etags: &str, version: &Version, takes_weak: bool) -> bool {
    etags.split(',').map(str::trim).any(|etag| {
        let weak = etag.strip_prefix("W/").filter(|_| takes_weak);
        etag == "*" || weak.unwrap_or(etag).trim_matches('"') == version.etag
    })
}

/// RFC 9110 has a condition with any other text ignored.
fn parse_date(text: &str) -> Option<Timestamp> {
    match OffsetDateTime::parse(text, &Rfc2822) {
        Ok(date) => Some(date.into()),
        Err(_) => httpdate::parse_http_date(text).ok().map(Into::into),
    }
}

impl Conditions {
    /// `header` gives the text of a header by its name, which is empty if there is none.
    fn of(header: impl Fn(&str) -> String) -> Self {
        let text = |name| Some(header(name)).filter(|text| !text.is_empty());
        let date = |name| parse_date(&text(name)?);
        Self {
            if_match: text("if-match"),
            if_none_match: text("if-none-match"),
            if_modified_since: date("if-modified-since"),
            if_unmodified_since: date("if-unmodified-since"),
        }
    }

    pub fn of_read(call: &Call) -> Self {
        Self::of(|name| call.joined_header(name))
    }

    pub fn of_copy_source(call: &Call) -> Self {
        Self::of(|name| call.joined_header(&format!("x-amz-copy-source-{name}")))
    }

    pub fn of_write(call: &Call) -> Self {
        Self::of_headers(&Self::headers_of_write(call))
    }

    /// The conditional headers of a write, in a form that can be stored.
    pub fn headers_of_write(call: &Call) -> BTreeMap<String, String> {
        let names = ["if-match", "if-none-match", "if-unmodified-since"].into_iter();
        let headers = names.map(|name| (name.into(), call.joined_header(name)));
        headers.filter(|(_, text)| !text.is_empty()).collect()
    }

    pub fn of_headers(headers: &BTreeMap<String, String>) -> Self {
        Self::of(|name| headers.get(name).cloned().unwrap_or_default())
    }

    /// Fails unless the version is the one that the client expects. Returns false if the client
    /// has it already. A condition on the ETag overrides the one on the time.
    pub fn is_wanted(&self, version: &Version) -> Result<bool> {
        let is_newer =
            |time: &Timestamp| micros_of(version.last_modified()) > micros_of(time.clone());
        let is_expected = match &self.if_match {
            Some(etags) => lists(etags, version, false),
            None => !self.if_unmodified_since.as_ref().is_some_and(is_newer),
        };
        check_met(is_expected)?;
        Ok(match &self.if_none_match {
            Some(etags) => !lists(etags, version, true),
            None => self.if_modified_since.as_ref().is_none_or(is_newer),
        })
    }

    pub fn check(&self, version: &Version) -> Result<()> {
        check_met(self.is_wanted(version)?)
    }

    /// Checks that the caller may add a version on these conditions.
    pub fn check_write(&self, call: &Call, history: &History) -> Result<()> {
        if let Some(current) = &history.current {
            self.check(&current.value)?;
        } else if self.if_match.is_some() {
            let key = &history.name.key;
            return Err(refusal!(NoSuchKey, "there is no object {key:?}"));
        }
        if history.versioning() != Versioning::Enabled && history.latest_id().is_some() {
            let action = "replacing an object without versioning";
            call.check_role(KeyRole::Write, action)?;
        }
        Ok(())
    }
}
