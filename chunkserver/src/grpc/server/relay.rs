//! Carries the calls that move no chunk bytes to tonic's services, and their replies back.

use std::sync::Arc;

use bytes::Bytes;
use futures::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, Request, Uri};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::Frame;
use tonic::body::Body;
use tonic::{Code, Status};
use tower::ServiceExt;

use super::inbound::{self, Inbound};
use super::method::Handling;
use super::outbound::{self, Outbound};
use super::service::Service;
use crate::grpc::messages::error::to_status;
use crate::runtime::memory::Permit;
use crate::runtime::sizes::LISTING_BYTES_MAX;
use crate::{Chunks, Error, ErrorKind, Result};

/// Leaves the first message in `received`.
pub(super) async fn serve(
    service: &Service,
    chunks: Arc<dyn Chunks>,
    handling: Handling,
    uri: Uri,
    mut inbound: Inbound,
    outbound: &mut Outbound,
    received: &mut Option<Bytes>,
) -> Result<Status> {
    let exchange = async {
        let first = inbound.next_small().await?;
        // A slice would keep the connection's buffer alive for as long as the call lasts.
        *received = first.as_deref().map(Bytes::copy_from_slice);
        let permit = match handling {
            Handling::Listing => {
                let permit = service.memory.listings.take_for_stream(LISTING_BYTES_MAX);
                Some(outbound.unless_cancelled(permit).await?)
            }
            _ => None,
        };
        let rest = (handling == Handling::Dialogue).then_some(inbound);
        let mut request = Request::new(body(first, rest));
        *request.uri_mut() = uri;
        *request.method_mut() = http::Method::POST;
        request.extensions_mut().insert(chunks);
        let response = service.routes.clone().oneshot(request);
        let Ok(response) = outbound.unless_cancelled(response).await?;
        if response.headers().contains_key(Status::GRPC_STATUS) {
            return status(response.headers());
        }
        reply(service, response.into_body(), permit, outbound).await
    };
    let open_ended = matches!(handling, Handling::OpenEnded | Handling::Dialogue);
    tokio::select! {
        biased;
        outcome = exchange => outcome,
        () = service.stopping.cancelled(), if open_ended => {
            Err(Error::new(ErrorKind::Unavailable, "the server is shutting down"))
        }
    }
}

fn body(first: Option<Bytes>, rest: Option<Inbound>) -> Body {
    let rest = stream::iter(rest).flat_map(|inbound| {
        stream::try_unfold(inbound, |mut inbound| async move {
            Ok((inbound.next_small().await?).map(|message| (message, inbound)))
        })
    });
    let frame = |message: Bytes| {
        let mut bytes = outbound::prefix(message.len(), message.len());
        bytes.extend_from_slice(&message);
        Frame::data(Bytes::from(bytes))
    };
    let messages = stream::iter(first.map(Ok)).chain(rest);
    Body::new(StreamBody::new(messages.map_ok(frame).map_err(to_status)))
}

async fn reply(
    service: &Service,
    mut body: Body,
    mut permit: Option<Permit>,
    outbound: &mut Outbound,
) -> Result<Status> {
    let mut sent_bytes = 0;
    while let Some(frame) = outbound.unless_cancelled(body.frame()).await? {
        let data = match frame.map(Frame::into_data) {
            Ok(Ok(data)) => data,
            Ok(Err(frame)) => return status(&frame.into_trailers().unwrap_or_default()),
            Err(status) => return Ok(status),
        };
        if let Some(permit) = permit.as_mut().filter(|_| sent_bytes == 0) {
            permit.keep_for_reply(data.len());
        }
        send(service, data, permit.as_ref(), &mut sent_bytes, outbound).await?;
    }
    status(&HeaderMap::new())
}

/// Sends part of a reply as fast as the client takes it. `sent_bytes` counts under the permit.
pub(super) async fn send(
    service: &Service,
    mut data: Bytes,
    permit: Option<&Permit>,
    sent_bytes: &mut usize,
    outbound: &mut Outbound,
) -> Result<()> {
    while !data.is_empty() {
        let wanted_bytes = data.len().min(service.memory.windows.current() as usize);
        let room = match permit {
            None => outbound.room(wanted_bytes).await?,
            Some(permit) => tokio::select! {
                biased;
                room = outbound.room(wanted_bytes) => room?,
                error = permit.forfeited_by_reader(*sent_bytes) => return Err(error),
            },
        };
        // A slice would keep the whole reply alive after its permit has ended.
        let piece = Bytes::copy_from_slice(&data.split_to(room.bytes.min(wanted_bytes)));
        *sent_bytes += piece.len();
        outbound.send(room, Bytes::new(), piece)?;
    }
    Ok(())
}

fn status(trailers: &HeaderMap) -> Result<Status> {
    let status = Status::from_header_map(trailers)
        .unwrap_or_else(|| Status::internal("the service gave no status"));
    // The services give every error of theirs a reason. This one is tonic's, about a request that
    // is absent or cannot be decoded, such as one whose key is not UTF-8.
    if status.code() == Code::Internal && status.details().is_empty() {
        return Err(inbound::malformed(status.message()));
    }
    Ok(status)
}
