//! What every call has at hand: the back end, the caller, and the headers in both directions.

use std::sync::{Arc, OnceLock};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use s3s::{S3Request, S3Response, TrailingHeaders};
use tokio::sync::Notify;

use super::notes::Notes;
use super::quota_cache::QuotaCache;
use super::rule_cache::RuleCache;
use crate::Batch;
use crate::api::Priority;
use crate::private::{PrivateChunks, Purpose};
use crate::s3::access::{Caller, Permission, Policies, check_role};
use crate::s3::encryption::Vault;
use crate::s3::error::{Refusal, Result};
use crate::s3::keys::{KeyRole, Keyring};
use crate::s3::md5::Md5Lanes;
use crate::s3::model::bucket::{self, Settings, Versioning};
use crate::s3::model::cors::CorsRules;
use crate::s3::model::document::Documents;
use crate::s3::model::history::History;
use crate::s3::model::names::ObjectName;
use crate::s3::model::replication::Work;
use crate::s3::model::time::Now;
use crate::s3::model::version::{Stored, Version};
use crate::s3::pacer::Pacer;

/// What all calls of one front share.
pub(in crate::s3) struct Context {
    pub backend: Arc<dyn PrivateChunks>,
    pub keyring: Keyring,
    pub region: String,
    /// How many bytes a connection may hold now.
    pub window_bytes: Arc<dyn Fn() -> usize + Send + Sync>,
    /// The least size of each part of an object but the last.
    pub part_bytes_min: u64,
    pub rules_changed: Notify,
    pub replication_changed: Notify,
    pub pacer: Pacer,
    pub md5_lanes: Md5Lanes,
    pub rule_cache: RuleCache,
    pub policies: Arc<Policies>,
    pub cors_rules: Documents<CorsRules>,
    pub vault: Arc<Vault>,
    pub quota_cache: QuotaCache,
}

/// A request as its client signed it. `s3s` decodes only some of it.
#[derive(Clone)]
pub(in crate::s3) struct Received {
    pub caller: Caller,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub trailers: Option<TrailingHeaders>,
    /// Set only for a call that reads elements which `s3s` does not know.
    pub xml: Arc<OnceLock<Bytes>>,
    /// It is the put that a form stands for. Its `Content-Length` is only an upper bound.
    pub is_form: bool,
}

/// XML for the end of a reply's root element, which `s3s` would not write as it must be.
#[derive(Clone)]
pub(in crate::s3) struct MoreElements(pub Vec<u8>);

pub(super) struct Call {
    pub context: Arc<Context>,
    pub caller: Caller,
    pub permission: Arc<Permission>,
    uri: Uri,
    pub xml: Option<Bytes>,
    pub is_form: bool,
    pub headers: HeaderMap,
    pub trailers: Option<TrailingHeaders>,
    pub reply: HeaderMap,
    pub more_elements: Option<MoreElements>,
    pub notes: Notes,
}

/// All lines of a header as one, which is empty if there is none. A line that is not UTF-8 is
/// read as Latin-1.
pub(in crate::s3) fn joined_header(headers: &HeaderMap, name: &str) -> String {
    let lines = headers.get_all(name).into_iter().map(|line| {
        let latin_1 = |_| String::from_iter(line.as_bytes().iter().copied().map(char::from));
        str::from_utf8(line.as_bytes()).map_or_else(latin_1, String::from)
    });
    Vec::from_iter(lines).join(",")
}

/// A version that a request has named, and what was read to find it.
pub(super) struct Located {
    pub history: History,
    pub stored: Stored,
}

impl Located {
    /// A bucket that has never had versioning gives no ids.
    pub fn version_id(&self) -> Option<String> {
        (self.history.versioning() != Versioning::Never)
            .then(|| self.stored.value.public_id().into())
    }
}

impl Call {
    pub fn new<T>(context: &Arc<Context>, mut request: S3Request<T>) -> Result<(Self, T)> {
        let received = request.extensions.remove::<Arc<Received>>();
        let admitted = received.zip(request.extensions.remove::<Arc<Permission>>());
        let (received, permission) =
            admitted.ok_or_else(|| refusal!(AccessDenied, "the request has not been let in"))?;
        let received = Arc::unwrap_or_clone(received);
        let call = Self {
            context: context.clone(),
            caller: received.caller,
            permission,
            uri: received.uri,
            xml: received.xml.get().cloned(),
            is_form: received.is_form,
            headers: received.headers,
            trailers: received.trailers,
            reply: HeaderMap::new(),
            more_elements: None,
            notes: request.extensions.remove().unwrap_or_default(),
        };
        Ok((call, request.input))
    }

    pub fn respond<T>(self, output: T) -> S3Response<T> {
        let mut response = S3Response::with_headers(output, self.reply);
        if let Some(elements) = self.more_elements {
            response.extensions.insert(elements);
        }
        response
    }

    pub fn backend(&self) -> &dyn PrivateChunks {
        &*self.context.backend
    }

