//! Uploads by a browser's form, which S3 calls PostObject.
//!
//! `s3s` would hold the whole file in memory before anything is checked. So this module reads the
//! fields and checks them against the form's policy. Then it sends the file, as a stream, through
//! the second pass as a PutObject, where all that holds for a put holds for it.

mod fields;
mod parts;
mod policy;
mod success;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use futures::stream;
use http::header::{AUTHORIZATION, CONTENT_LENGTH, CONTENT_TYPE, HOST};
use http::request::Parts;
use http::{HeaderMap, Method, Request, Response, Uri};
use s3s::Body;
use tokio::time::timeout;

use self::parts::{FIELDS_BYTES_MAX, Fields, Reader};
use self::policy::Signature;
use super::exchange::{Exchange, Link};
use super::raw::Raw;
use super::signed::{SecondPass, reduced};
use super::{body, gate};
use crate::s3::calls::Received;
use crate::s3::error::Result;
use crate::s3::keys::Key;
use crate::s3::model::names::ObjectName;
use crate::s3::model::record::Micros;

pub(super) const OPERATION: &str = "PostObject";
/// Anyone can send fields, so they get less time than a body that has been let in.
const FIELDS_TIMEOUT: Duration = Duration::from_secs(30);

/// An extension of a request. It is called when the fields have arrived and their signature, if
/// any, is right. Until then the request deserves no more than one whose headers are incomplete.
#[derive(Clone)]
pub(crate) struct OnFieldsRead(pub Arc<dyn Fn() + Send + Sync>);

/// A form has its signature in its fields, and nothing in its URL.
pub(super) fn is_form(method: &Method, uri: &Uri, headers: &HeaderMap) -> bool {
    method == Method::POST
        && gate::has_type_of_form(headers)
        && !headers.contains_key(AUTHORIZATION)
        && gate::query(uri).next().is_none()
}

pub(super) struct Form<'a> {
    pub second_pass: &'a SecondPass,
    pub head: Parts,
    /// `None` unless the URL is that of a bucket.
    pub bucket: Option<String>,
    pub link: &'a Link,
    pub exchange: &'a Exchange,
}

