//! One call: admission, its handler, and its final status.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use h2::RecvStream;
use h2::server::SendResponse;
use http::request::Parts;
use http::{HeaderMap, Request};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status};

use super::audit::EndedCall;
use super::inbound::Inbound;
use super::memory::WindowShare;
use super::method::{Handling, Method};
use super::outbound::{Outbound, Outgoing};
use super::protocol::{self, Compression};
use super::role::Role;
use super::service::Service;
use super::{batch, read, relay, write};
use crate::audit::AuditLog;
use crate::grpc::messages::error::to_status;
use crate::{Error, ErrorKind, Result};

/// The client of a connection, as the listener that accepted it knows it.
pub(crate) trait Caller: Send + Sync {
    fn address(&self) -> SocketAddr;

    /// Fails unless the caller has the role. The call keeps the result until it ends.
    fn admit(&self, headers: &HeaderMap, method: &str, needed: Role) -> Result<Box<dyn Send>>;

    fn audit_log(&self) -> Option<&AuditLog>;

    fn call_began(&self);

    /// Follows each `call_began`, also if the connection took the call down.
    fn call_ended(&self, method: &str, code: Code, time: Duration);
}

/// Reports the end of a call when it is dropped.
struct CallRecord<'a> {
    caller: &'a dyn Caller,
    method: &'static Method,
    started: Instant,
    /// The first message of a call that moves no chunk bytes, once it has been read.
    request: Option<Bytes>,
    code: Code,
    message: String,
}

impl Drop for CallRecord<'_> {
    fn drop(&mut self) {
        let duration = self.started.elapsed();
        (self.caller).call_ended(self.method.name, self.code, duration);
        if let Some(log) = self.caller.audit_log() {
            let call = EndedCall {
                method: self.method,
                peer: self.caller.address(),
                request: self.request.as_deref(),
                code: self.code,
                message: &self.message,
                duration,
            };
            call.add_to(log);
        }
    }
}

pub(super) async fn serve(
    service: Arc<Service>,
    caller: Arc<dyn Caller>,
    share: WindowShare,
    request: Request<RecvStream>,
    respond: SendResponse<Outgoing>,
) {
    let (head, body) = request.into_parts();
    let method = Method::at(head.uri.path());
    caller.call_began();
    let mut record = CallRecord {
        caller: &*caller,
        method,
        started: Instant::now(),
        request: None,
        code: Code::Cancelled,
        message: String::new(),
    };
    let idle_timeout = service.idle_timeout;
    let compression = Compression::of(&head.headers);
    let inbound = Inbound::new(body, idle_timeout, compression.clone());
    let mut outbound = Outbound::new(respond, share, idle_timeout);

    let content_type = protocol::check_content_type(&head.headers);
    let is_grpc = content_type.is_ok();
    let outcome = match content_type.and_then(|()| protocol::timeout(&head.headers)) {
        Ok(timeout) => tokio::select! {
            biased;
            () = async { sleep(timeout.unwrap_or_default()).await }, if timeout.is_some() => {
                Ok(Status::deadline_exceeded("the call's grpc-timeout has passed"))
            }
            outcome = handle(&service, &mut record, head, inbound, &mut outbound) => outcome,
        },
        Err(error) => Err(error),
    };
    let status = (compression.refusal()).unwrap_or_else(|| outcome.unwrap_or_else(to_status));
    record.code = status.code();
    record.message = status.message().into();
    let method = method.name;
    let code = status.code();
    let reason = status.message();
    let peer = caller.address();
    match code {
        Code::Ok => {}
        Code::DataLoss | Code::Internal => {
            tracing::warn!(%peer, method, ?code, reason, "a call failed");
        }
        _ => tracing::debug!(%peer, method, ?code, reason, "a call failed"),
    }

    let mut trailers = HeaderMap::new();
    (status.add_header(&mut trailers)).expect("messages and details are encoded as ASCII");
    match code {
        // The specification counts a deadline that passes as a cancellation.
        Code::DeadlineExceeded => outbound.cancel(),
        _ if is_grpc => outbound.finish(trailers),
        _ => outbound.refuse_media_type(trailers),
    }
}

async fn handle(
    service: &Service,
    record: &mut CallRecord<'_>,
    head: Parts,
    inbound: Inbound,
    outbound: &mut Outbound,
) -> Result<Status> {
    let method = record.method;
    let _busy = record
        .caller
        .admit(&head.headers, method.name, method.role)?;
    let _admitted = service.streams.try_acquire().map_err(|_| {
        let limit = service.streams_max;
        let message = format!("the server is at its limit of {limit} streams; try again later");
        Error::new(ErrorKind::Unavailable, message)
    })?;
    let chunks = service.chunks_for(&head.headers);
    // Each handler is boxed, so that a call pays only for its own state.
    match method.handling {
        Handling::Put | Handling::Append | Handling::Write => {
            Box::pin(write::serve(
                service,
                &**chunks,
                method.handling,
                inbound,
                outbound,
            ))
            .await?
        }
        Handling::Batch => Box::pin(batch::serve(service, &**chunks, inbound, outbound)).await?,
        Handling::Get => Box::pin(read::serve(service, &**chunks, inbound, outbound)).await?,
        Handling::Unknown => return Ok(Status::unimplemented("this server has no such method")),
        handling => {
            let relayed = relay::serve(
                service,
                chunks.clone(),
                handling,
                head.uri,
                inbound,
                outbound,
                &mut record.request,
            );
            return Box::pin(relayed).await;
        }
    }
    Ok(Status::ok(""))
}
