//! Answering one request.

use std::convert::Infallible;
use std::sync::Arc;

use bytes::Bytes;
use futures::StreamExt;
use http::header::{CONNECTION, CONTENT_LENGTH};
use http::request::Parts;
use http::{HeaderValue, Method, Request, Response};
use http_body_util::StreamBody;
use hyper::body::{Body as _, Frame};
use s3s::Body;
use s3s::path::S3Path;
use s3s::service::{S3Service, S3ServiceBuilder};
use tokio::sync::mpsc;
use tokio::time::Instant;
use tokio_stream::wrappers::ReceiverStream;

use super::access::Access;
use super::admission::Admission;
use super::audit::{AuditEntry, fit_for_log};
use super::exchange::{Exchange, Ignored, Link, LogEntry, Resources};
use super::form::{self, Form};
use super::health::Health;
use super::revocation::unless_key_ends;
use super::signed::{SecondPass, check_region};
use super::{body, cors, gate, reply, upkeep};
use crate::Result;
use crate::private::PrivateChunks;
use crate::runtime::memory::Permit;
use crate::s3::access::Policies;
use crate::s3::calls::{Calls, Context};
use crate::s3::encryption::Vault;
use crate::s3::error::Refusal;
use crate::s3::keys::Keyring;
use crate::s3::model::cors::CorsRules;
use crate::s3::model::document::{Documents, Topic};
use crate::s3::model::time::Now;
use crate::s3::pacer::Pacer;
use crate::s3::replication;

const PART_BYTES_MIN: u64 = 5 << 20;
/// A reply that is no longer than this gives its permit back before it is sent.
const WITHOUT_PERMIT_BYTES_MAX: usize = 16 << 10;
/// A longer reply leaves in pieces, which show whether its client is reading.
const PIECE_BYTES: usize = 8 << 10;

/// Marks the reply to a request with a valid signature.
#[derive(Clone)]
struct Signed;

pub(crate) struct Front {
    service: S3Service,
    second_pass: SecondPass,
    access: Access,
    health: Health,
    context: Arc<Context>,
    resources: Arc<Resources>,
}

impl Front {
    pub fn new(backend: Arc<dyn PrivateChunks>, resources: Resources) -> Result<Self> {
        Self::with_part_bytes_min(backend, resources, PART_BYTES_MIN)
    }

    /// A simulation allows smaller parts than S3 does.
    pub fn with_part_bytes_min(
        backend: Arc<dyn PrivateChunks>,
        resources: Resources,
        part_bytes_min: u64,
    ) -> Result<Self> {
        let vault = Arc::new(Vault::new(backend.clone(), resources.master_keys.clone()));
        let context = Arc::new(Context {
            policies: Arc::new(Policies::new(backend.clone())),
            keyring: Keyring::new(backend.clone(), resources.keys.clone(), vault.clone()),
            vault,
            backend,
            region: resources.region.clone(),
            window_bytes: resources.window_bytes.clone(),
            part_bytes_min,
            rules_changed: Default::default(),
            replication_changed: Default::default(),
            pacer: Pacer::new(),
            md5_lanes: Default::default(),
            rule_cache: Default::default(),
            cors_rules: Documents::new(Topic::Cors, CorsRules::parse),
            quota_cache: Default::default(),
        });
        let resources = Arc::new(resources);
        let builder = || {
            let mut builder = S3ServiceBuilder::new(Calls(context.clone()));
            builder.set_auth(Access(resources.clone(), context.clone()));
            builder.set_host(Access(resources.clone(), context.clone()));
            builder.set_access(Admission {
                policies: context.policies.clone(),
                resources: resources.clone(),
            });
            builder
        };
        let second_pass = SecondPass {
            decoder: builder().build(),
            context: context.clone(),
            resources: resources.clone(),
        };
        let mut first_pass = builder();
        first_pass.set_route(second_pass.clone());
        Ok(Self {
            service: first_pass.build(),
            second_pass,
            access: Access(resources.clone(), context.clone()),
            health: Health::default(),
            context,
            resources,
        })
    }

    /// Applies lifecycle rules, deletes garbage parts, replicates, and tends the store key and the
    /// stored secrets. Never returns.
    pub async fn keep_up(&self) {
        let context = &*self.context;
        tokio::join!(
            biased;
            context.vault.keep_up(),
            context.keyring.keep_sealed(),
            upkeep::run(context),
            Box::pin(replication::run(context, self.resources.connect.clone())),
        );
    }

    #[cfg(test)]
    pub fn vault(&self) -> &Vault {
        &self.context.vault
    }

    /// Whether this reply is to a request with a valid signature.
    pub fn was_signed(response: &Response<Body>) -> bool {
        response.extensions().get::<Signed>().is_some()
    }

    /// What was ignored in the request that has this reply.
    pub fn ignored(response: &Response<Body>) -> Ignored {
        response.extensions().get().copied().unwrap_or_default()
    }

    /// Whether the request's signature is in its body, so that anyone may have sent its headers.
    pub fn is_form<T>(request: &Request<T>) -> bool {
        form::is_form(request.method(), request.uri(), request.headers())
    }

