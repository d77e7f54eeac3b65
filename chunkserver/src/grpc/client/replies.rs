//! The reply to a call that moves chunk bytes. A large message that lies in one HTTP/2 frame is
//! given out without a copy, which tonic's own decoder would make.

use std::future::poll_fn;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::{Buf, Bytes, BytesMut};
use http::{HeaderMap, Response, StatusCode};
use hyper::body::Body as _;
use parking_lot::Mutex;
use prost::Message;
use tonic::body::Body;
use tonic::{Code, Result, Status};

use crate::grpc::messages::PREFIX_BYTES;

/// The usual limit of gRPC clients, which the server's replies keep to.
const MESSAGE_BYTES_MAX: usize = 4 << 20;
/// A shorter message is copied, so that keeping it does not keep a far larger buffer alive.
const LENT_BYTES_MIN: usize = 32 << 10;

pub(super) struct Replies {
    /// `None` once the call has ended well. The mutex only makes a download `Sync`.
    body: Option<Mutex<Body>>,
    /// The unread end of the last HTTP/2 frame.
    rest: Bytes,
    /// The start of a prefix or a message that goes on in the next frame.
    partial: BytesMut,
    /// Of the message whose prefix has been read.
    length: Option<usize>,
}

impl Replies {
    pub fn new(response: Response<Body>) -> Result<Self> {
        let (head, body) = response.into_parts();
        let has_ended = head.headers.contains_key(Status::GRPC_STATUS);
        if has_ended {
            outcome(&head.headers)?;
        } else if head.status != StatusCode::OK {
            return Err(not_grpc(head.status));
        }
        Ok(Self {
            body: (!has_ended).then(|| Mutex::new(body)),
            rest: Bytes::new(),
            partial: BytesMut::new(),
            length: None,
        })
    }

    /// The next message, or `None` if the call has ended well.
    pub async fn next<T: Message + Default>(&mut self) -> Result<Option<T>> {
        poll_fn(|cx| self.poll_next(cx)).await
    }

    /// The message of a call that has one, once the call has ended well.
    pub async fn only<T: Message + Default>(mut self) -> Result<T> {
        match (self.next().await?, self.next::<T>().await?) {
            (Some(message), None) => Ok(message),
            _ => Err(Status::internal("the reply does not have one message")),
        }
    }

    pub fn poll_next<T: Message + Default>(
        &mut self,
        cx: &mut Context<'_>,
    ) -> Poll<Result<Option<T>>> {
        loop {
            if let Some(message) = self.take_message()? {
                let malformed =
                    |error| Status::internal(format!("the reply is malformed: {error}"));
                return Poll::Ready(T::decode(message).map(Some).map_err(malformed));
            }
            let Some(body) = &mut self.body else {
                return Poll::Ready(match self.length.is_none() && self.partial.is_empty() {
                    true => Ok(None),
                    false => Err(Status::internal("the reply ends within a message")),
                });
            };
            // Even an empty slice keeps its buffer alive.
            self.rest = Bytes::new();
            let frame = ready!(Pin::new(body.get_mut()).poll_frame(cx)).transpose()?;
            match frame.map(|frame| frame.into_data()) {
                Some(Ok(data)) => self.rest = data,
                end => {
                    let trailers = end.and_then(|end| end.err()?.into_trailers().ok());
                    outcome(&trailers.unwrap_or_default())?;
                    self.body = None;
                }
            }
        }
    }

    /// `None` once the last frame is used up.
    fn take_message(&mut self) -> Result<Option<Bytes>> {
        if self.length.is_none()
            && let Some(mut prefix) = self.take(PREFIX_BYTES)
        {
            let is_compressed = prefix.get_u8() != 0;
            let length = prefix.get_u32() as usize;
            if is_compressed || length > MESSAGE_BYTES_MAX {
                return Err(Status::internal(
                    "the reply is compressed, or has over 4 MiB",
                ));
            }
            self.length = Some(length);
        }
        let message = self.length.and_then(|length| self.take(length));
        Ok(message.inspect(|_| self.length = None))
    }

