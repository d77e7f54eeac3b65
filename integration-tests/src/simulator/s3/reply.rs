//! Writing requests and reading replies.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use bytes::Bytes;
use chunkserver::testing::s3::S3Request;
use chunkserver_ec::md5::Md5;

use super::clocks::{date_of, time_of};
use super::history::{Date, ETag, Id, Labels, Mode, NULL, Outcome, Retention, Window};

const MODE: &str = "x-amz-object-lock-mode";
const UNTIL: &str = "x-amz-object-lock-retain-until-date";
const HOLD: &str = "x-amz-object-lock-legal-hold";
/// The name and the value of the one tag, in XML.
pub const TAG: &str = "<Tag><Key>class</Key><Value>scratch</Value></Tag>";

pub struct Request(pub S3Request);

impl Request {
    pub fn new(method: &'static str, path: impl Into<String>) -> Self {
        Self(S3Request {
            method,
            path: path.into(),
            ..S3Request::default()
        })
    }

    pub fn parameter(mut self, name: &'static str, value: impl ToString) -> Self {
        self.0.query.insert(name, value.to_string());
        self
    }

    pub fn header(mut self, name: &'static str, value: impl ToString) -> Self {
        self.0.headers.insert(name, value.to_string());
        self
    }

    pub fn body(mut self, body: impl Into<Bytes>) -> Self {
        self.0.body = body.into();
        self
    }

    pub fn version(mut self, id: &Option<Id>) -> Self {
        self.0
            .query
            .extend(id.iter().map(|id| ("versionId", id.to_string())));
        self
    }

    pub fn bypassing_governance(self, bypasses: bool) -> Self {
        self.header("x-amz-bypass-governance-retention", bypasses)
    }

    pub fn labels(mut self, labels: Labels) -> Self {
        if let Some(Retention { mode, until }) = labels.retention {
            self = self
                .header(MODE, mode.name())
                .header(UNTIL, date_text(until));
        }
        let headers = &mut self.0.headers;
        headers.extend(labels.is_held.then(|| (HOLD, "ON".into())));
        headers.extend(
            labels
                .is_tagged
                .then(|| ("x-amz-tagging", "class=scratch".into())),
        );
        self
    }
}

/// A reply that says for sure what has become of its request.
pub struct Reply {
    pub headers: BTreeMap<String, String>,
    pub body: Bytes,
    /// The error code, if the request was refused.
    pub refusal: Option<String>,
    pub window: Window,
}

impl Reply {
    pub fn xml(&self) -> &str {
        str::from_utf8(&self.body).unwrap_or_default()
    }

    pub fn header(&self, name: &str) -> Result<&str> {
        let value = self.headers.get(name).map(String::as_str);
        value.with_context(|| format!("no {name} among {:?}", self.headers))
    }

    /// The refusal, or else `success`.
    pub fn outcome(&self, success: Outcome) -> Outcome {
        self.refusal.clone().map_or(success, Outcome::Refused)
    }

    pub fn version_id(&self) -> Id {
        self.header("x-amz-version-id").unwrap_or(NULL).into()
    }

    pub fn labels(&self) -> Result<Labels> {
        let has = |name: &str, value: &str| self.headers.get(name).is_some_and(|own| own == value);
        let mut retention = None;
        if let Some(mode) = self.headers.get(MODE) {
            retention = Some(Retention {
                mode: Mode::parse(mode).context("an unknown mode")?,
                until: date_of(humantime::parse_rfc3339(self.header(UNTIL)?)?),
            });
        }
        Ok(Labels {
            retention,
            is_held: has(HOLD, "ON"),
            is_tagged: has("x-amz-tagging-count", "1"),
        })
    }
}

/// The content of each element with this name.
pub fn elements<'a>(xml: &'a str, name: &str) -> Vec<&'a str> {
    let end = format!("</{name}>");
    let rests = Vec::from_iter(xml.split(&format!("<{name}>")).skip(1));
    rests
        .into_iter()
        .filter_map(|rest| Some(rest.split_once(&end)?.0))
        .collect()
}

/// The content of the first element with this name.
pub fn element<'a>(xml: &'a str, name: &str) -> Result<&'a str> {
    let first = elements(xml, name).first().copied();
    first.with_context(|| format!("no {name} in {xml}"))
}

pub fn date_text(date: Date) -> String {
    humantime::format_rfc3339_seconds(time_of(date)).to_string()
}

pub fn unquoted(etag: &str) -> ETag {
    etag.replace("&quot;", "").replace('"', "").into()
}

pub fn md5(bytes: &[u8]) -> [u8; 16] {
    let mut md5 = Md5::default();
    md5.add(bytes);
    md5.finish()
}

pub fn etag_of(bytes: &[u8]) -> ETag {
    format!("{:032x}", u128::from_be_bytes(md5(bytes))).into()
}
