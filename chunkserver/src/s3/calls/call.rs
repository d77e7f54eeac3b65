//! What every call has at hand: the back end, the caller, and the headers in both directions.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};
use s3s::{S3Request, TrailingHeaders};
use tokio::sync::Notify;

use crate::Batch;
use crate::api::PrivateChunks;
use crate::s3::error::Result;
use crate::s3::keys::Key;
use crate::s3::md5::Md5Lanes;
use crate::s3::model::bucket::{self, Settings, Versioning};
use crate::s3::model::history::{History, Stored};
use crate::s3::model::names::ObjectName;
use crate::s3::model::time::Now;
use crate::s3::model::version::Version;

pub(in crate::s3) struct Setting {
    pub backend: Arc<dyn PrivateChunks>,
    pub region: String,
    /// How many bytes a connection may hold now.
    pub window_bytes: Arc<dyn Fn() -> usize + Send + Sync>,
    pub rules_changed: Notify,
    pub md5_lanes: Md5Lanes,
}

pub(super) struct Call {
    pub setting: Arc<Setting>,
    pub caller: Arc<Key>,
    pub headers: HeaderMap,
    pub trailers: Option<TrailingHeaders>,
    pub reply: HeaderMap,
}

/// A version that a request has named, and what was read to find it.
pub(super) struct Found {
    pub history: History,
    pub stored: Stored,
}

impl Found {
    /// A bucket that has never had versioning gives no ids.
    pub fn version_id(&self) -> Option<String> {
        (self.history.versioning() != Versioning::Never)
            .then(|| self.stored.value.public_id().into())
    }
}

impl Call {
    pub fn new<T>(setting: &Arc<Setting>, request: S3Request<T>) -> Result<(Self, T)> {
        let caller = request.extensions.get::<Arc<Key>>().cloned();
        let call = Self {
            setting: setting.clone(),
            caller: caller.ok_or_else(|| refusal!(AccessDenied, "the request is not signed"))?,
            headers: request.headers,
            trailers: request.trailing_headers,
            reply: HeaderMap::new(),
        };
        Ok((call, request.input))
    }

    pub fn backend(&self) -> &dyn PrivateChunks {
        &*self.setting.backend
    }

    pub fn now(&self) -> Now {
        Now::of(self.backend())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers
            .get(name)
            .and_then(|value| str::from_utf8(value.as_bytes()).ok())
    }

    pub fn reply_with(&mut self, name: &str, value: impl ToString) -> Result<()> {
        let header = HeaderName::try_from(name)
            .ok()
            .zip(HeaderValue::from_bytes(value.to_string().as_bytes()).ok());
        let (name, value) = header
            .ok_or_else(|| refusal!(InvalidArgument, "the value for {name} cannot be a header"))?;
        self.reply.insert(name, value);
        Ok(())
    }

    pub async fn history(&self, name: &ObjectName) -> Result<History> {
        History::load(self.backend(), name).await
    }

    /// The version `id` of an object, or its current one. It is never a delete marker.
    pub async fn find(&self, name: &ObjectName, id: Option<&str>) -> Result<Found> {
        let history = self.history(name).await?;
        let no_key = || refusal!(NoSuchKey, "there is no object {:?}", name.key);
        let stored = match id {
            None => history
                .latest()
                .cloned()
                .ok_or_else(|| no_key().with_header("x-amz-delete-marker", "false"))?,
            Some(id) => (history.find(self.backend(), id).await?)
                .ok_or_else(|| refusal!(NoSuchVersion, "{:?} has no version {id}", name.key))?,
        };
        if stored.value.is_marker {
            let refusal = id.map_or_else(no_key, |id| {
                refusal!(MethodNotAllowed, "the version {id} is a delete marker")
            });
            return Err(refusal
                .with_header("x-amz-delete-marker", "true")
                .with_header("x-amz-version-id", stored.value.public_id()));
        }
        Ok(Found { history, stored })
    }

    /// Changes what is recorded about a version. Returns its id.
    pub async fn update(
        &self,
        name: &ObjectName,
        id: Option<&str>,
        change: impl Fn(&Settings, &mut Version) -> Result<()>,
    ) -> Result<Option<String>> {
        retrying!(
            async {
                let mut found = self.find(name, id).await?;
                change(&found.history.bucket.value, &mut found.stored.value)?;
                self.backend()
                    .batch(found.stored.save(found.history.bucket.check(Batch::new())))
                    .await?;
                Ok(found.version_id())
            }
            .await
        )
    }

    pub async fn settings(&self, bucket: &str) -> Result<Settings> {
        Ok(bucket::load(self.backend(), bucket).await?.value)
    }

    pub async fn update_bucket(
        &self,
        name: &str,
        change: impl Fn(&mut Settings) -> Result<()>,
    ) -> Result<()> {
        retrying!(
            async {
                let mut bucket = bucket::load(self.backend(), name).await?;
                change(&mut bucket.value)?;
                self.backend().batch(bucket.save(Batch::new())).await?;
                Ok(())
            }
            .await
        )
    }
}
