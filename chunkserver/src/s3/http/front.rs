//! Answering one request.

use std::sync::Arc;

use bytes::Bytes;
use http::header::{CONNECTION, CONTENT_RANGE};
use http::{HeaderValue, Request, Response, StatusCode};
use s3s::Body;
use s3s::service::{S3Service, S3ServiceBuilder};
use s3s::xml::Deserializer;
use tokio::time::Instant;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::access::Access;
use super::exchange::{Exchange, Link, Record, Resources};
use super::{body, gate, upkeep};
use crate::api::Private;
use crate::s3::calls::{Calls, Setting};
use crate::s3::error::Refusal;
use crate::wire::invalid;
use crate::wire::lease::Lease;
use crate::{Chunks, Result};

/// A reply that is no longer than this gives its lease back before it is sent.
const UNLEASED_BYTES_MAX: usize = 16 << 10;

pub(crate) struct Front {
    service: S3Service,
    setting: Arc<Setting>,
    resources: Arc<Resources>,
}

impl Front {
    pub fn new(chunks: &dyn Chunks, resources: Resources) -> Result<Self> {
        let setting = Arc::new(Setting {
            backend: chunks
                .private(Private(()))
                .ok_or_else(|| invalid("this back end cannot hold S3 objects"))?,
            region: resources.region.clone(),
            window_bytes: resources.window_bytes.clone(),
            rules_changed: Default::default(),
            md5_lanes: Default::default(),
        });
        let resources = Arc::new(resources);
        let (access, mut builder) = (
            Access(resources.clone()),
            S3ServiceBuilder::new(Calls(setting.clone())),
        );
        builder.set_auth(access.clone());
        builder.set_host(access.clone());
        builder.set_access(access);
        Ok(Self {
            service: builder.build(),
            setting,
            resources,
        })
    }

    /// Applies lifecycle rules and deletes condemned parts. Never returns.
    pub async fn keep_up(&self) {
        upkeep::run(&self.setting).await;
    }

    pub async fn answer(&self, request: Request<Body>, link: &Link) -> Response<Body> {
        let ((mut head, body), exchange) = (request.into_parts(), Exchange::default());
        let mut record = Record {
            resources: &self.resources,
            exchange: exchange.clone(),
            id: format!("{:016X}", rand::random::<u64>()),
            peer: link.peer,
            method: head.method.clone(),
            started: Instant::now(),
            status: None,
            version_id: None,
            error: None,
        };
        let screened = gate::screen(&mut head);
        let body = body::guard(body, &head.headers, &self.resources, &exchange);
        head.extensions.insert(exchange.clone());
        let outcome = match screened {
            Ok(()) => (self.service.call(Request::from_parts(head, body)).await)
                .map_err(|error| refusal!(InternalError, "{error:?}")),
            Err(refusal) => Err(refusal),
        };
        let mut facts = exchange.0.lock();
        let mut response = facts
            .failure
            .take()
            .map_or(outcome, Err)
            .unwrap_or_else(render);
        correct(&mut response, facts.operation);
        if facts.has_unread_body {
            response
                .headers_mut()
                .insert(CONNECTION, HeaderValue::from_static("close"));
        }
        let lease = facts.lease.take();
        drop(facts);
        record.note(&mut response);
        if let Some((lease, bytes)) = lease
            .zip(response.body().bytes())
            .filter(|(_, bytes)| bytes.len() > UNLEASED_BYTES_MAX)
        {
            *response.body_mut() = leased(bytes, lease, link).into();
        }
        response
    }
}

impl Record<'_> {
    /// Takes in the outcome, and gives it the request's id.
    fn note(&mut self, response: &mut Response<Body>) {
        self.status = Some(response.status());
        let version_id = response.headers().get("x-amz-version-id");
        self.version_id = version_id.and_then(|id| Some(id.to_str().ok()?.into()));
        let id = self.id.parse().expect("the id is hexadecimal");
        response.headers_mut().insert("x-amz-request-id", id);
        if let Some(xml) = response
            .body()
            .bytes()
            .filter(|_| !response.status().is_success())
        {
            let xml = String::from_utf8_lossy(&xml);
            let text = |name: &str| {
                let element = &xml.as_bytes()[xml.find(&format!("<{name}>"))?..];
                Deserializer::new(element)
                    .named_element(name, Deserializer::content)
                    .ok()
            };
            self.error = text("Message").or(text("Code"));
            let end = format!("<RequestId>{}</RequestId></Error>", self.id);
            *response.body_mut() = xml.replace("</Error>", &end).into();
        }
    }
}

/// Mends the replies in which `s3s` departs from S3.
fn correct(response: &mut Response<Body>, operation: &str) {
    if response.status() != StatusCode::OK {
        return;
    }
    // A range of a HEAD gets the status of the whole.
    if response.headers().contains_key(CONTENT_RANGE) {
        *response.status_mut() = StatusCode::PARTIAL_CONTENT;
    }
    // This is the one reply whose ETag has no quotes.
    if let Some(xml) = response
        .body()
        .bytes()
        .filter(|_| operation == "GetObjectAttributes")
    {
        let xml = String::from_utf8_lossy(&xml).replace("<ETag>\"", "<ETag>");
        *response.body_mut() = xml.replace("\"</ETag>", "</ETag>").into();
    }
}

fn render(refusal: Refusal) -> Response<Body> {
    refusal
        .0
        .to_http_response()
        .expect("a vector takes any XML")
}

/// Keeps the lease until the bytes are sent. If others wait for it too long, the connection closes.
fn leased(bytes: Bytes, lease: Lease, link: &Link) -> Bytes {
    struct Owner(
        Bytes,
        #[expect(dead_code, reason = "it acts when dropped")] DropGuard,
    );
    impl AsRef<[u8]> for Owner {
        fn as_ref(&self) -> &[u8] {
            &self.0
        }
    }
    let (sent, close, length) = (CancellationToken::new(), link.close.clone(), bytes.len());
    let bytes = Bytes::from_owner(Owner(bytes, sent.clone().drop_guard()));
    tokio::spawn(async move {
        if sent
            .run_until_cancelled(lease.overdue(length))
            .await
            .is_some()
        {
            close.cancel();
        }
    });
    bytes
}
