//! The extension of S3's calls through which imports and replication write.
//! `docs/internals/sites.md` describes it.

use serde::{Deserialize, Serialize};

use super::Backend;
use super::bucket::Settings;
use super::origin::Origin;
use super::record::Micros;
use super::version::{Retention, Tags, Version};

/// Holds an [`Import`] as JSON. A release that does not know it refuses it, for the word `if`.
pub const HEADER: &str = "x-amz-import-if-absent";
/// In the reply to ListBuckets, it shows that the server has the extension.
pub const SERVER_HEADER: &str = "x-amz-import-server";
/// In the reply to HeadBucket, it shows the same, and holds the bucket's [`identity`].
pub const IDENTITY_HEADER: &str = "x-amz-import-bucket";
/// With this set to `true`, each entry of a listing of versions has its [`Details`].
pub const DETAILS_PARAMETER: &str = "import";
pub const DETAILS_ELEMENT: &str = "Import";
/// The identity of a bucket while its gateway has yet to check its catalog.
pub const UNKNOWN_IDENTITY: &str = "unknown";

/// What a version keeps besides its bytes, headers and tags.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Import {
    /// As clients know it. It may be `null`.
    pub id: String,
    /// An id of this server's kind, by which it sorts among the versions of its key.
    pub place: String,
    pub date: Micros,
    pub etag: String,
    /// Of a replica, the ETag that its bytes or its parts give, if that is another.
    pub own_etag: Option<String>,
    pub is_marker: bool,
    pub retention: Option<Retention>,
    pub legal_hold: Option<bool>,
    pub source: Option<String>,
    pub is_replica: bool,
    /// No bytes follow. The request only updates the version, and fails if that is not there.
    pub is_update: bool,
}

/// What an import must know of a version that is there already.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Details {
    pub place: String,
    pub source: Option<String>,
    pub retention: Option<Retention>,
    pub legal_hold: Option<bool>,
    pub tags: Tags,
}

/// Changes whenever the bucket may have lost replicas: when it is made anew, restored or recovered.
pub fn identity(backend: &Backend, settings: &Settings) -> String {
    match backend.restored_below().0 {
        u64::MAX => UNKNOWN_IDENTITY.into(),
        restored => format!(
            "{}.{restored}.{}",
            settings.created,
            settings.recoveries.unwrap_or(0)
        ),
    }
}

impl Import {
    /// For sending a version of this server as a replica. No server takes a date after `now`.
    pub fn of_replica(version: &Version, now: Micros) -> Self {
        Self {
            id: version.public_id().into(),
            place: version.id.clone(),
            date: version.listed_date().min(now),
            etag: version.etag.clone(),
            own_etag: version.own_etag.clone(),
            is_marker: version.is_marker,
            retention: version.retention,
            legal_hold: version.legal_hold,
            source: None,
            is_replica: true,
            is_update: false,
        }
    }

    /// The version that is to be stored at the time `now`, without its headers and tags.
    pub fn version(&self, now: Micros) -> Version {
        let is_named = self.id != "null";
        Version {
            id: self.place.clone(),
            modified: Some(self.date),
            is_named,
            is_marker: self.is_marker,
            etag: self.etag.clone(),
            own_etag: self.own_etag.clone().filter(|_| self.is_replica),
            retention: self.retention,
            legal_hold: self.legal_hold,
            origin: Some(Origin {
                foreign_id: (is_named && self.id != self.place).then(|| self.id.clone()),
                source: self.source.clone(),
                arrived: self.is_replica.then_some(now),
            }),
            ..Version::default()
        }
    }
}
