//! The conditions of reads, copies and writes, and what the `append` role may replace.

use s3s::dto::{ETagCondition, Timestamp};

use super::Call;
use crate::s3::error::Result;
use crate::s3::keys::Role;
use crate::s3::model::bucket::Versioning;
use crate::s3::model::history::History;
use crate::s3::model::record::micros_of;
use crate::s3::model::version::Version;

#[derive(Default)]
pub(super) struct Conditions {
    pub if_match: Option<ETagCondition>,
    pub if_none_match: Option<ETagCondition>,
    pub if_modified_since: Option<Timestamp>,
    pub if_unmodified_since: Option<Timestamp>,
}

pub(super) fn matches(condition: &ETagCondition, version: &Version) -> bool {
    condition
        .as_etag()
        .is_none_or(|etag| etag.value() == version.etag)
}

impl Conditions {
    pub fn of_write(if_match: Option<ETagCondition>, if_none_match: Option<ETagCondition>) -> Self {
        Self {
            if_match,
            if_none_match,
            ..Self::default()
        }
    }

    /// Fails unless the version is the one that the client expects. Returns false if the client
    /// has it already. A condition on the ETag overrides the one on the time.
    pub fn is_wanted(&self, version: &Version) -> Result<bool> {
        let is_newer =
            |time: &Timestamp| micros_of(version.last_modified()) > micros_of(time.clone());
        let is_expected = match &self.if_match {
            Some(condition) => matches(condition, version),
            None => !self.if_unmodified_since.as_ref().is_some_and(is_newer),
        };
        require!(
            is_expected,
            PreconditionFailed,
            "the object does not meet the request's condition"
        );
        Ok(match &self.if_none_match {
            Some(condition) => !matches(condition, version),
            None => self.if_modified_since.as_ref().is_none_or(is_newer),
        })
    }

    pub fn check(&self, version: &Version) -> Result<()> {
        require!(
            self.is_wanted(version)?,
            PreconditionFailed,
            "the object does not meet the request's condition"
        );
        Ok(())
    }

    /// Checks that the caller may add one on these conditions.
    pub fn check_write(&self, call: &Call, history: &History) -> Result<()> {
        match &history.current {
            Some(current) => self.check(&current.value)?,
            None => {
                require!(
                    self.if_match.is_none(),
                    NoSuchKey,
                    "there is no object {:?}",
                    history.name.key
                );
            }
        }
        if history.versioning() != Versioning::Enabled && history.latest().is_some() {
            return call
                .caller
                .check_role(Role::Write, "replacing an object without versioning");
        }
        Ok(())
    }
}