impl Form<'_> {
    pub async fn answer(self, body: Body, now: impl Fn() -> Micros) -> Result<Response<Body>> {
        let bucket = self.bucket.as_deref();
        let bucket = bucket
            .ok_or_else(|| refusal!(MethodNotAllowed, "a form goes to the URL of a bucket"))?;
        self.exchange.0.lock().bucket = bucket.into();
        let mut reader = self.reader(body)?;
        let (mut fields, file_name) = (timeout(FIELDS_TIMEOUT, reader.fields()).await)
            .map_err(|_| refusal!(RequestTimeout, "the fields took over {FIELDS_TIMEOUT:?}"))??;
        let name = name_object(&mut fields, bucket, &file_name)?;
        self.exchange.0.lock().key = name.key.clone();
        let (key, sizes) = self.authenticate(&fields, now()).await?;
        if let Some(OnFieldsRead(notify)) = self.head.extensions.get() {
            notify();
        }
        let bytes_max = reader.file_bytes_max();
        let bytes_min = bytes_max.saturating_sub(FIELDS_BYTES_MAX as u64);
        check_size(bytes_min..=bytes_max, &sizes)?;

        let mut headers = fields::headers_of(&fields)?;
        headers.insert(CONTENT_LENGTH, bytes_max.min(*sizes.end()).into());
        let key_in_url = urlencoding::encode(&name.key).replace("%2F", "/");
        let uri = format!("/{bucket}/{key_in_url}").parse();
        let received = Received {
            caller: self.link.caller(key),
            uri: uri.map_err(|error| refusal!(InvalidURI, "the key: {error}"))?,
            headers,
            trailers: None,
            xml: Default::default(),
            is_form: true,
        };
        let mut put = Request::new(self.file(reader, sizes));
        *put.method_mut() = Method::PUT;
        *put.extensions_mut() = self.head.extensions.clone();
        let mut response = self.second_pass.decode(reduced(put, received)?).await?;
        if response.status().is_success() {
            success::adapt(&mut response, &fields, &name, &self.location(&key_in_url));
        }
        Ok(response)
    }

    fn header(&self, name: http::HeaderName) -> &str {
        let value = self.head.headers.get(name);
        value
            .and_then(|value| value.to_str().ok())
            .unwrap_or_default()
    }

    fn reader(&self, body: Body) -> Result<Reader> {
        let length = self.header(CONTENT_LENGTH).parse();
        let length =
            length.map_err(|_| refusal!(MissingContentLength, "a form needs a Content-Length"))?;
        let idle_timeout = self.second_pass.resources.idle_timeout;
        let raw = Raw::new(body, idle_timeout, self.exchange.clone());
        Reader::new(raw, self.header(CONTENT_TYPE), length)
    }

    /// Returns the key that has signed the form, if any, and the sizes that its file may have.
    async fn authenticate(
        &self,
        fields: &Fields,
        now: Micros,
    ) -> Result<(Option<Arc<Key>>, RangeInclusive<u64>)> {
        let Some(signature) = Signature::of(fields)? else {
            return Ok((None, 0..=u64::MAX));
        };
        self.exchange.0.lock().access_key_of_form = Some(signature.access_key.into());
        let keyring = &self.second_pass.context.keyring;
        let key = keyring.get(signature.access_key).await?;
        let policy = signature.verify(key.secret_key.expose())?;
        self.exchange.0.lock().access_key = key.access_key.clone();
        self.exchange.0.lock().key_name = Some(key.name.clone());
        Ok((Some(key), policy::check(&policy, fields, now)?))
    }

    /// The file's bytes. They end in an error if their number is not among the `sizes`.
    fn file(&self, reader: Reader, sizes: RangeInclusive<u64>) -> Body {
        let pieces = stream::try_unfold((reader, 0), move |(mut reader, mut size)| {
            let sizes = sizes.clone();
            async move {
                let Some(piece) = reader.next().await? else {
                    return check_size(size..=size, &sizes).map(|()| None);
                };
                size += piece.len() as u64;
                check_size(size..=u64::MAX, &sizes)?;
                Ok(Some((piece, (reader, size))))
            }
        });
        body::noting_failure(pieces, self.exchange)
    }

    fn location(&self, key_in_url: &str) -> String {
        let scheme = if self.link.has_tls { "https" } else { "http" };
        let path = self.head.uri.path().trim_end_matches('/');
        format!("{scheme}://{}{path}/{key_in_url}", self.header(HOST))
    }
}

/// Also completes the fields that name the object, for the conditions of the policy.
fn name_object(fields: &mut Fields, bucket: &str, file_name: &str) -> Result<ObjectName> {
    require!(
        fields.entry("bucket".into()).or_insert(bucket.into()) == bucket,
        AccessDenied,
        "the field \"bucket\" names another bucket than the URL does"
    );
    let key = fields.get_mut("key");
    let key = key.ok_or_else(|| {
        refusal!(
            InvalidArgument,
            "the form needs a field \"key\" before its file"
        )
    })?;
    // Only once, because many would make a very long key of a short form.
    *key = key.replacen("${filename}", file_name, 1);
    ObjectName::new(bucket, key.as_str())
}

/// Fails if none of the sizes that the file can still have is allowed.
fn check_size(possible: RangeInclusive<u64>, allowed: &RangeInclusive<u64>) -> Result<()> {
    require!(
        possible.start() <= allowed.end(),
        EntityTooLarge,
        "the form's policy allows a file of at most {} bytes",
        allowed.end()
    );
    require!(
        possible.end() >= allowed.start(),
        EntityTooSmall,
        "the form's policy needs a file of at least {} bytes",
        allowed.start()
    );
    Ok(())
}
