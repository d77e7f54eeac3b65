//! Signing and sending one request.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use aws_credential_types::Credentials;
use aws_sigv4::http_request::{
    PayloadChecksumKind, PercentEncodingMode, SignableBody, SignableRequest, SigningSettings,
    UriPathNormalizationMode, sign,
};
use aws_sigv4::sign::v4::SigningParams;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, Method, Request, StatusCode};
use itertools::Itertools;
use parking_lot::Mutex;
use s3s::crypto::{Checksum, Md5};
use s3s::{Body, StdError};
use serde::de::DeserializeOwned;
use tokio::time::{Instant, sleep_until, timeout};

use super::documents::{Document, ErrorDocument};
use super::{Failure, Outcome, S3Access, Transport};
use crate::s3::calls::joined_header;
use crate::s3::model::import::{IDENTITY_HEADER, UNKNOWN_IDENTITY};
use crate::s3::model::version::Tags;
use crate::s3::streamed::streamed;

/// A request fails once neither its body nor its reply has moved for this long.
const STALL_TIME: Duration = Duration::from_secs(60);
const DOCUMENT_BYTES_MAX: usize = 32 << 20;
const FIRST_REGION: &str = "us-east-1";

/// Another server. Clones share their connections.
#[derive(Clone)]
pub(in crate::s3) struct Endpoint {
    pub url: Arc<str>,
    credentials: Credentials,
    /// A refusal that names another region changes it.
    region: Arc<Mutex<String>>,
    transport: Arc<dyn Transport>,
}

/// A bucket of another server.
#[derive(Clone)]
pub(in crate::s3) struct FarBucket {
    pub endpoint: Endpoint,
    pub name: String,
}

pub(in crate::s3) struct Call<'a> {
    endpoint: &'a Endpoint,
    method: Method,
    path: String,
    query: Vec<String>,
    headers: Vec<(String, String)>,
    body: Option<Body>,
}

pub(in crate::s3) struct Reply {
    url: Arc<str>,
    pub status: StatusCode,
    pub headers: HeaderMap,
    body: Body,
}

impl Endpoint {
    pub fn new(access: &S3Access, transport: Arc<dyn Transport>) -> crate::Result<Self> {
        let token = access.session_token.clone();
        let region = access.region.as_deref().unwrap_or(FIRST_REGION);
        Ok(Self {
            url: access.origin()?.into(),
            credentials: Credentials::new(&access.access_key, &access.secret_key, token, None, ""),
            region: Arc::new(Mutex::new(region.into())),
            transport,
        })
    }

    pub fn bucket(&self, name: &str) -> FarBucket {
        FarBucket {
            endpoint: self.clone(),
            name: name.into(),
        }
    }

    pub fn call(&self, method: Method, path: String) -> Call<'_> {
        Call {
            endpoint: self,
            method,
            path,
            query: Vec::new(),
            headers: Vec::new(),
            body: None,
        }
    }
}

impl FarBucket {
    pub fn call(&self, method: Method) -> Call<'_> {
        let path = format!("/{}", urlencoding::encode(&self.name));
        self.endpoint.call(method, path)
    }

    pub fn call_on(&self, method: Method, key: &str) -> Call<'_> {
        let mut call = self.call(method);
        call.path += "/";
        call.path += &key.split('/').map(urlencoding::encode).join("/");
        call
    }

    /// The bucket's [identity](crate::s3::model::import::identity), if its server is one of ours.
    pub async fn identity(&self) -> Outcome<Option<String>> {
        let reply = self.call(Method::HEAD).send().await?;
        match reply.header(IDENTITY_HEADER) {
            Some(identity) if identity == UNKNOWN_IDENTITY => Err(Failure::passing(format!(
                "{} has yet to check its catalog",
                self.endpoint.url
            ))),
            identity => Ok(identity),
        }
    }

    pub async fn tags_of(&self, key: &str, id: Option<&str>) -> Outcome<Tags> {
        let call = self.call_on(Method::GET, key).with("tagging", "");
        let document: Document = call.with_some("versionId", id).read().await?;
        Ok(document.tags())
    }

    /// `Enabled`, `Suspended`, or empty.
    pub async fn versioning(&self) -> Outcome<String> {
        match self
            .call(Method::GET)
            .with("versioning", "")
            .read::<Document>()
            .await
        {
            Err(failure) if failure.has_status(&[501]) => Ok(String::new()),
            document => Ok(document?.status),
        }
    }
}