    fn take(&mut self, length: usize) -> Option<Bytes> {
        if self.partial.is_empty() && (LENT_BYTES_MIN..=self.rest.len()).contains(&length) {
            return Some(self.rest.split_to(length));
        }
        let lacking = length - self.partial.len();
        self.partial.reserve(lacking);
        let piece = self.rest.split_to(lacking.min(self.rest.len()));
        self.partial.extend_from_slice(&piece);
        (piece.len() == lacking).then(|| std::mem::take(&mut self.partial).freeze())
    }
}

fn outcome(trailers: &HeaderMap) -> Result<()> {
    match Status::from_header_map(trailers) {
        Some(status) if status.code() == Code::Ok => Ok(()),
        Some(status) => Err(status),
        None => Err(Status::unknown("the reply ended without a status")),
    }
}

/// What gRPC makes of an answer from a proxy, or from some other server.
fn not_grpc(status: StatusCode) -> Status {
    let code = match status {
        StatusCode::UNAUTHORIZED => Code::Unauthenticated,
        StatusCode::FORBIDDEN => Code::PermissionDenied,
        StatusCode::NOT_FOUND => Code::Unimplemented,
        _ => Code::Unavailable,
    };
    Status::new(code, format!("the answer was HTTP {status}, and not gRPC"))
}

#[cfg(test)]
mod tests {
    use std::convert::Infallible;

    use chunkserver_proto::v1 as pb;
    use http_body_util::StreamBody;
    use hyper::body::Frame;

    use super::*;

    fn message(length: usize) -> pb::GetResponse {
        let data = (0..length).map(|at| (at % 251) as u8).collect();
        pb::GetResponse {
            data,
            ..Default::default()
        }
    }

    fn encoded(lengths: &[usize]) -> Bytes {
        let framed = |&length: &usize| {
            let bytes = message(length).encode_to_vec();
            [&[0][..], &(bytes.len() as u32).to_be_bytes(), &bytes].concat()
        };
        lengths.iter().flat_map(framed).collect()
    }

    async fn read(
        bytes: &Bytes,
        frame_bytes: usize,
        end: Option<Code>,
    ) -> Result<Vec<pb::GetResponse>> {
        let data = bytes
            .chunks(frame_bytes)
            .map(|frame| Frame::data(bytes.slice_ref(frame)));
        let trailers = end.map(|code| {
            let mut trailers = HeaderMap::new();
            Status::new(code, "").add_header(&mut trailers).unwrap();
            Frame::trailers(trailers)
        });
        let frames: Vec<_> = data.chain(trailers).map(Ok::<_, Infallible>).collect();
        let body = Body::new(StreamBody::new(futures::stream::iter(frames)));
        let mut replies = Replies::new(Response::new(body))?;
        let mut messages = Vec::new();
        while let Some(message) = replies.next().await? {
            messages.push(message);
        }
        Ok(messages)
    }

    #[tokio::test]
    async fn messages_come_out_whole_however_frames_cut_them_and_large_ones_without_a_copy() {
        let lengths = [0, 10, 40_000, 0, 70_000];
        let bytes = encoded(&lengths);
        for frame_bytes in [1, 3, 16_384, 50_000, usize::MAX] {
            let messages = read(&bytes, frame_bytes, Some(Code::Ok)).await.unwrap();
            assert!(messages == lengths.map(message));
            let is_lent = |index: usize| {
                bytes
                    .as_ptr_range()
                    .contains(&messages[index].data.as_ptr())
            };
            assert_eq!((is_lent(1), is_lent(2)), (false, frame_bytes >= 50_000));
        }
    }

    #[tokio::test]
    async fn a_reply_that_is_cut_short_refused_or_not_grpc_is_an_error() {
        let bytes = encoded(&[10]);
        for (bytes, end, expected) in [
            (bytes.slice(..3), Some(Code::Ok), Code::Internal),
            (bytes.slice(..9), Some(Code::Ok), Code::Internal),
            (bytes.clone(), None, Code::Unknown),
            (bytes.slice(..9), Some(Code::DataLoss), Code::DataLoss),
            (Bytes::from("<html>"), None, Code::Internal),
            (Bytes::from_static(&[0, 255, 0, 0, 0]), None, Code::Internal),
        ] {
            assert_eq!(read(&bytes, 4, end).await.unwrap_err().code(), expected);
        }
        let refusal = Response::builder().status(403).body(Body::empty()).unwrap();
        let refusal = Replies::new(refusal).err().unwrap();
        assert_eq!(refusal.code(), Code::PermissionDenied);
    }
}
