//! The reply to a call. It is queued only as fast as the client takes it.

use std::future::poll_fn;
use std::io::IoSlice;
use std::sync::Arc;
use std::time::Duration;

use bytes::buf::Chain;
use bytes::{Buf, BufMut, Bytes};
use h2::SendStream;
use h2::server::SendResponse;
use http::header::CONTENT_TYPE;
use http::{HeaderMap, HeaderValue, Response, StatusCode};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use super::inbound;
use super::memory::WindowShare;
use crate::grpc::messages::PREFIX_BYTES;
use crate::{Error, Result};

/// Enough that the socket has one to write while the next is made. An open window alone is no
/// bound, because a client may announce gigabytes and then stop reading its socket.
const QUEUED_MAX: usize = 2;

pub(super) struct Outbound {
    respond: SendResponse<Outgoing>,
    /// Present once the headers are sent.
    stream: Option<SendStream<Outgoing>>,
    queue: Arc<Semaphore>,
    share: Arc<WindowShare>,
    idle_timeout: Duration,
}

/// Leave to queue one more piece of the reply.
pub(super) struct Room {
    /// How much of it the client's window would take at once.
    pub bytes: usize,
    place: OwnedSemaphorePermit,
}

/// A piece of a reply, which counts against its stream until the socket has taken it.
pub(super) struct Outgoing {
    bytes: Chain<Bytes, Bytes>,
    _place: OwnedSemaphorePermit,
    _share: Arc<WindowShare>,
}

impl Outbound {
    pub fn new(
        respond: SendResponse<Outgoing>,
        share: WindowShare,
        idle_timeout: Duration,
    ) -> Self {
        Self {
            respond,
            stream: None,
            queue: Arc::new(Semaphore::new(QUEUED_MAX)),
            share: Arc::new(share),
            idle_timeout,
        }
    }

    /// Runs `work`, unless the client cancels the call first.
    pub async fn unless_cancelled<T>(&mut self, work: impl Future<Output = T>) -> Result<T> {
        tokio::select! {
            biased;
            outcome = work => Ok(outcome),
            error = self.cancelled() => Err(error),
        }
    }

    async fn cancelled(&mut self) -> Error {
        let reset = poll_fn(|cx| match &mut self.stream {
            Some(stream) => stream.poll_reset(cx),
            None => self.respond.poll_reset(cx),
        });
        reset.await.map_or_else(inbound::broken, inbound::broken)
    }

    /// Waits until the client can take some of `wanted_bytes`.
    pub async fn room(&mut self, wanted_bytes: usize) -> Result<Room> {
        self.room_for_at_least(1, wanted_bytes).await
    }

    /// Waits until the client can take `least_bytes` of `wanted_bytes`, which may be never.
    pub async fn room_for_at_least(
        &mut self,
        least_bytes: usize,
        wanted_bytes: usize,
    ) -> Result<Room> {
        let idle_timeout = self.idle_timeout;
        let room = async {
            let place = self.queue.clone().acquire_owned();
            let place = self.unless_cancelled(place).await?;
            let place = place.expect("the semaphore is never closed");
            let stream = self.stream()?;
            stream.reserve_capacity(wanted_bytes);
            while stream.capacity() < least_bytes {
                let capacity = poll_fn(|cx| stream.poll_capacity(cx)).await;
                (capacity.ok_or_else(|| inbound::broken("the client closed it"))?)
                    .map_err(inbound::broken)?;
            }
            let bytes = stream.capacity();
            Ok(Room { bytes, place })
        };
        (timeout(idle_timeout, room).await).map_err(|_| inbound::idle(idle_timeout))?
    }

    /// Queues `head` and `data` as they are, without joining them.
    pub fn send(&mut self, room: Room, head: Bytes, data: Bytes) -> Result<()> {
        let outgoing = Outgoing {
            bytes: head.chain(data),
            _place: room.place,
            _share: self.share.clone(),
        };
        let stream = self.stream()?;
        stream.send_data(outgoing, false).map_err(inbound::broken)?;
        // Unused room goes back to the connection's other streams.
        stream.reserve_capacity(0);
        Ok(())
    }

    /// Ends the call with `trailers`. A client that has gone is no error.
    pub fn finish(mut self, trailers: HeaderMap) {
        let _ = match &mut self.stream {
            Some(stream) => stream.send_trailers(trailers),
            None => (self.respond.send_response(response(trailers), true)).map(drop),
        };
    }

    /// Answers a request that is not gRPC. With HTTP's 200, its sender would see a success.
    pub fn refuse_media_type(mut self, trailers: HeaderMap) {
        let mut response = response(trailers);
        *response.status_mut() = StatusCode::UNSUPPORTED_MEDIA_TYPE;
        let _ = self.respond.send_response(response, true);
    }

    /// Resets the stream, and drops what is queued of the reply.
    pub fn cancel(mut self) {
        self.respond.send_reset(h2::Reason::CANCEL);
    }

    fn stream(&mut self) -> Result<&mut SendStream<Outgoing>> {
        let stream = match self.stream.take() {
            Some(stream) => stream,
            None => (self.respond)
                .send_response(response(HeaderMap::new()), false)
                .map_err(inbound::broken)?,
        };
        Ok(self.stream.insert(stream))
    }
}

fn response(mut headers: HeaderMap) -> Response<()> {
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.insert("grpc-accept-encoding", HeaderValue::from_static("identity"));
    let mut response = Response::new(());
    *response.headers_mut() = headers;
    response
}

/// A buffer that starts with the prefix of a message of `length`, with room for `room_bytes` more.
pub(super) fn prefix(length: usize, room_bytes: usize) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(PREFIX_BYTES + room_bytes);
    bytes.put_u8(0);
    bytes.put_u32(length as u32);
    bytes
}

impl Buf for Outgoing {
    fn remaining(&self) -> usize {
        self.bytes.remaining()
    }

    fn chunk(&self) -> &[u8] {
        self.bytes.chunk()
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        self.bytes.chunks_vectored(slices)
    }

    fn advance(&mut self, count: usize) {
        self.bytes.advance(count);
    }
}