    /// Fails unless the caller acts in the role `needed` or a higher one, by its key or a policy.
    pub fn check_role(&self, needed: KeyRole, what: &str) -> Result<()> {
        check_role(self.permission.role(), needed, what)
    }

    pub fn now(&self) -> Now {
        Now::of(self.backend())
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        str::from_utf8(self.headers.get(name)?.as_bytes()).ok()
    }

    pub fn joined_header(&self, name: &str) -> String {
        joined_header(&self.headers, name)
    }

    pub fn parameter(&self, name: &str) -> Option<String> {
        let mut pairs = form_urlencoded::parse(self.uri.query()?.as_bytes());
        Some(pairs.find(|pair| pair.0 == name)?.1.into())
    }

    pub fn reply_with(&mut self, name: &str, value: impl ToString) -> Result<()> {
        let unfit = || refusal!(InvalidArgument, "the value for {name} cannot be a header");
        let name = HeaderName::try_from(name).map_err(|_| unfit())?;
        let value = HeaderValue::from_bytes(value.to_string().as_bytes()).map_err(|_| unfit())?;
        self.reply.insert(name, value);
        Ok(())
    }

    pub async fn history(&self, name: &ObjectName) -> Result<History> {
        self.history_for(name, Purpose::Describe).await
    }

    pub async fn history_for(&self, name: &ObjectName, purpose: Purpose) -> Result<History> {
        let history = History::load(self.backend(), name, purpose).await?;
        self.permission.renew(&history.bucket).await?;
        Ok(history)
    }

    /// The version `id` of an object, or its current one. It is never a delete marker.
    pub async fn find(&self, name: &ObjectName, id: Option<&str>) -> Result<Located> {
        self.find_for(name, id, Purpose::Describe).await
    }

    /// Like [`find`](Self::find), for a caller that may go on to read the bytes.
    pub async fn find_for(
        &self,
        name: &ObjectName,
        id: Option<&str>,
        purpose: Purpose,
    ) -> Result<Located> {
        let history = History::load_to_read(self.backend(), name, id, purpose).await?;
        self.permission.renew(&history.bucket).await?;
        let of_marker = |refusal: Refusal, id: &str| {
            let is_null = history.null_id() == Some(id);
            refusal
                .with_header("x-amz-delete-marker", "true")
                .with_header("x-amz-version-id", if is_null { "null" } else { id })
        };
        let stored = match id {
            None => history.current.clone().ok_or_else(|| {
                let no_key = refusal!(NoSuchKey, "there is no object {:?}", name.key);
                let marker = history.latest().map(|marker| marker.value.public_id());
                match marker.or(history.latest_id()) {
                    Some(marker) => of_marker(no_key, marker),
                    None => no_key.with_header("x-amz-delete-marker", "false"),
                }
            })?,
            Some(id) => (history.find(self.backend(), id).await?)
                .ok_or_else(|| refusal!(NoSuchVersion, "{:?} has no version {id}", name.key))?,
        };
        if stored.value.is_marker {
            let id = stored.value.public_id();
            let refusal = refusal!(MethodNotAllowed, "the version {id} is a delete marker");
            return Err(of_marker(refusal, id));
        }
        Ok(Located { history, stored })
    }

    /// Changes what is recorded about a version. Returns its id.
    pub async fn update(
        &self,
        name: &ObjectName,
        id: Option<&str>,
        change: impl Fn(&Settings, &mut Version) -> Result<()>,
    ) -> Result<Option<String>> {
        retrying!(async {
            let mut found = self.find(name, id).await?;
            let before = found.stored.value.clone();
            change(&found.history.bucket.value, &mut found.stored.value)?;
            self.notes.changed_version(&before, &found.stored.value);
            let mut batch = found.history.bucket.check(Batch::new());
            if found.stored.value.is_less_locked_than(&before) {
                batch = batch.priority(Priority::Freeing);
            }
            let work = Work::of_known(self.now().later);
            let settings = &found.history.bucket.value;
            let batch = work.queue(settings, name, &mut found.stored.value, batch);
            self.backend().batch(found.stored.save(batch)?).await?;
            Ok(found.version_id())
        })
    }

    pub async fn settings(&self, name: &str) -> Result<Settings> {
        retrying!(async {
            let bucket = bucket::load(self.backend(), name).await?;
            self.permission.renew(&bucket).await?;
            Ok(bucket.value)
        })
    }

    pub async fn update_bucket(
        &self,
        name: &str,
        change: impl Fn(&mut Settings) -> Result<()>,
    ) -> Result<()> {
        retrying!(async {
            let mut bucket = bucket::load(self.backend(), name).await?;
            let before = bucket.value.clone();
            change(&mut bucket.value)?;
            self.notes.changed_bucket(&before, &bucket.value);
            self.backend().batch(bucket.save(Batch::new())?).await?;
            Ok(())
        })
    }
}
