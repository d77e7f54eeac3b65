//! What the reply to a get or a head says about a version.

use s3s::dto::{Timestamp, TimestampFormat};

use super::Reply;
use crate::s3::calls::{CONTENT_HEADERS, METADATA, STORAGE_CLASS, STORAGE_CLASSES};
use crate::s3::checksum::Checksum;
use crate::s3::model::record::micros_of;
use crate::s3::model::version::{Mode, Retention, Version};

impl Reply {
    pub fn etag(&self) -> String {
        self.header("etag")
            .unwrap_or_default()
            .trim_matches('"')
            .into()
    }

    pub fn is_encrypted(&self) -> bool {
        self.headers.contains_key("x-amz-server-side-encryption")
    }

    pub fn has_tags(&self) -> bool {
        self.header("x-amz-tagging-count")
            .is_some_and(|count| count != "0")
    }

    /// Whether a head has found a delete marker.
    pub fn is_marker(&self) -> bool {
        self.status == 405 || self.header("x-amz-delete-marker").as_deref() == Some("true")
    }

    /// Its headers, locks and checksum.
    pub fn version(&self) -> Version {
        let mut version = Version::default();
        for name in self.headers.keys().map(|name| name.as_str()) {
            let value = self.header(name).unwrap_or_default();
            let is_label = name == STORAGE_CLASS && STORAGE_CLASSES[1..].contains(&value.as_str());
            let is_content = CONTENT_HEADERS.contains(&name) && !value.is_empty();
            if is_label || is_content || name.starts_with(METADATA) {
                version.headers.insert(name.into(), value);
            }
        }
        let lock = |name: &str| self.header(&format!("x-amz-object-lock-{name}"));
        let mode = lock("mode").and_then(|mode| Mode::parse(&mode.to_ascii_uppercase()));
        let until = lock("retain-until-date");
        let until = until.and_then(|text| Timestamp::parse(TimestampFormat::DateTime, &text).ok());
        version.retention =
            (mode.zip(until.map(micros_of))).map(|(mode, until)| Retention { mode, until });
        version.legal_hold = lock("legal-hold").map(|hold| hold.eq_ignore_ascii_case("ON"));
        version.checksum = Checksum::of_headers(&self.headers).ok().flatten();
        version
    }
}