    pub async fn answer(&self, request: Request<Body>, link: &Link) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        if let Some(response) = self.health.answer(&head, &self.context).await {
            return response;
        }
        let exchange = Exchange::default();
        let mut entry = LogEntry {
            resources: &self.resources,
            exchange: exchange.clone(),
            id: format!("{:016X}", self.context.backend.random().draw::<u64>()),
            peer: link.peer,
            method: head.method.clone(),
            started: Instant::now(),
            status: None,
            version_id: None,
            error: None,
        };
        let audit = AuditEntry::begin(&self.context, &entry, &mut head);
        head.extensions.insert(exchange.clone());
        head.extensions.insert(link.clone());
        exchange.0.lock().has_unread_body = !body.is_end_stream();
        let cors_headers =
            cors::reply_headers(&self.context, &head, || self.bucket_of(&head)).await;
        let answer = self.route(head, body, link, &exchange);
        let outcome = unless_key_ends(&self.context, &exchange, answer).await;
        let mut facts = exchange.0.lock();
        let outcome = facts.failure.take().map_or(outcome, Err);
        let mut response = outcome.unwrap_or_else(reply::render);
        let message = reply::mend(&mut response, facts.operation, &entry.id);
        entry.error = message.as_deref().map(fit_for_log);
        if facts.is_unsigned() {
            reply::hide_cause(&mut response);
        }
        response.headers_mut().extend(cors_headers);
        if facts.has_unread_body {
            let close = HeaderValue::from_static("close");
            response.headers_mut().insert(CONNECTION, close);
        }
        if !facts.access_key.is_empty() {
            response.extensions_mut().insert(Signed);
        }
        response.extensions_mut().insert(facts.ignored);
        let permit = facts.permit.take();
        drop(facts);
        entry.note(&mut response);
        if let Some((permit, bytes)) = permit
            .zip(response.body().bytes())
            .filter(|(_, bytes)| bytes.len() > WITHOUT_PERMIT_BYTES_MAX)
        {
            let length = HeaderValue::from(bytes.len());
            response.headers_mut().insert(CONTENT_LENGTH, length);
            *response.body_mut() = with_permit(bytes, permit, link);
        }
        if let Some(audit) = audit {
            audit.end_with(&mut response, entry.error.clone());
        }
        response
    }

    fn bucket_of(&self, head: &Parts) -> Option<String> {
        Some(self.access.path_of(head)?.get_bucket_name()?.into())
    }

    /// `s3s` gets all but preflights and forms.
    async fn route(
        &self,
        mut head: Parts,
        body: Body,
        link: &Link,
        exchange: &Exchange,
    ) -> Result<Response<Body>, Refusal> {
        if head.method == Method::OPTIONS {
            let bucket = self.bucket_of(&head);
            exchange.0.lock().operation = cors::OPERATION;
            exchange.0.lock().bucket = bucket.clone().unwrap_or_default();
            return Box::pin(cors::preflight(&self.context, &head, bucket.as_deref())).await;
        }
        if form::is_form(&head.method, &head.uri, &head.headers) {
            exchange.0.lock().operation = form::OPERATION;
            let path = self.access.path_of(&head);
            let form = Form {
                second_pass: &self.second_pass,
                head,
                bucket: path.as_ref().and_then(S3Path::as_bucket).map(String::from),
                link,
                exchange,
            };
            return Box::pin(form.answer(body, || Now::of(&*self.context.backend).host)).await;
        }
        gate::screen(&mut head)?;
        check_region(&head.headers, &self.resources.region)?;
        let body = body::guard(body, &head.headers, &self.resources, exchange);
        let response = self.service.call(Request::from_parts(head, body)).await;
        response.map_err(|error| refusal!(InternalError, "{error:?}"))
    }
}

impl LogEntry<'_> {
    /// Takes in the outcome, and gives it the request's id.
    fn note(&mut self, response: &mut Response<Body>) {
        self.status = Some(response.status());
        let version_id = response.headers().get("x-amz-version-id");
        self.version_id = version_id.and_then(|id| Some(id.to_str().ok()?.into()));
        let id = self.id.parse().expect("the id is hexadecimal");
        response.headers_mut().insert("x-amz-request-id", id);
    }
}

/// Keeps the permit until the bytes are sent. If the client stalls while others wait for that
/// memory, its connection closes.
fn with_permit(bytes: Bytes, mut permit: Permit, link: &Link) -> Body {
    permit.keep_for_reply(bytes.len());
    let (sender, pieces) = mpsc::channel(1);
    let close = link.close.clone();
    tokio::spawn(async move {
        for (number, piece) in bytes.chunks(PIECE_BYTES).enumerate() {
            let room = tokio::select! {
                biased;
                room = sender.reserve() => room,
                _ = permit.forfeited_by_reader(number * PIECE_BYTES) => return close.cancel(),
            };
            let Ok(room) = room else { return };
            // A slice would keep the whole reply alive after its permit has ended.
            room.send(Frame::data(Bytes::copy_from_slice(piece)));
        }
    });
    let frames = ReceiverStream::new(pieces).map(Ok::<_, Infallible>);
    Body::http_body_unsync(StreamBody::new(frames))
}