impl Call<'_> {
    /// The path and the query, as they are sent.
    pub fn target(&self) -> String {
        match self.query.is_empty() {
            true => self.path.clone(),
            false => format!("{}?{}", self.path, self.query.join("&")),
        }
    }

    /// Adds a parameter to the URL.
    pub fn with(mut self, name: &str, value: impl ToString) -> Self {
        let pair = format!("{name}={}", urlencoding::encode(&value.to_string()));
        self.query.push(pair);
        self
    }

    pub fn with_some(self, name: &str, value: Option<impl ToString>) -> Self {
        value
            .into_iter()
            .fold(self, |call, value| call.with(name, value))
    }

    pub fn header(mut self, name: &str, value: impl ToString) -> Self {
        self.headers.push((name.into(), value.to_string()));
        self
    }

    pub fn header_if(self, name: &str, value: Option<impl ToString>) -> Self {
        value
            .into_iter()
            .fold(self, |call, value| call.header(name, value))
    }

    pub fn document(mut self, xml: impl Into<Bytes>) -> Self {
        let xml = xml.into();
        self = self.header("content-md5", BASE64_STANDARD.encode(Md5::checksum(&xml)));
        self.body(xml.len() as u64, xml.into())
    }

    pub fn body(mut self, length: u64, body: Body) -> Self {
        self.body = (length > 0).then_some(body);
        self.header("content-length", length)
    }

    #[allow(
        clippy::disallowed_methods,
        reason = "a signature is judged by the real time"
    )]
    fn signed(&self, region: &str, body: Body) -> Result<Request<Body>, StdError> {
        let url = &self.endpoint.url;
        let uri = format!("{url}{}", self.target());
        let host = url.split_once("://").map_or("", |(_, host)| host);
        let headers = self.headers.iter().map(|(name, value)| (&**name, &**value));
        let headers = headers.chain([("host", host)]);
        let mut settings = SigningSettings::default();
        settings.percent_encoding_mode = PercentEncodingMode::Single;
        settings.uri_path_normalization_mode = UriPathNormalizationMode::Disabled;
        settings.payload_checksum_kind = PayloadChecksumKind::XAmzSha256;
        let identity = self.endpoint.credentials.clone().into();
        let parameters = SigningParams::builder().identity(&identity).region(region);
        let parameters = parameters
            .name("s3")
            .time(SystemTime::now())
            .settings(settings);
        let payload = SignableBody::UnsignedPayload;
        let signable = SignableRequest::new(self.method.as_str(), &uri, headers.clone(), payload)?;
        let (signature, _) = sign(signable, &parameters.build()?.into())?.into_parts();

        let mut request = Request::builder().method(&self.method).uri(&uri);
        for (name, value) in headers {
            request = request.header(name, value.as_bytes());
        }
        let mut request = request.body(body)?;
        signature.apply_to_request_http1x(&mut request);
        Ok(request)
    }

    /// Returns the reply, whatever its status.
    async fn exchange(&mut self, region: &str) -> Outcome<Reply> {
        let url = &self.endpoint.url;
        let moved = Arc::new(Mutex::new(Instant::now()));
        let body = self.body.take().map_or_else(Body::empty, |body| {
            let moved = moved.clone();
            streamed(body.inspect(move |_| *moved.lock() = Instant::now()))
        });
        let request = self.signed(region, body);
        let request = request
            .map_err(|error| Failure::lasting(format!("the request cannot be made: {error}")))?;
        let stalled = async {
            loop {
                let deadline = *moved.lock() + STALL_TIME;
                if deadline <= Instant::now() {
                    return stall(url);
                }
                sleep_until(deadline).await;
            }
        };
        let response = tokio::select! {
            biased;
            response = self.endpoint.transport.send(request) => response,
            failure = stalled => return Err(failure),
        };
        let (head, body) = response
            .map_err(|error| Failure::of_link(url, &*error))?
            .into_parts();
        Ok(Reply {
            url: url.clone(),
            status: head.status,
            headers: head.headers,
            body,
        })
    }

    /// Fails unless the status is a success, or one of `expected`.
    pub async fn send_expecting(mut self, expected: &[u16]) -> Outcome<Reply> {
        let region = self.endpoint.region.lock().clone();
        let reply = self.exchange(&region).await?;
        let status = reply.status;
        if status.is_success() || expected.contains(&status.as_u16()) {
            return Ok(reply);
        }
        let named = reply.header("x-amz-bucket-region");
        let bytes = reply.bytes().await.unwrap_or_default();
        let error: ErrorDocument = quick_xml::de::from_reader(&*bytes).unwrap_or_default();
        let mut failure =
            Failure::of_reply(&self.endpoint.url, status, &error.code, &error.message);
        let named = named.or(error.region).filter(|named| !named.is_empty());
        if let Some(named) =
            named.filter(|named| status == StatusCode::BAD_REQUEST && *named != region)
        {
            *self.endpoint.region.lock() = named;
            failure.is_passing = true;
        }
        // Most servers do not say which right is missing.
        if status == StatusCode::FORBIDDEN {
            failure = failure.within(format_args!("{} {:.200}", self.method, self.target()));
        }
        Err(failure)
    }

    pub async fn send(self) -> Outcome<Reply> {
        self.send_expecting(&[]).await
    }

    pub async fn read<T: DeserializeOwned>(self) -> Outcome<T> {
        self.send().await?.document().await
    }
}

