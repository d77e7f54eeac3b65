//! What only a call knows of its request, and notes for the audit log.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::{Value, json};

use crate::api::clock::date;
use crate::s3::model::bucket::Settings;
use crate::s3::model::import::Import;
use crate::s3::model::record::time_of;
use crate::s3::model::version::Version;

/// Clones share the notes of one request. The default takes none, for a server without an audit log.
#[derive(Clone, Default)]
pub(in crate::s3) struct Notes(Option<Arc<Mutex<Noted>>>);

/// Deletes and changes of a lock are noted before their commit, because the client may leave during it.
#[derive(Default, Serialize)]
pub(in crate::s3) struct Noted {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    objects: Vec<NotedObject>,
    #[serde(skip_serializing_if = "Option::is_none")]
    lock: Option<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    import: Option<Value>,
}

/// One of the objects of a DeleteObjects.
#[derive(Serialize)]
pub(super) struct NotedObject {
    pub key: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version_id: Option<String>,
    /// Of the delete marker that was added or removed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub marker_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
}

fn lock_of_version(version: &Version) -> Value {
    json!({
        "mode": version.retention.map(|retention| retention.mode.name()),
        "until": version.retention.map(|retention| date(time_of(retention.until))),
        "legal_hold": version.legal_hold == Some(true),
    })
}

fn lock_of_bucket(settings: &Settings) -> Value {
    let default = settings.default_retention;
    json!({
        "enabled": settings.has_lock,
        "mode": default.map(|default| default.mode.name()),
        "days": default.map(|default| default.days),
        "years": default.map(|default| default.years),
    })
}

impl Notes {
    pub fn enabled() -> Self {
        Self(Some(Arc::default()))
    }

    pub fn take(&self) -> Noted {
        let take = |noted: &Arc<Mutex<Noted>>| std::mem::take(&mut *noted.lock());
        self.0.as_ref().map(take).unwrap_or_default()
    }

    /// Replaces the list of objects.
    pub(super) fn objects(&self, objects: impl Iterator<Item = NotedObject>) {
        if let Some(noted) = &self.0 {
            noted.lock().objects = objects.collect();
        }
    }

    pub(super) fn import(&self, import: &Import) {
        if let Some(noted) = &self.0 {
            noted.lock().import = Some(json!({
                "version_id": import.id,
                "date": date(time_of(import.date)),
                "is_marker": import.is_marker,
                "is_replica": import.is_replica,
                "is_update": import.is_update,
            }));
        }
    }

    pub(super) fn new_version(&self, version: &Version) {
        self.changed_version(&Version::default(), version);
    }

    pub(super) fn changed_version(&self, before: &Version, after: &Version) {
        self.lock(|| {
            let before = lock_of_version(before);
            let id = after.public_id();
            json!({ "version_id": id, "before": before, "after": lock_of_version(after) })
        });
    }

    pub(super) fn changed_bucket(&self, before: &Settings, after: &Settings) {
        self.lock(|| json!({ "before": lock_of_bucket(before), "after": lock_of_bucket(after) }));
    }

    /// Keeps the change only if it makes a difference to the lock.
    fn lock(&self, change: impl FnOnce() -> Value) {
        if let Some(noted) = &self.0 {
            noted.lock().lock = Some(change()).filter(|change| change["before"] != change["after"]);
        }
    }
}
