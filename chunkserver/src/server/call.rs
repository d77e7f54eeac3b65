//! One call: admission, its handler, and its final status.

use std::sync::Arc;

use h2::RecvStream;
use h2::server::SendResponse;
use http::request::Parts;
use http::{HeaderMap, Request};
use tokio::time::sleep;
use tonic::{Code, Status};

use super::inbound::Inbound;
use super::listener::Peer;
use super::memory::Seat;
use super::method::{Handling, Method};
use super::outbound::{Outbound, Outgoing};
use super::protocol::{self, Compression};
use super::{Context, batch, read, relay, write};
use crate::grpc::messages::error::to_status;
use crate::{Error, ErrorKind, Result};

/// The client of a connection.
pub(super) struct Caller {
    pub peer: Peer,
    /// Set if it is a user of this host who may make no call.
    pub refusal: Option<Error>,
}

pub(super) async fn serve(
    context: Arc<Context>,
    caller: Arc<Caller>,
    seat: Seat,
    request: Request<RecvStream>,
    respond: SendResponse<Outgoing>,
) {
    let (head, body) = request.into_parts();
    let method = Method::at(head.uri.path());
    let mut record = context.metrics.count_call(method.name);
    let idle_timeout = context.options.idle_timeout;
    let compression = Compression::of(&head.headers);
    let inbound = Inbound::new(body, idle_timeout, compression.clone());
    let mut outbound = Outbound::new(respond, seat, idle_timeout);

    let content_type = protocol::check_content_type(&head.headers);
    let is_grpc = content_type.is_ok();
    let outcome = match content_type.and_then(|()| protocol::timeout(&head.headers)) {
        Ok(timeout) => tokio::select! {
            biased;
            () = async { sleep(timeout.unwrap_or_default()).await }, if timeout.is_some() => {
                Ok(Status::deadline_exceeded("the call's grpc-timeout has passed"))
            }
            outcome = handle(&context, &caller, method, head, inbound, &mut outbound) => outcome,
        },
        Err(error) => Err(error),
    };
    let status = (compression.refusal()).unwrap_or_else(|| outcome.unwrap_or_else(to_status));
    record.code = status.code();
    let (method, code, reason) = (method.name, status.code(), status.message());
    let peer = caller.peer.address;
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
    context: &Context,
    caller: &Caller,
    method: &Method,
    head: Parts,
    inbound: Inbound,
    outbound: &mut Outbound,
) -> Result<Status> {
    if let Some(refusal) = &caller.refusal {
        return Err(refusal.clone());
    }
    (context.access.borrow()).authorize(&head.headers, method.name, method.role)?;
    let _busy = caller.peer.activity.begin_request();
    caller.peer.activity.note_authenticated();
    let _admitted = context.streams.try_acquire().map_err(|_| {
        let limit = context.options.streams_max;
        let message = format!("the server is at its limit of {limit} streams; try again later");
        Error::new(ErrorKind::Unavailable, message)
    })?;
    // Each handler is boxed, so that a call pays only for its own state.
    match method.handling {
        Handling::Put | Handling::Append | Handling::Write => {
            Box::pin(write::serve(context, method.handling, inbound, outbound)).await?
        }
        Handling::Batch => Box::pin(batch::serve(context, inbound, outbound)).await?,
        Handling::Get => Box::pin(read::serve(context, inbound, outbound)).await?,
        Handling::Unknown => return Ok(Status::unimplemented("this server has no such method")),
        handling => {
            return Box::pin(relay::serve(context, handling, head.uri, inbound, outbound)).await;
        }
    }
    Ok(Status::ok(""))
}