fn stall(url: &str) -> Failure {
    Failure::passing(format!("a request to {url} has stalled for {STALL_TIME:?}"))
}

impl Reply {
    pub fn header(&self, name: &str) -> Option<String> {
        let text = || joined_header(&self.headers, name);
        self.headers.contains_key(name).then(text)
    }

    pub fn length(&self) -> Outcome<u64> {
        let length = self
            .header("content-length")
            .and_then(|text| text.parse().ok());
        length.ok_or_else(|| Failure::lasting(format!("{} gives no Content-Length", self.url)))
    }

    pub fn pieces(self) -> stream::BoxStream<'static, Outcome<Bytes>> {
        let pieces = stream::try_unfold(self, |mut reply| async move {
            let piece = timeout(STALL_TIME, reply.body.try_next()).await;
            let piece = piece.map_err(|_| stall(&reply.url))?;
            let piece = piece.map_err(|error| Failure::of_link(&reply.url, &*error))?;
            Ok(piece.map(|piece| (piece, reply)))
        });
        pieces.boxed()
    }

    pub async fn bytes(self) -> Outcome<Vec<u8>> {
        let url = self.url.clone();
        let mut pieces = self.pieces();
        let mut bytes = Vec::new();
        while let Some(piece) = pieces.try_next().await? {
            if bytes.len() + piece.len() > DOCUMENT_BYTES_MAX {
                return Err(Failure::lasting(format!(
                    "{url} sends a document of over 32 MiB"
                )));
            }
            bytes.extend_from_slice(&piece);
        }
        Ok(bytes)
    }

    pub async fn document<T: DeserializeOwned>(self) -> Outcome<T> {
        let url = self.url.clone();
        quick_xml::de::from_reader(&*self.bytes().await?).map_err(|error| {
            Failure::lasting(format!("{url} does not answer as an S3 server does ({error}); is this the port of its S3 API?"))
        })
    }
}
